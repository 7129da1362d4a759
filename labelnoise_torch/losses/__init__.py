"""The known losses: the mode that intercepts them, the laws of their labels, and their curvature.

Start at ``interception.py``. It turns each call of a known loss into a ``LossCall`` (``call.py``),
of one of the families in ``classification.py``, ``regression.py`` and ``custom.py``.
"""

from .call import LossCall
from .checks import Smoothness, is_additive, is_affine, smoothness
from .custom import CustomLoss
from .interception import (
    KNOWN_LOSSES,
    STAYS_CLEAN,
    LabelPolicy,
    LossInterceptor,
    all_options,
    as_call,
    gets_noise,
    perturb_stand_in,
    rank_losses,
)
from .laws import Law, Signs, widened
from .reuse import REUSED, UNCHECKED, TargetUses
from .roots import DiagonalRoot, Root, SoftmaxRoot, WideSoftmaxRoot
from .targets import check_values, law_of
