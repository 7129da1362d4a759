"""The minimisers of a loss: the way to them, the distance, and their geometry.

``manifold.py`` is the public class. ``geometry.py`` gets onto the manifold, by the gradient flow of
``flow.py``, and builds a ``Frame`` there: the tangent and normal spaces (``frame.py``). By size,
that comes from ``dense.py`` or from ``matrix_free.py``.
"""

from .assumptions import HALF_THE_DIGITS, AssumptionError, NoMinimiserError, is_negligible
from .derivatives import Derivatives
from .distance import DISTANCES, Distance
from .flow import ESCAPE
from .frame import (
    Frame,
    ResidualFrame,
    compensation,
    lyapunov_third,
    mixed_and_regularization,
    weighted_third,
)
from .geometry import SOLVE_RTOL, Geometry, on_manifold_slack
from .linearisation import Linearisation
from .manifold import Diagnosis, Manifold
