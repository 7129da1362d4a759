"""The size of an adaptive integrator's next step."""

import math

_SAFETY = 0.9  # aims a little under the tolerance, so that few steps are rejected
_DEEPEST_CUT = 0.15  # further out, the estimate of the error cannot be trusted
_CUT_AFTER_FAILURE = 0.3  # where there is no estimate at all


def step_factor(error: float, order: int, most: float) -> float:
    """For an ``error`` in units of the tolerance, which grows as the step to the ``order``."""
    if not math.isfinite(error):
        return _CUT_AFTER_FAILURE
    return min(max(_SAFETY * error ** (-1 / order), _DEEPEST_CUT), most) if error else most
