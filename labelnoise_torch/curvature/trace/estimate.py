"""The result of a trace estimator, and the statistics behind its error."""

import math
from dataclasses import dataclass, field

from scipy.special import ndtri, stdtrit

# Two standard errors cover what they would for a normal law. The rule for stopping is stricter,
# or runs whose few probes happened to agree would stop early and be overconfident.
REPORTING_LEVEL = 0.97725
STOPPING_LEVEL = 0.995


@dataclass(frozen=True)
class Estimate:
    """An estimate of ``tr ∇²L`` on the given data.

    Attributes:
        value: The estimate.
        stderr: Its standard error, widened for few probes: ``value ± 2 stderr`` is a 95% interval.
        converged: Whether ``stderr ≤ rtol · |value|`` was reached within the budget.
        by_parameter: The share of each trainable parameter, by name. They add up to ``value``.
        route: How it was computed, in words.
        probes: The passes that were spent on each batch.
    """

    value: float
    stderr: float
    converged: bool
    by_parameter: dict[str, float] = field(repr=False)
    route: str
    probes: int

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        warning = "" if self.converged else ", NOT converged"
        return f"{self.value:.6g} ± {self.stderr:.2g} ({self.route}{warning})"


def widened_variance(variance: float, degrees_of_freedom: float, level: float) -> float:
    """A variance that was itself estimated, scaled by Student's law to be safe at ``level``."""
    if variance == 0 or math.isinf(variance):
        return variance
    return variance * float(stdtrit(degrees_of_freedom, level) / ndtri(level)) ** 2


def skewed_variance(variance: float, mean: float) -> float:
    """For a mean of squares, whose scatter grows with it: the variance at the top of its interval.

    Otherwise the draws that fall short would also be those that claim the smallest error.
    """
    return variance / max(1 - 2 * math.sqrt(variance) / mean, 0.25) ** 2 if mean else variance
