"""Read a checkpoint for a model, and write it there: for good, or for a while."""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from .errors import CheckpointError
from .formats import read
from .matching import matched
from .steps import stored_step

Source = Mapping[str, Any] | str | os.PathLike[str]


@dataclass(frozen=True)
class Checkpoint:
    """The ``values`` that fit the ``model``, by the keys of its state dict, and the ``step`` that
    was stored with them."""

    model: nn.Module
    values: dict[str, Any]
    step: int | None

    @property
    def is_whole(self) -> bool:
        """Whether it has all that the model saves, and so leaves no frozen base to the model."""
        own = self.model.state_dict(keep_vars=True)
        written = {id(own[key]) for key in self.values}
        return all(id(each) in written for each in own.values())

    def write(self) -> None:
        """All of it, or on an error nothing."""
        with ExitStack() as undo:
            self._write(undo)
            undo.pop_all()

    @contextmanager
    def written(self) -> Iterator[None]:
        """Afterwards the model is as it was."""
        with ExitStack() as undo:
            self._write(undo)
            yield

    def _write(self, undo: ExitStack) -> None:
        own = self.model.state_dict()
        before = {key: _copied(own[key]) for key in self.values}
        undo.callback(self.model.load_state_dict, before, strict=False)
        self.model.load_state_dict(self.values, strict=False)


def _copied(value: Any) -> Any:
    return value.to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)


def read_checkpoint(
    source: Source, model: nn.Module, measured: Sequence[Tensor], key: str | None
) -> Checkpoint:
    """``measured`` are weights that it must have, beside those that the model trains."""
    if not isinstance(source, Mapping | str | os.PathLike):
        raise TypeError(
            "A checkpoint must be a path or a state dict, such as model.state_dict(), got "
            f"{type(source).__name__}."
        )
    if key is not None and not isinstance(key, str):
        raise TypeError(
            f'key must be the name of a part of the checkpoint, such as "ema", got {key!r}.'
        )
    try:
        if isinstance(source, Mapping):
            saved, step = source, stored_step(source)
        elif (path := Path(source).expanduser()).exists():
            saved, step = read(path, model)
        else:
            raise FileNotFoundError(f"There is no checkpoint at {path}. Check the path.")
        return Checkpoint(model, matched(saved, model, measured, key), step)
    except CheckpointError as error:
        name = "The state dict" if isinstance(source, Mapping) else f"The checkpoint {source}"
        raise type(error)(f"{name} {error}") from error.__cause__
