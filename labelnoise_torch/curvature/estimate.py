"""The result of a trace, and where in the model and the data that trace sits."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..support.plots import axes_or_new

if TYPE_CHECKING:
    from matplotlib.axes import Axes

TRACE_NAMES = {None: "trace of the Hessian", "weights": "relative trace"}
_NEAR_MISS = 2  # an error up to this many times the tolerance is printed without alarm
_MOST_BARS = 30  # whose names can be read in one figure
_INCHES_FOR_A_BAR = 0.22
_SOURCE = "_find_by_example"


@dataclass(frozen=True)
class Estimate:
    """An estimate of ``tr ∇²L`` on the given data. It prints as ``value ± stderr``.

    Attributes:
        value: The estimate.
        stderr: The error from the probes, and from any draw of examples, widened where they are
            few: ``value ± 2 stderr`` is a 95% interval for the trace on all these data.
        converged: Whether ``stderr ≤ rtol · |value|`` was reached within the budget.
        by_parameter: The share of each trainable parameter, by name. They add up to ``value``.
        route: How it was computed, in words.
        probes: The passes that were spent on each batch.
        sample_stderr: The error from the choice of examples, were they a random sample of more.
            It is NaN where there are no two examples or batches whose traces can be told apart.
        rtol: The relative error that was asked for.
        scale: ``"weights"`` for the relative trace, and ``None`` for the plain one.
        by_parameter_stderr: The same error, for each share.

    >>> import torch, labelnoise_torch as ln
    >>> bowl = ln.Objective.from_function(lambda x: x[0] ** 2 + 3 * x[1] ** 2, torch.zeros(2))
    >>> found = ln.hessian_trace(bowl)
    >>> found.value, found.stderr, found.route
    (8.0, 0.0, 'exact')
    """

    value: float
    stderr: float
    converged: bool
    by_parameter: dict[str, float]
    route: str
    probes: int
    sample_stderr: float = field(default=math.nan, compare=False)
    rtol: float = 0.0
    scale: str | None = None
    by_parameter_stderr: dict[str, float] | None = field(default=None, compare=False)

    def __float__(self) -> float:
        return self.value

    def __repr__(self) -> str:
        text = f"{self.value:.6g} ± {self.stderr:.2g}"
        if self.converged:
            return text
        reached = self.stderr / abs(self.value) if self.value else math.inf
        if reached <= _NEAR_MISS * self.rtol:
            return f"{text} (reached {100 * reached:.3g}%, not {100 * self.rtol:.3g}%)"
        return f"{text} (NOT converged)"

    def __getstate__(self) -> dict[str, Any]:
        """A pickle or a copy has the numbers so far, and neither the model nor the data."""
        return {name: value for name, value in vars(self).items() if name != _SOURCE}

    @property
    def by_layer(self) -> dict[str, float]:
        """The share of each module that has parameters of its own."""
        return by_layer(self.by_parameter)

    @property
    def by_layer_stderr(self) -> dict[str, float]:
        """The error of each. Those of a weight and its bias are added, as they move together."""
        return by_layer(self.by_parameter_stderr or dict.fromkeys(self.by_parameter, math.nan))

    @property
    def by_example(self) -> Tensor:
        """The trace of each example's own loss, in the order of the data. It is computed on first
        use, and is NaN for an example that has no labels."""
        return self._by_example[0]

    @property
    def by_example_stderr(self) -> Tensor:
        """The error of each, which is zero where it is exact."""
        return self._by_example[1]

    @cached_property
    def _by_example(self) -> tuple[Tensor, Tensor]:
        if _SOURCE not in vars(self):
            raise ValueError(
                "This Estimate was copied or stored without its model. Read by_example before "
                "that, or call hessian_trace again."
            )
        found = vars(self)[_SOURCE]()
        del vars(self)[_SOURCE]
        return found

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw each layer's share as a bar, with two standard errors. Of more than 30 layers, the
        smallest are drawn as one.

        Args:
            ax: Where to draw; by default a new figure.
        """
        shares, errors = self.by_layer, self.by_layer_stderr
        bars = {name: (share, errors[name]) for name, share in shares.items()}
        if len(bars) > _MOST_BARS:
            small = sorted(shares, key=lambda name: -abs(shares[name]))[_MOST_BARS - 1 :]
            values, stderrs = zip(*map(bars.pop, small), strict=True)
            bars[f"{len(small)} other layers"] = sum(values), sum(stderrs)
        longest = max(map(len, bars))
        ax = axes_or_new(ax, (5.5 + 0.07 * longest, 1.6 + _INCHES_FOR_A_BAR * len(bars)))
        widths = [2 * error if math.isfinite(error) else math.nan for _, error in bars.values()]
        ax.barh(range(len(bars)), [share for share, _ in bars.values()], xerr=widths, capsize=2)
        ax.set_yticks(range(len(bars)), list(bars), parse_math=False)
        ax.set_ylim(len(bars) - 0.4, -0.6)
        ax.set(xlabel="share, ± 2 standard errors", ylabel="layer")
        ax.set_title(f"The {TRACE_NAMES[self.scale]}:\n{self}")
        return ax


def offer_by_example(estimate: Estimate, find: Callable[[], tuple[Tensor, Tensor]]) -> None:
    """``find`` is no field, so that comparing, printing and ``asdict`` leave the model alone."""
    vars(estimate)[_SOURCE] = find


def by_layer(by_parameter: Mapping[str, float]) -> dict[str, float]:
    """The sums over the parameters of each module."""
    layers: dict[str, float] = defaultdict(float)
    for name, share in by_parameter.items():
        layer, is_parametrized, _ = name.partition(".parametrizations.")
        if not is_parametrized:
            layer = name.rpartition(".")[0]
        layers[layer or name] += share
    return dict(layers)
