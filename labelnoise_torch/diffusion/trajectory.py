"""Simulated paths, and their file format."""

import os
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..stored.trajectory import FORMAT, VERSION, migrated
from ..support.plots import axes_or_new

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_LINES = 20  # in a plot
# What torch.load, or a look at what it returns, raises for a file that is not ours.
_DAMAGE = pickle.UnpicklingError, RuntimeError, OSError, EOFError, LookupError, TypeError


@dataclass(frozen=True)
class Trajectory:
    """Paths of the limiting diffusion.

    Attributes:
        times: The slow times.
        points: Of shape ``(paths, len(times), D)``, or with ``observe(x)`` in place of ``x``.
        exit_time: For each path, when the assumptions stopped holding; infinite if they never did.
            A path that has exited stays where it stopped. For a random path the time is accurate
            to one step, and slightly late on average.
        exit_reason: For each path, why, or ``None``.
        stderr: Where a term of the drift was sampled, the standard error of the point at each time,
            in norm. It adds up that of the drift, so it is mostly too large. Otherwise ``None``.

    >>> import labelnoise_torch as ln
    >>> line = ln.Objective.from_function(lambda x: x[1] ** 2, torch.tensor([1.0, 0.0]))
    >>> trajectory = ln.LimitingDiffusion(line, None, extra_drift=lambda x: -x).simulate([0, 0.1])
    >>> trajectory
    1 path(s) to slow time 0.1, points of shape (1, 2, 2)
    >>> trajectory.points[0, :, 0]
    tensor([1.0000, 0.9048])
    """

    times: Tensor
    points: Tensor
    exit_time: Tensor
    exit_reason: tuple[str | None, ...]
    stderr: Tensor | None = None

    def __repr__(self) -> str:
        exited = sum(reason is not None for reason in self.exit_reason)
        text = f"{len(self.points)} path(s) to slow time {self.times[-1]:.4g}"
        text += f", points of shape {tuple(self.points.shape)}"
        if self.stderr is not None:
            text += f" ± {self.stderr[-1]:.2g}"
        return f"{text}, {exited} EXITED" if exited else text

    def save(self, path: str | os.PathLike) -> None:
        """Write a file that every later release can load. A failure leaves an older file whole.

        Args:
            path: The file to write.
        """
        content = {
            "format": FORMAT,
            "version": VERSION,
            "times": self.times.cpu(),
            "points": self.points.cpu(),
            "exit_time": self.exit_time.cpu(),
            "exit_reason": list(self.exit_reason),
            "stderr": None if self.stderr is None else self.stderr.cpu(),
        }
        partial = Path(f"{path}.partial")
        try:
            torch.save(content, partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: str | os.PathLike) -> "Trajectory":
        """Read a saved trajectory onto the CPU. No code in the file is run.

        Args:
            path: A file that ``save`` wrote.
        """
        with open(path, "rb") as file:
            try:
                content = torch.load(file, map_location="cpu", weights_only=True)
                if content["format"] != FORMAT:
                    raise KeyError("format")
                content = migrated(content)
                if content["version"] <= VERSION:
                    return cls(
                        content["times"],
                        content["points"],
                        content["exit_time"],
                        tuple(content["exit_reason"]),
                        content["stderr"],
                    )
            except _DAMAGE as error:
                raise ValueError(f"{path} is damaged, or is not a saved Trajectory.") from error
        raise ValueError(
            f"{path} has format {content['version']}, and this release reads up to format "
            f"{VERSION}. Upgrade labelnoise_torch."
        )

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the first 20 coordinates against slow time: the mean path, in its 5–95% band.

        Args:
            ax: Where to draw; by default a new figure.
        """
        ax = axes_or_new(ax)
        times = self.times.cpu()
        values = self.points.cpu().double().reshape(*self.points.shape[:2], -1)[..., :_MOST_LINES]
        for paths in values.unbind(2):
            (line,) = ax.plot(times, paths.mean(0))
            if len(paths) > 1:
                low, high = paths.quantile(paths.new_tensor([0.05, 0.95]), dim=0)
                ax.fill_between(times, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
        ax.set_xlabel("slow time")
        return ax
