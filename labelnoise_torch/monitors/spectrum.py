"""The monitor of the top eigenvalue, the stability limits and the spectral density."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from torch import Tensor

from ..curvature import SpectralDensity, spectral_density, top_eigenpairs
from ..objective import ObjectiveSpec, objective_of
from ..optim import Preconditioner, is_preconditioned, preconditioner_of, stability_limit
from ..support.validation import flag, tolerance
from .budget import DENSITY_STEPS
from .monitor import MeasureContext, Monitor
from .pool import Subset
from .replay import gathered
from .run import Run
from .schedule import Grant, OutOfTimeError, Watch

_USUAL_PRODUCTS, _PASSES = 10, 3  # for one eigenvalue, and for one product
_DENSITY_PROBES = 2


@dataclass(eq=False, repr=False, kw_only=True)
class SpectrumMonitor(Monitor):
    """Logs ``curvature/top_eigenvalue``, beside ``curvature/stability_limit`` for SGD.

    For Adam, AdamW, RMSprop and SGD with several rates, stability depends on the Hessian as the
    optimizer rescales it. So it also logs ``curvature/preconditioned_eigenvalue``, beside
    ``curvature/preconditioned_limit``.

    >>> import labelnoise_torch as ln
    >>> model, data = torch.nn.Linear(1, 1), (torch.ones(2, 1), torch.ones(2, 1))
    >>> sgd, mse = torch.optim.SGD(model.parameters(), lr=0.1), torch.nn.MSELoss()
    >>> tracker = ln.Tracker(model, [ln.SpectrumMonitor()], data=data, criterion=mse, optimizer=sgd)
    >>> {key: round(value, 3) for key, value in tracker.measure().items()}
    {'curvature/top_eigenvalue': 4.0, 'curvature/stability_limit': 20.0}

    Args:
        rtol: The relative accuracy of the eigenvalue.
        density: Whether to draw the spectral density too, as the TensorBoard image
            ``curvature/density``. Without ``every_n_steps``, a run too short to afford it has none.
    """

    rtol: float = 0.01
    density: bool = True

    keys = (
        "curvature/top_eigenvalue",
        "curvature/stability_limit",
        "curvature/preconditioned_eigenvalue",
        "curvature/preconditioned_limit",
    )
    time_share, least_steps = 0.02, 12
    needs_whole_model = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.rtol, self.density = tolerance("rtol", self.rtol), flag("density", self.density)

    def charted_keys(self, run: Run) -> set[str]:
        optimizer, keys = run.only_optimizer(), super().charted_keys(run)
        if optimizer is None or not is_preconditioned(optimizer):
            keys.remove("curvature/preconditioned_eigenvalue")
        return keys

    def note(self, run: Run) -> tuple[float | None, Preconditioner | None]:
        optimizer = run.only_optimizer()
        if optimizer is None:
            return None, None
        return stability_limit(optimizer), preconditioner_of(optimizer)

    def measure(self, context: MeasureContext) -> dict[str, float]:
        pool, (limit, preconditioner) = context.pool, context.note
        size = self.examples or pool.affordable_examples
        subset = pool.whole() if pool.is_given else pool.subset(size)
        if not (pool.is_given or self.examples) and subset.share < 1:
            context.run.notify(f"{self.name} measures {subset.examples} examples. See examples=.")
        if pool.is_given and not self.can_try(context, subset, _PASSES * _USUAL_PRODUCTS):
            return {}
        objective, metrics, grant = subset.objective, {}, context.grant()
        # Gathering comes first, while the ranks are still in step.
        scales = None if preconditioner is None else _flat(preconditioner.scales, objective)
        watch = Watch(grant, math.inf if self.every_n_steps else grant.utmost)
        product_share = 1 / _USUAL_PRODUCTS

        def top(root: Tensor | None = None, decay: Tensor | float = 0.0) -> float:
            step = context.step
            return self._top_eigenvalue(objective, step, root, decay, lambda: watch(product_share))

        key = "curvature/top_eigenvalue"
        try:
            metrics[key] = top()
            if scales is not None:
                key = "curvature/preconditioned_eigenvalue"
                decays = {k: scales.new_tensor(each) for k, each in preconditioner.decays.items()}
                metrics[key] = top(_root(scales), _flat(decays, objective))
                if math.isfinite(preconditioner.limit):
                    metrics["curvature/preconditioned_limit"] = preconditioner.limit
        except OutOfTimeError as error:
            self.leave_out(context.run, context.step, key, error.seconds)
            self.account.needed = error.seconds
            return metrics
        self.account.needed = grant.spent()
        if limit is not None:
            metrics["curvature/stability_limit"] = limit
        if self.density:
            self._draw_density(context, subset, limit, grant, watch.seconds_each)
        return metrics

    def _top_eigenvalue(
        self,
        objective: ObjectiveSpec,
        step: int,
        root: Tensor | None,
        decay: Tensor | float,
        watch: Callable[[], None],
    ) -> float:
        """Of ``√s (H + λ) √s``, where ``root`` is ``√s`` and ``decay`` is ``λ``: shape ``(D,)``."""
        x = objective.checked_point(None)
        top = top_eigenpairs(objective, x, self.rtol, step, root, decay, watch=watch)
        if not top.converged:
            message = f"the top eigenvalue at step {step} has not converged. Raise rtol."
            self.warn_once("unconverged", message)
        return top.values.item()

    def _draw_density(
        self,
        context: MeasureContext,
        subset: Subset,
        limit: float | None,
        grant: Grant,
        product_seconds: float,
    ) -> None:
        """All ranks compute it if one has a TensorBoard to show it on."""
        run, steps = context.run, subset.budget.affordable(DENSITY_STEPS)
        has_time = grant.spent() + _DENSITY_PROBES * steps * product_seconds <= grant.stretched
        is_affordable = self.every_n_steps or (subset.budget.has_room_for_extras and has_time)
        if is_affordable and run.ranks.total(len(run.boards())):
            objective = objective_of(subset.objective)
            found = spectral_density(
                objective, probes=_DENSITY_PROBES, steps=steps, seed=context.step
            )
            if run.boards():
                context.images["curvature/density"] = _picture(found, limit)


def _flat(values: dict[int, Tensor], objective: ObjectiveSpec) -> Tensor:
    """A ``(D,)`` vector from a value for each parameter, by its ``id``. A missing one is 0.
    Where vectors are sharded, it is this rank's part."""
    state, zero = objective.state, torch.zeros((), device="cpu")
    if state.sketch:
        return state.sketch.own_part(
            [values.get(id(p), zero) for p in state.parameters], state.dtype
        )
    pieces = [
        gathered(values.get(id(p), zero)).to(state.device, state.dtype).expand(p.shape)
        for p in state.parameters
    ]
    return torch.cat([piece.reshape(-1) for piece in pieces])


def _root(scales: Tensor) -> Tensor:
    """``√s``. With ε = 0, an entry that has never had a gradient has ``s = ∞``, and no step."""
    return scales.nan_to_num(posinf=0.0).clamp_min(torch.finfo(scales.dtype).eps ** 2).sqrt()


def _picture(density: SpectralDensity, limit: float | None) -> np.ndarray:
    figure = Figure(figsize=(5, 3), layout="constrained")
    ax = density.plot(figure.subplots())
    if limit is not None and limit < 2 * density.grid[-1]:
        ax.axvline(limit, color="C3", linestyle="--", label="stability limit")
        ax.legend()
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]
