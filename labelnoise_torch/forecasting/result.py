"""What ``forecast`` returns."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from ..support.plots import axes_or_new

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True)
class Forecast:
    """Where SGD will be, on average over its noise.

    Attributes:
        steps: The counts of optimizer steps that were asked for.
        points: The weights after each, of shape ``(len(steps), D)``.
        trace: The trace at each point, as ``hessian_trace`` measures it.
        loss: The loss at each point, averaged over the noise. A real run jitters around the point,
            so its loss is a little higher.
        trace_stderr: The error of measuring each trace. That of the forecast itself is larger.

    >>> import torch
    >>> steps, trace = torch.tensor([0, 100]), torch.tensor([8.0, 3.0])
    >>> ahead = Forecast(steps, torch.zeros(2, 5), trace, torch.ones(2), torch.zeros(2))
    >>> ahead
    trace 8 at step 0, 3 at step 100
    >>> ahead.steps_until(4)
    80
    """

    steps: Tensor
    points: Tensor
    trace: Tensor
    loss: Tensor
    trace_stderr: Tensor

    def __repr__(self) -> str:
        ends = sorted({0, len(self.steps) - 1})
        return "trace " + ", ".join(f"{self.trace[i]:.4g} at step {self.steps[i]:,}" for i in ends)

    def steps_until(self, trace: float) -> int | None:
        """When the trace first falls to a value, or ``None`` if it does not by the last step.
        Between two of the ``steps`` it is taken to change evenly.

        Args:
            trace: The value, such as ``ahead.trace[0] / 2``.
        """
        goal, steps, traces = float(trace), self.steps.tolist(), self.trace.tolist()
        place = next((place for place, each in enumerate(traces) if each <= goal), None)
        if not place:
            return None if place is None else steps[0]
        share = (traces[place - 1] - goal) / (traces[place - 1] - traces[place])
        return round(steps[place - 1] + share * (steps[place] - steps[place - 1]))

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the trace against the steps.

        Args:
            ax: Where to draw; by default a new figure.
        """
        ax = axes_or_new(ax)
        ax.plot(self.steps.cpu(), self.trace.cpu(), marker=".", label="forecast")
        ax.set(xlabel="optimizer steps from now", ylabel="trace")
        return ax
