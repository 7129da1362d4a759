"""The known losses: the mode that intercepts them, the laws of their labels, and their curvature.

Start at ``interception.py``. It turns each call of a known loss into a ``LossCall`` (``call.py``),
of one of the families in ``classification.py``, ``regression.py`` and ``custom.py``.
"""

from ..support.rounding import is_rounding
from .call import LossCall
from .checks import Gradient, Smoothness, is_additive, is_affine, smoothness
from .custom import CustomLoss
from .interception import (
    FAMILY_OF,
    KNOWN_LOSSES,
    STAYS_CLEAN,
    LabelPolicy,
    LossHistory,
    LossInterceptor,
    all_options,
    as_call,
    gets_noise,
    perturb_stand_in,
    rank_losses,
)
from .laws import Law, Levels, Signs, widened
from .reuse import REUSED, UNCHECKED, TargetUses
from .roots import DiagonalRoot, Root, SoftmaxRoot, WideSoftmaxRoot
from .targets import check_values, law_of

__all__ = [
    "FAMILY_OF",
    "KNOWN_LOSSES",
    "REUSED",
    "STAYS_CLEAN",
    "UNCHECKED",
    "CustomLoss",
    "DiagonalRoot",
    "Gradient",
    "LabelPolicy",
    "Law",
    "Levels",
    "LossCall",
    "LossHistory",
    "LossInterceptor",
    "Root",
    "Signs",
    "Smoothness",
    "SoftmaxRoot",
    "TargetUses",
    "WideSoftmaxRoot",
    "all_options",
    "as_call",
    "check_values",
    "gets_noise",
    "is_additive",
    "is_affine",
    "is_rounding",
    "law_of",
    "perturb_stand_in",
    "rank_losses",
    "smoothness",
    "widened",
]
