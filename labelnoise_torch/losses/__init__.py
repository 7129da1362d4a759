"""Loss families, and the modes that intercept calls to them."""

from .custom import CustomLoss
from .family import STAYS_CLEAN, DiagonalRoot, LossCall, Root
from .interception import LossInterceptor, all_options, as_call, perturb_stand_in
from .laws import Law, Signs, widened
from .registry import FAMILY_OF, KNOWN_LOSSES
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
    "Law",
    "LossCall",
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
    "is_additive",
    "is_affine",
    "is_rounding",
    "law_of",
    "perturb_stand_in",
    "smoothness",
    "widened",
]
