"""The monitor of the Hessian's spectrum."""

import math
from typing import Any

import numpy as np
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from torch import Tensor

from ..curvature import SpectralDensity, spectral_density, top_eigenpairs
from ..objective import ObjectiveSpec, objective_of
from ..optim import Preconditioner, is_preconditioned, preconditioner_of, stability_limit
from ..support.validation import flag, tolerance
from .moment import gathered
from .monitor import LossFunction, Monitor, NoiseChoice, Occasion, with_shared_arguments
from .run import Run

# A density takes 50 gradients or more, which is too much of a run that is worth fewer than this.
_PASSES_FOR_DENSITY = 3500


@with_shared_arguments
class SpectrumMonitor(Monitor):
    """Logs ``curvature/top_eigenvalue``, beside ``curvature/stability_limit`` for SGD.

    For Adam, AdamW, RMSprop and SGD with several rates, stability depends on the Hessian as the
    optimizer rescales it. So it also logs ``curvature/preconditioned_eigenvalue``, beside
    ``curvature/preconditioned_limit``.

    Args:
        rtol: The relative accuracy of the eigenvalue.
        density: Whether to draw the spectral density too, as the TensorBoard image
            ``curvature/density``. Without ``every_n_steps``, a run too short to afford it has none.
    """

    keys = (
        *("curvature/top_eigenvalue", "curvature/stability_limit"),
        *("curvature/preconditioned_eigenvalue", "curvature/preconditioned_limit"),
    )
    _time_share = 0.02

    def __init__(
        self,
        every_n_steps: int | None = None,
        *,
        rtol: float = 0.01,
        density: bool = True,
        data: Any = None,
        loss_fn: LossFunction | None = None,
        noise: NoiseChoice = "auto",
        prefix: str = "",
        examples: int | None = None,
        batch_statistics: bool = True,
    ) -> None:
        super().__init__(
            every_n_steps,
            data=data,
            loss_fn=loss_fn,
            noise=noise,
            prefix=prefix,
            examples=examples,
            batch_statistics=batch_statistics,
        )
        self._rtol, self._density = tolerance("rtol", rtol), flag("density", density)

    def _charted(self, run: Run) -> set[str]:
        optimizer, keys = run.only_optimizer(), super()._charted(run)
        is_rescaled = optimizer is not None and is_preconditioned(optimizer)
        return keys if is_rescaled else keys - {"curvature/preconditioned_eigenvalue"}

    def _note(self, run: Run) -> tuple[float | None, Preconditioner | None]:
        optimizer = run.only_optimizer()
        if optimizer is None:
            return None, None
        return stability_limit(optimizer), preconditioner_of(optimizer)

    def _measure(self, occasion: Occasion, objective: ObjectiveSpec) -> dict[str, float]:
        limit, preconditioner = occasion.note
        # Gathering comes first, while the ranks are still in step.
        scales = None if preconditioner is None else _flat(preconditioner.scales, objective)
        metrics = {"curvature/top_eigenvalue": self._top(occasion, objective, None, 0.0)}
        if limit is not None:
            metrics["curvature/stability_limit"] = limit
        if scales is not None:
            decays = {key: scales.new_tensor(each) for key, each in preconditioner.decays.items()}
            top = self._top(occasion, objective, _root(scales), _flat(decays, objective))
            metrics["curvature/preconditioned_eigenvalue"] = top
        if scales is not None and math.isfinite(preconditioner.limit):
            metrics["curvature/preconditioned_limit"] = preconditioner.limit
        is_affordable = (
            self._interval is not None or occasion.prepared.passes >= _PASSES_FOR_DENSITY
        )
        if self._density and is_affordable and occasion.run.ranks.total(len(occasion.run.boards())):
            steps = self._affordable(occasion, passes_each=8, least=10, most=30)
            density = spectral_density(
                objective_of(objective), probes=2, steps=steps, seed=occasion.step
            )
            if occasion.run.boards():
                occasion.images["curvature/density"] = _picture(density, limit)
        return metrics

    def _top(
        self,
        occasion: Occasion,
        objective: ObjectiveSpec,
        root: Tensor | None,
        decay: Tensor | float,
    ) -> float:
        x = objective.checked_point(None)
        top = top_eigenpairs(objective, x, self._rtol, occasion.step, root, decay)
        if not top.converged:
            message = f"the top eigenvalue at step {occasion.step} has not converged. Raise rtol."
            self._warn_once("unconverged", message)
        return top.values.item()


def _flat(values: dict[int, Tensor], objective: ObjectiveSpec) -> Tensor:
    """From a value for each parameter that moves, by its ``id``."""
    state, zero = objective.state, torch.zeros((), device="cpu")
    pieces = [
        gathered(values.get(id(p), zero)).to(state.device, state.dtype).expand(p.shape)
        for p in state.parameters
    ]
    return torch.cat([piece.reshape(-1) for piece in pieces])


def _root(scales: Tensor) -> Tensor:
    """With ε = 0, an entry that has never had a gradient has no step either."""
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
