"""Where the pickles of earlier releases look for their classes.

``pickle`` imports a class from the module that held it then, and offers a library no way to
redirect that. So each such module that is gone gets a stand-in in ``sys.modules``.
"""

import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

_PACKAGE = __name__.partition(".")[0]
_MONITORS = "HessianTraceMonitor LimitMonitor ManifoldDistanceMonitor SpectrumMonitor"

# A module that still has its name has to keep these classes too.
STORED_CLASSES = {
    "analysis.comparison": "Comparison",
    "analysis.landscapes": "Landscape",
    "callbacks": "",
    "callbacks.distance": "ManifoldDistanceMonitor",
    "callbacks.limit": "LimitMonitor",
    "callbacks.prediction": "Stretch",
    "callbacks.spectrum": "SpectrumMonitor",
    "callbacks.trace": "HessianTraceMonitor",
    "curvature.diagonal": "Diagonal",
    "curvature.spectrum": "Eigenpairs SpectralDensity",
    "curvature.estimate": "Estimate",
    "curvature.trace": "Estimate",
    "curvature.trace.estimate": "Estimate",
    "diffusion.drift": "Drift",
    "diffusion.dynamics": "Drift",
    "diffusion.geometry": "Diagnosis",
    "diffusion.krylov": "Distance",
    "diffusion.landscape": "AssumptionError",
    "diffusion.step_rule": "Group",
    "diffusion.trajectory": "Trajectory",
    "forecasting.result": "Forecast",
    "integrations.callbacks": _MONITORS,
    "linalg.lanczos": "Eigenpairs",
    "losses.custom": "CustomLoss",
    "manifold.distance": "Distance",
    "manifold.errors": "AssumptionError",
    "manifold.manifold": "Diagnosis",
    "monitors.prediction": "Stretch",
    "noise": "CovarianceNoise IsotropicNoise LabelNoise",
    "objective.ranks": "PeerFailedError",
    "optim.labels": "LabelChannel",
    "optim.nesting": "Outers",
    "optim.penalty": "TracePenalty",
    "optim.penalty.channel": "PenaltyChannel",
    "optim.run": "NoisyRun",
    "optim.streams": "Streams",
    "optim.trainer": "_NoisyTrainingStep",
    "optim.wrapper": "NoisyOptimizer",
    "problems.olm": "OLM _Network",
    "problems.toys": "Circle Motor",
}


class Fields:
    """Takes the attributes of a private class that is gone, for a migration to read."""

    def __init__(self, *arguments: Any) -> None:
        pass


def _class_named(module: str, name: str) -> type:
    if name not in STORED_CLASSES[module].split():
        raise AttributeError(name)
    return getattr(import_module(_PACKAGE), name, Fields)


def install_stand_ins() -> None:
    root = Path(__file__).parents[1]
    for module in STORED_CLASSES:
        place = root.joinpath(*module.split("."))
        if not (place.with_suffix(".py").exists() or (place / "__init__.py").exists()):
            stand_in = sys.modules[f"{_PACKAGE}.{module}"] = ModuleType(f"{_PACKAGE}.{module}")
            vars(stand_in)["__getattr__"] = partial(_class_named, module)
