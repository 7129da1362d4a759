"""Random batches for the strides, from data of any size.

The user's batches are read in a random order into a buffer, whose examples are shuffled and dealt
out in batches of the size that a stride wants. That needs a loss that is a mean over its examples,
which is checked. Any other loss gets the user's batches as they are.
"""

import itertools
import math
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..diffusion import examples_in
from ..manifold import AssumptionError
from ..objective import (
    ObjectiveSpec,
    Pieces,
    PointLoss,
    batch_size,
    cost_of_first_batch,
    is_same_loss,
    joined,
    known_length,
    on_guessed_batches,
    size_with_rest,
    some_batches,
    take,
)
from ..support.nested import tensors_in

_BUFFER_BYTES = 2**24
# Up to so many numbers in a forward pass, starting its operations costs about as much as they do.
_CHEAP_NUMBERS = 2**19
_BATCHES_AT_ONCE = 4096  # asked of a loader, which may have to start its workers each time
_ROWS_CHECKED = 4  # of a batch
_SAME_SIZE = 0.1  # the share by which two sizes may differ, as a count of tokens is rough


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
    examples_per_step: float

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
            held, size, read = sum(map(batch_size, buffer)), 0, 0
            while held < rows or (size < _BUFFER_BYTES and read < self.count):
                buffer.append(batch := next(source))
                held, size, read = held + batch_size(batch), size + _bytes(batch), read + 1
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
    """Runs through the data once. If it is small and always the same, it stays in memory."""
    kept, sizes, shapes, size, examples, samples = [], [], set(), 0, 0, []
    # Batches that had to be cut for memory are still drawn from as a whole.
    given = spec.batches.whole if isinstance(spec.batches, Pieces) else spec.batches
    with spec.at(x) as loss:
        loss.release()
        is_augmented, cost = _is_augmented(loss.over(given)), cost_of_first_batch(loss)
        for index, batch in loss.batches():
            examples += _examples_of(loss, batch, index)
            sizes.append(batch_size(batch))
            shapes.add(_shapes(batch))
            if (size := size + _bytes(batch)) <= _BUFFER_BYTES:
                kept.append(batch)
            if index & (index + 1) == 0:  # ever further apart
                samples.append(_first_rows(batch))
    per_row, largest = examples / sum(sizes), max(sizes)
    rows_per_step = examples_per_step / per_row
    is_mean = _is_a_mean(spec, samples[0], x)
    if not (is_mean or _is_about(largest, rows_per_step)):
        raise AssumptionError(
            f"The loss is no plain mean over its examples, so it depends on the size of a batch. "
            f"The Objective has batches of {largest * per_row:.0f}, but "
            f"batch_size={examples_per_step:g}. Give it batches of the size that training uses."
        )
    # The objective's batches are known to fit in memory, and a step may have several of them.
    rows = min(max(round(rows_per_step), 1), largest)
    if not spec.state.statistics:  # whose noise depends on the size of a batch
        rows = min(max(rows, _CHEAP_NUMBERS * sizes[0] // cost.numbers), sum(sizes))
    if _is_about(size_with_rest(given) or 0, rows_per_step):
        # This is the run's own loader. The short batch at its end is a noisier step.
        examples_per_step = per_row * statistics.harmonic_mean(sizes)
    source = kept if len(kept) == len(sizes) and not is_augmented else given
    return Sampler(
        source,
        known_length(source) or len(sizes),
        sum(sizes),
        rows if is_mean else None,
        is_mean and len(shapes) == 1 and _can_join(spec, samples, x),
        is_augmented,
        per_row,
        examples_per_step,
    )


def _is_about(rows: int, rows_per_step: float) -> bool:
    return math.isclose(rows, rows_per_step, rel_tol=_SAME_SIZE)


def _examples_of(loss: PointLoss, batch: Any, index: int) -> int:
    found = loss.evaluate(batch, index)
    if found.is_skipped:
        raise AssumptionError(
            f"Training skips batch {index}, which a forecast cannot do. Leave it out of the data."
        )
    return examples_in(loss, found)


def _is_augmented(loss: PointLoss) -> bool:
    if (twice := some_batches(loss.data, [0, 0])) is None:
        return False
    one, other = (tensors_in(batch) for _, batch in loss.over(twice).batches())
    return not all(a is b or torch.equal(a, b) for a, b in zip(one, other, strict=True))


def _first_rows(batch: Any) -> Any:
    """A few, for the checks. ``None`` if the batch cannot be cut."""
    with on_guessed_batches():
        return take(batch, torch.arange(min(_ROWS_CHECKED, batch_size(batch)), device="cpu"))
    return None


def _is_same(spec: ObjectiveSpec, batches: list[Any], regrouped: list[Any], x: Tensor) -> bool:
    """Whether both give the same loss, once batch statistics are off."""
    state = spec.state.in_modes(spec.state.training - spec.state.statistics)
    return is_same_loss(replace(spec, state=state).on(batches), regrouped, x, order=0)


def _is_a_mean(spec: ObjectiveSpec, sample: Any, x: Tensor) -> bool:
    """Whether these rows give the same loss twice over, and in two halves."""
    if sample is None:
        return False
    rows = torch.arange(batch_size(sample), device="cpu")
    regroupings = (
        [take(sample, part) for part in parts] for parts in ([rows.repeat(2)], rows.chunk(2))
    )
    return all(_is_same(spec, [sample], each, x) for each in regroupings)


def _can_join(spec: ObjectiveSpec, samples: list[Any], x: Tensor) -> bool:
    """Not if batches differ in kind, as where each is for one task."""
    with on_guessed_batches():
        samples = [*samples, take(samples[0], torch.zeros(1, dtype=torch.long, device="cpu"))]
        return _is_same(spec, samples, [joined(samples)], x)
    return False
