"""Use, see and predict what noise does to SGD after it reaches zero loss.

The names in ``__all__`` and the ``problems`` module are the public interface. All else is private.
"""

import sys
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from . import problems
    from .curvature.diagonal import Diagonal, hessian_diagonal
    from .curvature.spectrum import SpectralDensity, spectral_density, top_eigenvalues
    from .curvature.trace import hessian_trace
    from .curvature.trace.estimate import Estimate
    from .diffusion.drift import Drift
    from .diffusion.limit import LimitingDiffusion
    from .diffusion.trajectory import Trajectory
    from .integrations.callbacks import (
        HessianTraceMonitor,
        LimitMonitor,
        ManifoldDistanceMonitor,
        SpectrumMonitor,
    )
    from .integrations.hugging_face import attach
    from .integrations.tracker import Tracker
    from .linalg.lanczos import Eigenpairs
    from .losses.custom import CustomLoss
    from .manifold.distance import Distance
    from .manifold.errors import AssumptionError
    from .manifold.manifold import Diagnosis, Manifold
    from .noise import CovarianceNoise, IsotropicNoise, LabelNoise
    from .objective.objective import Objective
    from .objective.ranks import PeerFailedError
    from .optim.penalty import TracePenalty
    from .optim.wrapper import NoisyOptimizer

__all__ = [
    "AssumptionError",
    "CovarianceNoise",
    "CustomLoss",
    "Diagnosis",
    "Diagonal",
    "Distance",
    "Drift",
    "Eigenpairs",
    "Estimate",
    "HessianTraceMonitor",
    "IsotropicNoise",
    "LabelNoise",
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
    "hessian_diagonal",
    "hessian_trace",
    "problems",
    "spectral_density",
    "top_eigenvalues",
]

# Imported on first use: `labelnoise --help` needs no torch, and a plain loop needs no Lightning.
_HOMES = {
    "AssumptionError": "manifold.errors",
    "CovarianceNoise": "noise",
    "CustomLoss": "losses.custom",
    "Diagnosis": "manifold.manifold",
    "Diagonal": "curvature.diagonal",
    "Distance": "manifold.distance",
    "Drift": "diffusion.drift",
    "Eigenpairs": "linalg.lanczos",
    "Estimate": "curvature.trace.estimate",
    "HessianTraceMonitor": "integrations.callbacks",
    "IsotropicNoise": "noise",
    "LabelNoise": "noise",
    "LimitMonitor": "integrations.callbacks",
    "LimitingDiffusion": "diffusion.limit",
    "Manifold": "manifold.manifold",
    "ManifoldDistanceMonitor": "integrations.callbacks",
    "NoisyOptimizer": "optim.wrapper",
    "Objective": "objective.objective",
    "PeerFailedError": "objective.ranks",
    "SpectralDensity": "curvature.spectrum",
    "SpectrumMonitor": "integrations.callbacks",
    "TracePenalty": "optim.penalty",
    "Tracker": "integrations.tracker",
    "Trajectory": "diffusion.trajectory",
    "attach": "integrations.hugging_face",
    "hessian_diagonal": "curvature.diagonal",
    "hessian_trace": "curvature.trace",
    "spectral_density": "curvature.spectrum",
    "top_eigenvalues": "curvature.spectrum",
}


def __getattr__(name: str) -> Any:
    if name == "problems":
        return import_module(".problems", __name__)
    if name in _HOMES:
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


# A checkpoint with a noise among its hyperparameters loads only once torch knows these classes.
# The command has no such checkpoint, and starts sooner without torch.
_is_run_as_module = ("-m", __name__) in pairwise(sys.orig_argv)
if not _is_run_as_module and Path(*sys.argv[:1]).stem != "labelnoise":
    import_module(".noise", __name__)
    import_module(".optim.penalty", __name__)
