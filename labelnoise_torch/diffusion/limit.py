"""The limit of noisy training on the manifold, as the learning rate goes to zero."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..manifold import SOLVE_RTOL
from ..noise import Noise, active, check_noise
from ..objective import Objective, ObjectiveSpec, own_noise, plain_spec_of, spec_of
from ..support.memory import require
from ..support.validation import MOST_PATHS, positive, tolerance, work_limit
from .drift import Drift
from .problem import PROBES, Problem, Training
from .simulation import FLOW_STEPS, simulate
from .step_rule import Group, places_in, read_groups, read_moments, stepping_optimizer
from .trajectory import Trajectory


class LimitingDiffusion:
    """``dY = P Σ^½ dW + ½ ∂²Φ[Σ] dt``: where training goes in the slow time ``t = Σ η²``.

    Args:
        objective: The loss on all the training data. It is put under ``noise`` here.
        noise: The noise of the run.
        batch_size: Examples per optimizer step (tokens, for a language model). It scales label
            noise only.
        extra_drift: A function of ``x``, projected and added. For weight decay ``λ`` at the
            learning rate ``η``, pass ``lambda x: -λ / η * x``, or give the ``optimizer``.
        optimizer: The run's SGD, Adam, AdamW or RMSprop, which is read at each call and never
            stepped. Its rates, weight decay and ``v`` count, and ``η`` is its largest rate. By
            default, SGD with one rate.
        probes: How many random vectors estimate the part of Adam's drift that is sampled on a
            problem with many outputs. Four times as many halve its error.

    >>> import labelnoise_torch as ln
    >>> motor = ln.problems.Motor(k=4)
    >>> drift = LimitingDiffusion(motor.objective(), motor.noise).drift()
    >>> print(f"{drift.total.norm():.6f}")
    0.500000
    """

    _optimizer, _probes = None, PROBES  # for one that an earlier release pickled

    def __init__(
        self,
        objective: Objective,
        noise: Noise | None,
        *,
        batch_size: float = 1,
        extra_drift: Callable[[Tensor], Tensor] | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        probes: int = PROBES,
    ) -> None:
        plain_spec_of(objective)
        self._public = objective.under(noise)
        if extra_drift is not None and not callable(extra_drift):
            raise TypeError("extra_drift must be a function of x, such as lambda x: -0.1 * x.")
        self._noise, self._extra_drift = active(check_noise(noise)), extra_drift
        self._batch_size = positive("batch_size", batch_size)
        self._probes = work_limit("probes", probes)
        if optimizer is not None:
            self._optimizer = stepping_optimizer(optimizer)
            read_groups(self._optimizer)
            places_in(self._optimizer, self._parameters())

    @property
    def _objective(self) -> ObjectiveSpec:
        return spec_of(self._public)

    def _parameters(self) -> Sequence[Tensor]:
        """A plain function has a copy of its point, for which the optimizer's one tensor stands."""
        own = plain_spec_of(self._public).state.parameters
        if self._optimizer is None or not plain_spec_of(self._public).is_opaque:
            return own
        given = [p for group in self._optimizer.param_groups for p in group["params"]]
        return given if [p.shape for p in given] == [own[0].shape] else own

    def _training(self, x: Tensor) -> Training:
        if reason := own_noise(self._objective, x):
            warnings.warn(reason, stacklevel=3)
        parameters, optimizer = self._parameters(), self._optimizer
        groups, moments = [Group(rate=1.0)] * len(parameters), None
        if optimizer is not None:
            settings = read_groups(optimizer)
            groups = [settings[place] for place in places_in(optimizer, parameters)]
            moments = read_moments(optimizer, parameters)
        noise, size = self._noise, self._batch_size
        return Training(noise, size, groups, moments, self._extra_drift, self._probes)

    @torch.inference_mode(False)
    def drift(self, x: Tensor | None = None, *, seed: int | None = None) -> Drift:
        """The drift, term by term.

        Args:
            x: A point on the manifold, as from ``Manifold.project``; by default the model's
                parameters.
            seed: Fixes the probes of Adam's drift.
        """
        x, seed = self._objective.checked_point(x), self._objective.shared_seed(seed)
        problem = Problem(self._objective, self._training(x), x, SOLVE_RTOL, seed)
        return problem.dynamics.drift(problem.frame_at_the_point(), x.dtype)

    @torch.inference_mode(False)
    def simulate(
        self,
        times: Sequence[float] | Tensor,
        x: Tensor | None = None,
        *,
        paths: int = 1,
        rtol: float | None = None,
        observe: Callable[[Tensor], Any] | None = None,
        seed: int | None = None,
        max_steps: int = FLOW_STEPS,
    ) -> Trajectory:
        """Follow the limit from ``Φ(x)`` at slow time 0.

        Args:
            times: The slow times at which to record, ascending.
            x: The start; by default the model's parameters.
            paths: How many to draw. Without tangent noise they are all the same.
            rtol: The accuracy of a step: by default 1e-5 for a flow and 0.02 for a diffusion.
            observe: A function of a point, to record in its place.
            seed: Fixes the paths, and the probes of Adam's drift.
            max_steps: The most steps of the gradient flow to ``Φ(x)``. Running out raises
                ``AssumptionError``.
        """
        x, seed = self._objective.checked_point(x), self._objective.shared_seed(seed)
        moments, paths = _checked_times(times), work_limit("paths", paths, MOST_PATHS)
        rtol = None if rtol is None else tolerance("rtol", rtol)
        if observe is None:
            what = f"{paths} path(s) at {len(moments)} times"
            require(2 * paths * len(moments) * len(x), x, what, "Pass observe= to record less.")
        options = paths, rtol, seed, observe, work_limit("max_steps", max_steps)
        trajectory, _ = simulate(self._objective, self._training(x), moments, x, *options)
        if reasons := [reason for reason in trajectory.exit_reason if reason]:
            warnings.warn(
                f"{len(reasons)} of {paths} path(s) exited, the first at slow time "
                f"{trajectory.exit_time.min():.4g}: {'; '.join(sorted(set(reasons)))}. "
                "See Trajectory.exit_time.",
                stacklevel=2,
            )
        return trajectory


def _checked_times(times: Sequence[float] | Tensor) -> list[float]:
    moments = torch.as_tensor(times, dtype=torch.float64, device="cpu")
    if moments.dim() != 1 or not len(moments) or not moments.isfinite().all() or moments.min() < 0:
        raise ValueError(
            f"times must be a list of finite slow times of 0 or more, such as [0, 1], got {times}."
        )
    if len(falls := (moments.diff() < 0).nonzero()):
        place = int(falls[0])
        raise ValueError(
            f"times must ascend, but {moments[place + 1]:g} follows {moments[place]:g}. Sort them."
        )
    return moments.tolist()
