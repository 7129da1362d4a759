"""Problems with known answers, in float64. The general solver never uses their closed forms.

>>> from labelnoise_torch import hessian_trace
>>> round(hessian_trace(Circle().objective()).value, 6)
9.0
"""

from .olm import OLM
from .toys import Circle, Motor

__all__ = ["OLM", "Circle", "Motor"]
