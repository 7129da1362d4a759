"""Problems with known answers, in float64. The general solver never uses their closed forms."""

from .olm import OLM
from .toys import Circle, Motor

__all__ = ["OLM", "Circle", "Motor"]
