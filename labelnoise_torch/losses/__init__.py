"""Loss families, and the modes that intercept calls to them."""

from .custom import CustomLoss
from .family import DiagonalRoot, LossCall, Root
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
    is_auxiliary,
    perturb_stand_in,
    rank_losses,
)
from .laws import Law, Levels, Signs, widened
from .reuse import REUSED, UNCHECKED, TargetUses
from .softmax_root import SoftmaxRoot, WideSoftmaxRoot
from .targets import check_values, law_of
from .trials import Gradient, Smoothness, is_additive, is_affine, is_rounding, smoothness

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
    "is_auxiliary",
    "is_rounding",
    "law_of",
    "perturb_stand_in",
    "rank_losses",
    "smoothness",
    "widened",
]
