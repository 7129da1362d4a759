"""The minimisers of a loss: the way to them, the distance, and their geometry."""

from .derivatives import Derivatives
from .distance import DISTANCES, Distance
from .errors import AssumptionError
from .flow import ESCAPE
from .frame import Frame, ResidualFrame
from .geometry import SOLVE_RTOL, Geometry, on_manifold_slack
from .linearisation import Linearisation
from .manifold import Diagnosis, Manifold
from .precision import HALF_THE_DIGITS, epsilon, is_negligible
from .second_derivative import (
    compensation,
    lyapunov_third,
    mixed_and_regularization,
    weighted_third,
)

__all__ = [
    "DISTANCES",
    "ESCAPE",
    "HALF_THE_DIGITS",
    "SOLVE_RTOL",
    "AssumptionError",
    "Derivatives",
    "Diagnosis",
    "Distance",
    "Frame",
    "Geometry",
    "Linearisation",
    "Manifold",
    "ResidualFrame",
    "compensation",
    "epsilon",
    "is_negligible",
    "lyapunov_third",
    "mixed_and_regularization",
    "on_manifold_slack",
    "weighted_third",
]
