"""Simulated paths, and their file format."""

import os
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FORMAT, _VERSION = "labelnoise_torch.Trajectory", 2
_MOST_LINES = 20


@dataclass(frozen=True)
class Trajectory:
    """Paths of the limiting diffusion.

    Attributes:
        times: The slow times.
        points: Of shape ``(paths, len(times), D)``, or with ``observe(x)`` in place of ``x``.
        exit_time: For each path, when the assumptions stopped holding; infinite if they never did.
            A path that has exited stays where it stopped.
        exit_reason: For each path, why, or ``None``.
        stderr: Where a term of the drift was sampled, the standard error of the point at each time,
            in norm. It adds up that of the drift, so it is mostly too large. Otherwise ``None``.
    """

    times: Tensor
    points: Tensor
    exit_time: Tensor
    exit_reason: tuple[str | None, ...]
    stderr: Tensor | None = None

    def __repr__(self) -> str:
        exited = sum(reason is not None for reason in self.exit_reason)
        return (
            f"Trajectory(times from {self.times[0]:.4g} to {self.times[-1]:.4g}, "
            f"points of shape {tuple(self.points.shape)}, {exited} path(s) exited)"
        )

    def save(self, path: str | os.PathLike) -> None:
        """Write a file that every later release can load. A failure leaves an older file whole.

        Args:
            path: The file to write.
        """
        names = ["times", "points", "exit_time", *["stderr"] * (self.stderr is not None)]
        tensors = {name: getattr(self, name).cpu() for name in names}
        version = 1 if self.stderr is None else _VERSION  # so that older releases can read it
        content = {"format": _FORMAT, "version": version, "exit_reason": list(self.exit_reason)}
        partial = Path(f"{path}.partial")
        try:
            torch.save(content | tensors, partial)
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
                if content["format"] != _FORMAT:
                    raise KeyError("format")
                if content["version"] <= _VERSION:
                    tensors = (content[name] for name in ("times", "points", "exit_time"))
                    reasons = tuple(content["exit_reason"])
                    return cls(*tensors, reasons, content.get("stderr"))  # type: ignore[call-arg]
            except (
                pickle.UnpicklingError,
                RuntimeError,
                OSError,
                EOFError,
                LookupError,
                TypeError,
            ) as error:
                raise ValueError(f"{path} is damaged, or is not a saved Trajectory.") from error
        raise ValueError(
            f"{path} has format {content['version']}, and this release reads up to format "
            f"{_VERSION}. Upgrade labelnoise_torch."
        )

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the first 20 coordinates against slow time: the mean path, in its 5–95% band.

        Args:
            ax: Where to draw; by default a new figure.
        """
        if ax is None:
            from matplotlib import pyplot

            ax = pyplot.subplots()[1]
        times = self.times.cpu()
        values = self.points.cpu().double().reshape(*self.points.shape[:2], -1)[..., :_MOST_LINES]
        for paths in values.unbind(2):
            (line,) = ax.plot(times, paths.mean(0))
            if len(paths) > 1:
                low, high = paths.quantile(paths.new_tensor([0.05, 0.95]), dim=0)
                ax.fill_between(times, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
        ax.set_xlabel("slow time")
        return ax
