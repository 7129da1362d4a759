"""The monitors that measure the present weights: the trace, the spectrum and the distance."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from torch import Tensor

from ..curvature import (
    NORMS,
    PARTS,
    TRUSTED_COUNT,
    Request,
    SpectralDensity,
    UnavailableError,
    root_diagonal,
    spectral_density,
    top_eigenpairs,
    trace_within,
)
from ..manifold import DISTANCES, AssumptionError, Manifold
from ..objective import DETACHED, SURROGATE, BatchLoss, ObjectiveSpec, objective_of
from ..optim import Preconditioner, is_preconditioned, preconditioner_of, stability_limit
from ..support.validation import flag, one_of, tolerance, work_limit
from .budget import DENSITY_STEPS, ROOT_DIAGONAL_PROBES, TRACE_PROBES, descent_iterations
from .monitor import MeasureContext, Monitor
from .replay import gathered
from .run import Run

_SAMPLE_KEY = "curvature/trace_sample_stderr"
_ROOT_KEYS = ("curvature/root_diagonal", "curvature/root_diagonal_stderr")
# The root diagonal has no tolerance at which to stop, so even a large budget buys only so many.
_MOST_ROOT_PROBES = 16


@dataclass(eq=False, repr=False, kw_only=True)
class HessianTraceMonitor(Monitor):
    """Logs ``curvature/trace`` with its error, and each layer's share of it.

    Pass it to Lightning as a callback, to ``attach``, or to a ``Tracker``:

    >>> import labelnoise_torch as ln
    >>> model, data = torch.nn.Linear(1, 1), (torch.tensor([[1.0], [3.0]]), torch.ones(2, 1))
    >>> monitor = ln.HessianTraceMonitor(every_n_steps=100)
    >>> tracker = ln.Tracker(model, [monitor], data=data, criterion=torch.nn.MSELoss())
    >>> round(tracker.measure()["curvature/trace"], 3)
    12.0

    Args:
        rtol: Stop once the standard error is this share of the trace.
        probes: The probe budget. By default 64, or fewer where the run is short for its model.
        root_diagonal: Whether to log ``curvature/root_diagonal`` too: ``Σ √Gᵢᵢ`` over the diagonal
            of the Gauss-Newton matrix, which is the sharpness that Adam descends.
    """

    rtol: float = 0.01
    probes: int | None = None
    root_diagonal: bool = True

    keys = (
        "curvature/trace",
        "curvature/trace_converged",
        "curvature/trace_stderr",
        "curvature/trace_lower",
        "curvature/trace_upper",
        _SAMPLE_KEY,
        *_ROOT_KEYS,
        "curvature_by_layer/",
    )
    # A curve needs ten points, and the rest is room for costs that vary. Under batch norm a trace
    # costs at least some 20 gradients of one batch. So ten points need a run of about 2,500 steps,
    # and one of fewer than some 1,500 can exceed the budget.
    planned_points, fewest_points = 20, 14

    def __post_init__(self) -> None:
        super().__post_init__()
        self.rtol = tolerance("rtol", self.rtol, allows_zero=True)
        if self.probes is not None:
            self.probes = work_limit("probes", self.probes)
        self.root_diagonal = flag("root_diagonal", self.root_diagonal)

    def logs_key(self, key: str) -> bool:
        is_off = not self.root_diagonal and key.removeprefix(self.prefix) in _ROOT_KEYS
        return not is_off and super().logs_key(key)

    def charted_keys(self, run: Run) -> set[str]:
        keys = super().charted_keys(run)
        if self.prefix + _SAMPLE_KEY not in self.latest:
            keys.remove(_SAMPLE_KEY)
        return keys if self.root_diagonal else keys - set(_ROOT_KEYS)

    def measure(self, context: MeasureContext) -> dict[str, float]:
        objective = context.objective
        probes = self.probes or context.budget.affordable(TRACE_PROBES, self.account)
        # Under batch statistics, fewer probes of the norms give only a worst-case error bar.
        norm_probes = self.probes or max(probes, TRUSTED_COUNT)
        budgets = dict.fromkeys(PARTS, probes) | dict.fromkeys(NORMS, norm_probes)
        x = objective.checked_point(None)
        request = Request("hessian", self.rtol, budgets, context.step)
        trace = trace_within(objective, x, "auto", request)
        for caveat in (DETACHED, SURROGATE):
            if caveat in trace.route:
                context.run.notify(f"The monitored trace is that {caveat}.")
        metrics = {
            "curvature/trace": trace.value,
            "curvature/trace_converged": float(trace.converged),
            "curvature/trace_stderr": trace.stderr,
            "curvature/trace_lower": trace.value - 2 * trace.stderr,
            "curvature/trace_upper": trace.value + 2 * trace.stderr,
            **_by_layer(trace.by_parameter),
        }
        if not math.isnan(trace.sample_stderr):
            metrics[_SAMPLE_KEY] = trace.sample_stderr
        if self.root_diagonal:
            metrics |= self._measure_root_diagonal(context, x)
        return metrics

    def _measure_root_diagonal(self, context: MeasureContext, x: Tensor) -> dict[str, float]:
        probes = self.probes or context.budget.affordable(ROOT_DIAGONAL_PROBES, self.account)
        probes = min(probes, _MOST_ROOT_PROBES)
        try:
            found = root_diagonal(context.objective, x, probes, context.step)
        except UnavailableError as error:
            if self.is_first_warning("root diagonal"):  # the words may differ from point to point
                context.run.notify(
                    f"{_ROOT_KEYS[0]} is left out at step {context.step}, and wherever this "
                    f"recurs. {error} Pass root_diagonal=False to stop trying."
                )
            return {}
        if found.leaves_out:
            context.run.notify(f"{_ROOT_KEYS[0]} leaves out the terms outside the known losses.")
        return dict(zip(_ROOT_KEYS, (found.value, found.stderr), strict=True))


def _by_layer(by_parameter: dict[str, float]) -> dict[str, float]:
    layers: dict[str, float] = defaultdict(float)
    for name, share in by_parameter.items():
        layer, is_parametrized, _ = name.partition(".parametrizations.")
        if not is_parametrized:
            layer = name.rpartition(".")[0]
        layers[f"curvature_by_layer/{layer or name}"] += share
    return layers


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
    time_share = 0.02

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
        objective, (limit, preconditioner) = context.objective, context.note
        # Gathering comes first, while the ranks are still in step.
        scales = None if preconditioner is None else _flat(preconditioner.scales, objective)
        metrics = {"curvature/top_eigenvalue": self._top_eigenvalue(context)}
        if limit is not None:
            metrics["curvature/stability_limit"] = limit
        if scales is not None:
            decays = {key: scales.new_tensor(each) for key, each in preconditioner.decays.items()}
            top = self._top_eigenvalue(context, _root(scales), _flat(decays, objective))
            metrics["curvature/preconditioned_eigenvalue"] = top
            if math.isfinite(preconditioner.limit):
                metrics["curvature/preconditioned_limit"] = preconditioner.limit
        if self.density:
            self._draw_density(context, limit)
        return metrics

    def _top_eigenvalue(
        self, context: MeasureContext, root: Tensor | None = None, decay: Tensor | float = 0.0
    ) -> float:
        """Of ``√s (H + λ) √s``, where ``root`` is ``√s`` and ``decay`` is ``λ``: shape ``(D,)``."""
        x = context.objective.checked_point(None)
        top = top_eigenpairs(context.objective, x, self.rtol, context.step, root, decay)
        if not top.converged:
            message = f"the top eigenvalue at step {context.step} has not converged. Raise rtol."
            self.warn_once("unconverged", message)
        return top.values.item()

    def _draw_density(self, context: MeasureContext, limit: float | None) -> None:
        """All ranks compute it if one has a TensorBoard to show it on."""
        run, steps = context.run, context.budget.affordable(DENSITY_STEPS, self.account)
        if steps and run.ranks.total(len(run.boards())):
            objective = objective_of(context.objective)
            density = spectral_density(objective, probes=2, steps=steps, seed=context.step)
            if run.boards():
                context.images["curvature/density"] = _picture(density, limit)


def _flat(values: dict[int, Tensor], objective: ObjectiveSpec) -> Tensor:
    """A ``(D,)`` vector from a value for each parameter, by its ``id``. A missing one is 0."""
    state, zero = objective.state, torch.zeros((), device="cpu")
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


@dataclass(eq=False, repr=False, kw_only=True)
class ManifoldDistanceMonitor(Monitor):
    """Logs ``manifold/distance``, and ``manifold/excess_loss``: the loss above its floor.

    The distance is how far the weights move when the loss is minimised from where they are. Where
    ``manifold/distance_converged`` is 0, the budget ran out on the way, and
    ``manifold/distance_excess_left`` is the share of the excess loss that was left.

    >>> import labelnoise_torch as ln
    >>> model, data = torch.nn.Linear(1, 1, bias=False), (torch.ones(2, 1), torch.ones(2, 1))
    >>> _ = torch.nn.init.constant_(model.weight, 3.0)  # the minimiser is at 1
    >>> monitor = ln.ManifoldDistanceMonitor()
    >>> tracker = ln.Tracker(model, [monitor], data=data, criterion=torch.nn.MSELoss())
    >>> round(tracker.measure()["manifold/distance"], 1)
    2.0

    Args:
        rtol: Stop once the rest of the way would change the distance by less than this share.
        max_iterations: The most passes over the sample. By default 500, or fewer where the run
            is short for its model.
        method: ``"descent"``, or ``"linear"`` for the length of one Gauss-Newton step, which is
            right only very near the manifold.
    """

    rtol: float = 0.01
    max_iterations: int | None = None
    method: str = "descent"

    keys = (
        "manifold/distance",
        "manifold/distance_converged",
        "manifold/distance_excess_left",
        "manifold/excess_loss",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.rtol = tolerance("rtol", self.rtol)
        self.method = one_of("method", self.method, DISTANCES)
        if self.max_iterations is not None:
            self.max_iterations = work_limit("max_iterations", self.max_iterations)

    def measure(self, context: MeasureContext) -> dict[str, float]:
        objective, metrics = context.objective, {}
        with objective.at(objective.point()) as loss:
            if loss.holds_everywhere(lambda batch: batch.is_plain_sum and batch.has_floor):
                excess = loss.mean(BatchLoss.excess, loss.x.new_zeros(()))
                metrics["manifold/excess_loss"] = excess.item()
        task = descent_iterations(len(loss.x))
        iterations = self.max_iterations or context.budget.affordable(task, self.account)
        try:
            distance = Manifold(objective_of(objective)).distance(
                rtol=self.rtol, max_iterations=iterations, method=self.method
            )
        except AssumptionError as error:
            message = f"the distance is undefined, and training goes on. {error}"
            self.warn_once("undefined", message)
            return metrics
        metrics["manifold/distance"] = distance.value
        if distance.excess_left is not None:
            metrics["manifold/distance_excess_left"] = distance.excess_left
        metrics["manifold/distance_converged"] = float(distance.converged)
        return metrics
