"""Random batches for the strides, from data of any size.

The user's batches are read in a random order into a buffer, whose examples are shuffled and dealt
out in batches of the size that a stride wants. That needs a loss that is a mean over its examples,
which is checked. Any other loss gets the user's batches as they are.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..diffusion import examples_in
from ..manifold import AssumptionError
from ..objective import (
    ObjectiveSpec,
    PointLoss,
    batch_size,
    cost_of_first_batch,
    is_same_loss,
    joined,
    on_guessed_batches,
    some_batches,
    take,
)
from ..support.nested import tensors_in

_BUFFER_BYTES = 2**24
# Up to so many numbers in a forward pass, starting its operations costs about as much as they do.
_CHEAP_NUMBERS = 2**19
_BATCHES_AT_ONCE = 4096  # asked of a loader, which may have to start its workers each time
_ROWS_CHECKED = 8


@dataclass(frozen=True)
class Sampler:
    """Deals out batches of ``rows`` rows, or the user's own if that is ``None``."""

    batches: Iterable[Any]
    count: int  # of those batches
    total_rows: int
    rows: int | None
    joins: bool  # whether rows of different batches may meet
    is_augmented: bool  # a second reading gives other values
    examples_per_row: float  # tokens, for a language model

    @property
    def examples(self) -> float:
        return self.total_rows * self.examples_per_row

    @property
    def examples_per_batch(self) -> float:
        rows = self.total_rows / self.count
        if self.rows is not None:
            rows = self.rows if self.joins else min(rows, self.rows)
        return rows * self.examples_per_row

    def endless(self, loss: PointLoss, generator: torch.Generator) -> Iterator[Any]:
        """``generator`` is on the CPU."""
        source = self._in_random_order(loss, generator)
        if self.rows is None:
            yield from source
        elif self.rows >= self.total_rows and self.joins and not self.is_augmented:
            # In one order, so that the probes of successive strides can cancel each other's errors.
            yield from itertools.repeat(joined(list(itertools.islice(source, self.count))))
        elif not self.joins:
            for batch in source:
                order = torch.randperm(batch_size(batch), generator=generator, device="cpu")
                pieces = order.tensor_split(-(-len(order) // self.rows))
                yield from (take(batch, piece) for piece in pieces)
        else:
            yield from self._dealt(source, self.rows, generator)

    def _dealt(self, source: Iterator[Any], rows: int, generator: torch.Generator) -> Iterator[Any]:
        buffer: list[Any] = []
        while True:
            size = read = 0
            while sum(map(batch_size, buffer)) < rows or (
                size < _BUFFER_BYTES and read < self.count
            ):
                buffer.append(next(source))
                size, read = size + _bytes(buffer[-1]), read + 1
            whole = buffer[0] if len(buffer) == 1 else joined(buffer)
            order = torch.randperm(batch_size(whole), generator=generator, device="cpu")
            buffer = []
            for piece in order.split(rows):
                if len(piece) == rows:
                    yield take(whole, piece)
                else:
                    buffer.append(take(whole, piece))

    def _in_random_order(self, loss: PointLoss, generator: torch.Generator) -> Iterator[Any]:
        """Epoch after epoch. A stream keeps its own order, as it does in training."""
        while True:
            epochs = range(-(-_BATCHES_AT_ONCE // self.count))
            orders = (torch.randperm(self.count, generator=generator, device="cpu") for _ in epochs)
            chosen = some_batches(self.batches, torch.cat([*orders]).tolist())
            yield from (batch for _, batch in loss.over(chosen or self.batches).batches())


def _bytes(batch: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(batch))


def _shapes(batch: Any) -> tuple[torch.Size, ...]:
    return tuple(tensor.shape[1:] for tensor in tensors_in(batch))


def sampler_for(spec: ObjectiveSpec, x: Tensor, examples_per_step: float) -> Sampler:
    """Reads the data once. If it is small and always the same, it stays in memory."""
    with spec.at(x) as loss:
        first = loss.first()
        assert first is not None  # or no weights would have been found for the batches
        examples, sample = examples_in(loss, first), first.batch
        del first
        loss.release()
        per_row = examples / batch_size(sample)
        cheap_rows = _CHEAP_NUMBERS * batch_size(sample) // cost_of_first_batch(loss).numbers
        is_augmented = _is_augmented(loss)
        kept, sizes, shapes, size = [], [], set(), 0
        for _, batch in loss.batches():
            sizes.append(batch_size(batch))
            shapes.add(_shapes(batch))
            if (size := size + _bytes(batch)) <= _BUFFER_BYTES:
                kept.append(batch)
    # The objective's batches are known to fit in memory, and a step may have several of them.
    rows = min(max(round(examples_per_step / per_row), 1), max(sizes))
    if not spec.state.statistics:  # whose noise depends on the size of a batch
        rows = min(max(rows, cheap_rows), sum(sizes))
    is_mean = _is_a_mean(spec, sample, x)
    if not is_mean and max(sizes) != round(examples_per_step / per_row):
        raise AssumptionError(
            f"The loss is no plain mean over its examples, so it depends on the size of a batch. "
            f"The Objective has batches of {max(sizes) * per_row:g}, but "
            f"batch_size={examples_per_step:g}. Give it batches of the size that training uses."
        )
    return Sampler(
        kept if len(kept) == len(sizes) and not is_augmented else spec.batches,
        len(sizes),
        sum(sizes),
        rows if is_mean else None,
        len(shapes) == 1 and _can_join(sample),
        is_augmented,
        per_row,
    )


def _is_augmented(loss: PointLoss) -> bool:
    if (twice := some_batches(loss.data, [0, 0])) is None:
        return False
    one, other = (tensors_in(batch) for _, batch in loss.over(twice).batches())
    return not all(a is b or torch.equal(a, b) for a, b in zip(one, other, strict=True))


def _can_join(batch: Any) -> bool:
    with on_guessed_batches() as attempt:
        joined([take(batch, torch.zeros(size, dtype=torch.long, device="cpu")) for size in (1, 2)])
    return attempt.error is None


def _is_a_mean(spec: ObjectiveSpec, batch: Any, x: Tensor) -> bool:
    """Whether some rows give the same loss as those rows twice over, and as their two halves.
    Batch statistics are off for this."""
    state = spec.state
    spec = replace(spec, state=state.in_modes(state.training - state.statistics), weight_fn=None)
    with on_guessed_batches():
        rows = torch.arange(min(_ROWS_CHECKED, batch_size(batch)), device="cpu")
        some = spec.on([take(batch, rows)])
        regrouped = [rows.repeat(2)], rows.chunk(2)
        return all(
            is_same_loss(some, [take(batch, part) for part in parts], x, order=0)
            for parts in regrouped
        )
    return False
