"""Make a model flatter, measure how flat it is, and predict where noise will take it.

Quick start. Train with label noise, by wrapping any optimizer:

>>> import torch, labelnoise_torch as ln
>>> model, criterion = torch.nn.Linear(4, 3), torch.nn.CrossEntropyLoss()
>>> x, y = torch.eye(4), torch.tensor([0, 1, 2, 0])
>>> sgd = torch.optim.SGD(model.parameters(), lr=0.1)
>>> optimizer = ln.NoisyOptimizer(sgd, ln.LabelNoise(flip=0.1))
>>> with optimizer.noisy():
...     criterion(model(x), y).backward()
>>> optimizer.step()

Measure the trace of the Hessian, which is small where the loss is flat:

>>> trace = ln.hessian_trace(ln.Objective(model, (x, y), criterion=criterion))
>>> 0 < trace.value < 2  # it prints as value ± stderr
True

Then ask for ``help`` on any of these:

    to train      NoisyOptimizer, with LabelNoise or TracePenalty; CustomLoss for your own loss
    to measure    Objective, then hessian_trace, top_eigenvalues, spectral_density,
                  hessian_diagonal or Manifold
    to judge      measure_checkpoints, compare and landscape, for runs that have finished
    to watch      HessianTraceMonitor, ManifoldDistanceMonitor, SpectrumMonitor, LimitMonitor:
                  Lightning callbacks, which attach gives to Hugging Face and Tracker to any loop
    to predict    forecast, for SGD on any network; LimitingDiffusion, for smooth ones

The names in ``__all__`` are the public interface. Every submodule but ``problems`` is private.
"""

import sys
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .stored.class_names import install_stand_ins

__version__ = "0.8.0"

if TYPE_CHECKING:
    from . import problems
    from .analysis import Comparison, Landscape, compare, landscape, measure_checkpoints
    from .curvature import (
        Diagonal,
        Estimate,
        SpectralDensity,
        hessian_diagonal,
        hessian_trace,
        spectral_density,
        top_eigenvalues,
    )
    from .diffusion import Drift, LimitingDiffusion, Trajectory
    from .forecasting import Forecast, forecast
    from .integrations.hugging_face import attach
    from .integrations.lightning import (
        HessianTraceMonitor,
        LimitMonitor,
        ManifoldDistanceMonitor,
        SpectrumMonitor,
    )
    from .integrations.tracker import Tracker
    from .linalg.lanczos import Eigenpairs
    from .losses import CustomLoss
    from .manifold import AssumptionError, Diagnosis, Distance, Manifold
    from .noise import CovarianceNoise, IsotropicNoise, LabelNoise
    from .objective import Objective, PeerFailedError
    from .optim import NoisyOptimizer, TracePenalty

__all__ = [
    "AssumptionError",
    "Comparison",
    "CovarianceNoise",
    "CustomLoss",
    "Diagnosis",
    "Diagonal",
    "Distance",
    "Drift",
    "Eigenpairs",
    "Estimate",
    "Forecast",
    "HessianTraceMonitor",
    "IsotropicNoise",
    "LabelNoise",
    "Landscape",
    "LimitMonitor",
    "LimitingDiffusion",
    "Manifold",
    "ManifoldDistanceMonitor",
    "NoisyOptimizer",
    "Objective",
    "PeerFailedError",
    "SpectralDensity",
    "SpectrumMonitor",
    "TracePenalty",
    "Tracker",
    "Trajectory",
    "attach",
    "compare",
    "forecast",
    "hessian_diagonal",
    "hessian_trace",
    "landscape",
    "measure_checkpoints",
    "problems",
    "spectral_density",
    "top_eigenvalues",
]

# Imported on first use: `labelnoise --help` needs no torch, and a plain loop needs no Lightning.
_NAMES_IN = {
    "analysis": "Comparison Landscape compare landscape measure_checkpoints",
    "curvature": "Diagonal Estimate SpectralDensity hessian_diagonal hessian_trace "
    "spectral_density top_eigenvalues",
    "diffusion": "Drift LimitingDiffusion Trajectory",
    "forecasting": "Forecast forecast",
    "integrations.hugging_face": "attach",
    "integrations.lightning": "HessianTraceMonitor LimitMonitor ManifoldDistanceMonitor "
    "SpectrumMonitor",
    "integrations.tracker": "Tracker",
    "linalg.lanczos": "Eigenpairs",
    "losses": "CustomLoss",
    "manifold": "AssumptionError Diagnosis Distance Manifold",
    "noise": "CovarianceNoise IsotropicNoise LabelNoise",
    "objective": "Objective PeerFailedError",
    "optim": "NoisyOptimizer TracePenalty",
}
_HOMES = {name: home for home, names in _NAMES_IN.items() for name in names.split()}


def __getattr__(name: str) -> Any:
    if name == "problems":
        return import_module(".problems", __name__)
    if name in _HOMES:
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


install_stand_ins()

# A checkpoint with a noise among its hyperparameters loads only once torch knows these classes.
# The command has no such checkpoint, and starts sooner without torch.
_is_run_as_module = ("-m", __name__) in pairwise(sys.orig_argv)
if not _is_run_as_module and Path(*sys.argv[:1]).stem != "labelnoise":
    import_module(".noise", __name__)
    import_module(".optim", __name__)
