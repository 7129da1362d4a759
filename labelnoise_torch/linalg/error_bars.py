"""Widen a variance that was itself estimated, so that its error bar holds."""

import math

from scipy.special import ndtri, stdtrit

# Student's law is applied at 99%, not at 95%. Probes are skewed, and sampling stops when their
# variance looks small, so at 95% the runs whose probes happened to agree would be overconfident.
_LEVEL = 0.995
# With 2 here, the interval of a small graph network covered the truth in only 92% of runs.
_SKEW = 4
# Below this share of a mean, the correction for skew would grow without limit.
_LEAST_SKEW_FACTOR = 0.25


def widened_variance(variance: float, degrees_of_freedom: float) -> float:
    """A sample variance, scaled up by Student's law where few samples stand behind it."""
    if variance == 0 or math.isinf(variance):
        return variance
    return variance * float(stdtrit(degrees_of_freedom, _LEVEL) / ndtri(_LEVEL)) ** 2


def skewed_variance(variance: float, mean: float) -> float:
    """For a mean of squares, whose scatter grows with it: the variance that it has further up.

    Otherwise the draws that fall short would also be those that claim the smallest error.
    """
    if not mean:
        return variance
    return variance / max(1 - _SKEW * math.sqrt(variance) / mean, _LEAST_SKEW_FACTOR) ** 2
