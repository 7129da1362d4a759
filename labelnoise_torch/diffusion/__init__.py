"""The limit of noisy SGD on the manifold: its drift, and its paths."""

from .drift import Drift
from .examples import examples_in
from .limit import LimitingDiffusion
from .problem import Training
from .simulation import FLOW_STEPS, simulate
from .step_rule import Group, StepRule, places_in, read_groups, read_moments
from .trajectory import Trajectory

__all__ = [
    "FLOW_STEPS",
    "Drift",
    "Group",
    "LimitingDiffusion",
    "StepRule",
    "Training",
    "Trajectory",
    "examples_in",
    "places_in",
    "read_groups",
    "read_moments",
    "simulate",
]
