"""The monitor of the Hessian's spectrum."""

from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from ..curvature.spectrum import SpectralDensity, spectral_density, top_eigenvalues
from ..objective.objective import Objective
from ..optim.clock import stability_limit
from ..optim.trainer import noisy_runs
from ..support.checks import positive
from .dashboard import tensorboard_writers
from .monitor import LossFunction, Monitor, NoiseChoice, with_shared_arguments


@with_shared_arguments
class SpectrumMonitor(Monitor):
    """Logs ``curvature/top_eigenvalue``, beside ``curvature/stability_limit`` for SGD.

    Args:
        rtol: The relative accuracy of the eigenvalue.
        density: Whether to draw the spectral density too, as the TensorBoard image
            ``curvature/density``.
    """

    keys = ("curvature/top_eigenvalue", "curvature/stability_limit")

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
    ) -> None:
        super().__init__(
            every_n_steps, data=data, loss_fn=loss_fn, noise=noise, prefix=prefix, examples=examples
        )
        self._rtol, self._density = positive("rtol", rtol), density

    def _measure(self, trainer: Any, objective: Objective) -> dict[str, float]:
        step = trainer.global_step
        top = top_eigenvalues(objective, rtol=self._rtol, seed=step)
        if not top.converged:
            self._warn_once("unconverged", f"the top eigenvalue at step {step} has not converged.")
        metrics = {"curvature/top_eigenvalue": top.values.item()}
        limit = None
        if len(trainer.optimizers) == 1:
            limit = stability_limit(
                next((r.inner for r in noisy_runs(trainer)), trainer.optimizers[0])
            )
        if limit is not None:
            metrics["curvature/stability_limit"] = limit
        if self._density and (writers := tensorboard_writers(trainer.loggers)):
            steps = self._affordable(passes_each=2, least=10, most=30)
            density = spectral_density(objective, probes=2, steps=steps, seed=step)
            for writer in writers if trainer.is_global_zero else ():
                picture = _picture(density, limit)
                writer.add_image(
                    f"{self._prefix}curvature/density", picture, step, dataformats="HWC"
                )
        return metrics


def _picture(density: SpectralDensity, limit: float | None) -> np.ndarray:
    figure = Figure(figsize=(5, 3), layout="constrained")
    ax = density.plot(figure.subplots())
    if limit is not None and limit < 2 * density.grid[-1]:
        ax.axvline(limit, color="C3", linestyle="--", label="stability limit")
        ax.legend()
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]
