"""Use, see and predict what noise does to SGD after it reaches zero loss.

The names in ``__all__`` and the ``problems`` module are the public interface. All else is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from . import problems
    from .callbacks.distance import ManifoldDistanceMonitor
    from .callbacks.limit import LimitMonitor
    from .callbacks.spectrum import SpectrumMonitor
    from .callbacks.trace import HessianTraceMonitor
    from .curvature.objective import Objective
    from .curvature.spectrum import spectral_density, top_eigenvalues
    from .curvature.trace import hessian_trace
    from .diffusion.limit import LimitingDiffusion
    from .diffusion.manifold import Manifold
    from .diffusion.trajectory import Trajectory
    from .noise import CovarianceNoise, IsotropicNoise, LabelNoise
    from .optim.wrapper import NoisyOptimizer

__all__ = [
    "CovarianceNoise",
    "HessianTraceMonitor",
    "IsotropicNoise",
    "LabelNoise",
    "LimitMonitor",
    "LimitingDiffusion",
    "Manifold",
    "ManifoldDistanceMonitor",
    "NoisyOptimizer",
    "Objective",
    "SpectrumMonitor",
    "Trajectory",
    "hessian_trace",
    "problems",
    "spectral_density",
    "top_eigenvalues",
]

# Imported on first use: `labelnoise --help` needs no torch, and a plain loop needs no Lightning.
_HOMES = {
    "CovarianceNoise": "noise",
    "HessianTraceMonitor": "callbacks.trace",
    "IsotropicNoise": "noise",
    "LabelNoise": "noise",
    "LimitMonitor": "callbacks.limit",
    "LimitingDiffusion": "diffusion.limit",
    "Manifold": "diffusion.manifold",
    "ManifoldDistanceMonitor": "callbacks.distance",
    "NoisyOptimizer": "optim.wrapper",
    "Objective": "curvature.objective",
    "SpectrumMonitor": "callbacks.spectrum",
    "Trajectory": "diffusion.trajectory",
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
