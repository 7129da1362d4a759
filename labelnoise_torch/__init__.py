"""Use, see and predict what noise does to SGD after it reaches zero loss.

The names in ``__all__`` and the ``problems`` module are the public interface. All else is private.
"""

import sys
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .stored.class_names import install_stand_ins

__version__ = "0.3.0"

if TYPE_CHECKING:
    from . import problems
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
    "AssumptionError": "manifold",
    "CovarianceNoise": "noise",
    "CustomLoss": "losses",
    "Diagnosis": "manifold",
    "Diagonal": "curvature",
    "Distance": "manifold",
    "Drift": "diffusion",
    "Eigenpairs": "linalg.lanczos",
    "Estimate": "curvature",
    "HessianTraceMonitor": "integrations.lightning",
    "IsotropicNoise": "noise",
    "LabelNoise": "noise",
    "LimitMonitor": "integrations.lightning",
    "LimitingDiffusion": "diffusion",
    "Manifold": "manifold",
    "ManifoldDistanceMonitor": "integrations.lightning",
    "NoisyOptimizer": "optim",
    "Objective": "objective",
    "PeerFailedError": "objective",
    "SpectralDensity": "curvature",
    "SpectrumMonitor": "integrations.lightning",
    "TracePenalty": "optim",
    "Tracker": "integrations.tracker",
    "Trajectory": "diffusion",
    "attach": "integrations.hugging_face",
    "hessian_diagonal": "curvature",
    "hessian_trace": "curvature",
    "spectral_density": "curvature",
    "top_eigenvalues": "curvature",
}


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
