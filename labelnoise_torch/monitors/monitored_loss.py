"""Turn the batches that are held, and the user's step, into the ``Pool`` that monitors draw on.

Monitors with the same ``sample_key`` share one ``MonitoredLoss``, and so its data and its checks.
For each point, inside ``TrainingSnapshot.restored``, it takes these steps:

1. get the batches, from training or from the user's data;
2. find the modes in which to measure: those of training, with dropout off;
3. the first time, count what a batch costs.
"""

import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ..objective import (
    BatchIndex,
    BatchLoss,
    Cost,
    ModeFinder,
    ObjectiveSpec,
    Ranks,
    Snapshot,
    as_batches,
    batch_size,
    merged_numbers,
    on_guessed_batches,
    take,
)
from ..support.failures import users_code
from ..support.internals import watching_operations
from ..support.randomness import borrowed_global_state, generator_for
from .batch_attributes import BatchAttributes
from .budget import FEWEST_EXAMPLES, Budget, is_undercounted, recounted
from .given import GivenData
from .held import FEW_EXAMPLES, HeldBatch, private_copy, with_own_objects
from .monitor import Monitor
from .pool import Costs, Pool, PoolMemory
from .replay import TrainingSnapshot
from .run import Run
from .sample import TrainingSample

# The modes and the cost are found on a few rows, where the model or the batch is larger than this.
_TRIAL_ROWS, _LARGE_MODEL, _LARGE_BATCH = 8, 10**6, 64
_TRIAL_BATCHES = 32  # among which one that training does not skip is looked for


class MonitoredLoss:
    """The data and the loss of some ``monitors``, and all that has been found out about them."""

    def __init__(self, run: Run, monitors: Sequence[Monitor]) -> None:
        # Only the arguments behind its ``sample_key`` are read, in which the others agree with it.
        self._run, self._monitor = run, monitors[0]
        self._size = max(monitor.sample_size for monitor in monitors)
        self._data = run.data if self._monitor.data is None else self._monitor.data
        self._given: GivenData | None = None  # once ``_data`` has been read
        self.sample: TrainingSample | None = None  # unless there is ``_data``
        self.failure: Exception | None = None  # which ends its measurements for the rest of the run
        self.has_undecided_attributes = False  # on any rank
        self._costs: Costs | None = None  # once a batch has had a loss
        self._mode_finder = ModeFinder()
        self._may_try_rows = True  # until the loss has failed on a few rows
        self._form: tuple[object, object] = (
            None,
            None,
        )  # of the loss and its state, at the last point
        self._memory = PoolMemory()
        self.restart_sample()

    @property
    def is_replayed(self) -> bool:
        """Whether the loss is the run's own step, which can be checked against a real one."""
        return self._monitor.loss_fn is None and self._run.is_checkable

    @property
    def is_collecting(self) -> bool:
        """Whether the ranks still have to tell each other what they see."""
        takes_all = self.sample is not None and not self.sample.is_complete
        return (takes_all or self.has_undecided_attributes) and self.failure is None

    @property
    def is_filling(self) -> bool:
        """Whether any point has to wait: for batches, or to see what belongs to each."""
        least = self._size if self._monitor.needs_all_data else FEW_EXAMPLES
        lacks_batches = self.sample is not None and not self.sample.has_enough(least)
        return (lacks_batches or self.has_undecided_attributes) and self.failure is None

    @property
    def is_settling(self) -> bool:
        return self.sample is not None and self.sample.is_settling and self.failure is None

    @property
    def is_large(self) -> bool:
        return self.sample is not None and self.sample.is_large and not self._monitor.needs_all_data

    @property
    def is_empty(self) -> bool:
        """Whether it still waits for its first batch."""
        return self.sample is not None and self.is_filling and self.sample.is_empty

    def restart_sample(self) -> None:
        dicts = Snapshot(self._run.modules()).dicts()
        self.attributes = BatchAttributes(dicts, is_watched=self._run.is_checkable)
        self._start_sample()

    def _start_sample(self) -> None:
        if self._data is None:
            is_exact, is_restarted = self._monitor.needs_all_data, self._run.step > 0
            self.sample = TrainingSample(self._size, self._run, is_exact, is_restarted)
            self._memory = PoolMemory()

    def wants_next(self) -> bool:
        """Whether to ``add`` the batch that is passing. It has to be asked once for each."""
        if self.sample is not None and self.sample.should_start_again:
            self._start_sample()
        return self.sample is not None and self.failure is None and self.sample.wants_next()

    def add(self, batch: Any, index: int) -> None:
        """A batch that a step is about to receive."""
        assert self.sample is not None
        self.sample.add(batch, index, self.attributes.candidates())

    def pool(self, snapshot: TrainingSnapshot, is_preview: bool) -> Pool:
        """Without any noise. All ranks call this together."""
        ranks = self._run.ranks
        with self._seeded():
            batches, stream = self._batches(snapshot)
            objective, modes = self._objective(snapshot, batches)
            self._costs = self._costs or self._count(objective, batches)
        weights, places = set(map(id, snapshot.weights)), self.attributes.places()
        form = (modes, weights, places), snapshot.shapes
        # Checks that span the ranks are repeated on all of them or on none.
        is_same = (not ranks.total(new != old) for new, old in zip(form, self._form, strict=True))
        self._memory = self._memory.at_a_later_step(*is_same)
        self._form, source = form, self.sample or self._given
        assert source is not None
        has_all_data = not ranks.total(not source.has_all_data)
        is_shared = self.sample is not None or not self._monitor.needs_all_data
        return Pool(
            loss=objective,
            batches=batches,
            stream=stream,
            ranks=ranks if is_shared else Ranks(),
            costs=self._costs,
            memory=self._memory,
            trial_rows=self._trial_rows(objective, batches),
            share=source.share,
            has_all_data=has_all_data,
            is_given=self.sample is None,
            is_shuffled=self.sample is not None and self.sample.is_shuffled,
            has_indices=self._run.passes_index and self._monitor.loss_fn is None,
            may_keep=not (is_preview or self.is_filling),
        )

    def _count(self, objective: ObjectiveSpec, batches: list[HeldBatch]) -> Costs:
        """All ranks call this together."""
        run, found, x = self._run, None, objective.point()
        with objective.alone_at(x) as loss:
            for index, batch in loss.batches():
                size = max(len(each.keys) for each in batches)
                if cost := _cost_of(
                    partial(loss.evaluate, batch, index), x, size / batch_size(batch)
                ):
                    found = cost, size
                    break
        found = next(filter(None, run.ranks.gather(found)), None)
        if found is None:
            raise ValueError("No batch has had a loss so far. Pass data= with batches that do.")
        cost, size = found
        trained = size  # the size of a training batch
        if self.sample is None:
            trained = run.loader_info().batch_size or min(size, FEWEST_EXAMPLES)
        budget = Budget.for_run(run.length(), cost, x, trained / size)
        return Costs(budget, size, merged_numbers(x.device) / cost.numbers)

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        """The user's loader and hooks draw the same at each point, and the run is not moved on."""
        with borrowed_global_state(next(self._run.model.parameters()).device) as seed:
            seed(0)
            yield

    def _batches(self, snapshot: TrainingSnapshot) -> tuple[list[HeldBatch], Iterable[Any] | None]:
        """The batches that are held, and the stream of all if there are more."""
        places = self.attributes.places()
        if self.sample is not None:
            return [
                replace(each, attributes={k: v for k, v in each.attributes.items() if k in places})
                if each.attributes
                else each
                for each in self.sample.batches()
            ], None
        transfer = partial(self._transferred, snapshot)
        if self._given is None:
            has_statistics = False
            if isinstance(self._data, DataLoader):
                # Batch statistics need the batches that training has, and not those in order.
                first = self._read_data(False, examples=1).held
                batches = [transfer(batch, index) for index, batch in first]
                has_statistics = bool(
                    first and self._objective(snapshot, batches)[0].state.statistics
                )
            self._given = self._read_data(has_statistics, self._monitor.examples)
        return self._given.batches(transfer), self._given.stream(transfer)

    def _read_data(self, batch_statistics: bool, examples: int | None) -> GivenData:
        needs_all, run = self._monitor.needs_all_data, self._run
        ranks = 1 if needs_all else run.ranks.size
        share = None if needs_all or not examples else -(-examples // ranks)
        batches = as_batches(self._data, run.has_criterion, batch_statistics, ranks > 1)
        with users_code:
            return GivenData(batches, share, -(-self._size // ranks))

    def _transferred(self, snapshot: TrainingSnapshot, batch: Any, index: int) -> HeldBatch:
        """A batch of the user's data, after the hooks that a training batch passes."""
        attributes, places, own = self.attributes, self.attributes.places(), dict[Any, Any]()
        if self._run.has_batch_hooks:
            with snapshot.isolation(), users_code:
                before = attributes.copies()
                batch = self._run.transfer(private_copy(batch))
                own = attributes.assigned_since(before)
                if not places <= own.keys():
                    self._run.on_batch_start(batch, index)
                    own |= {key: v for key, v in attributes.candidates().items() if key in places}
        generator = generator_for(torch.device("cpu"), "keys", index)
        keys = torch.rand(batch_size(batch), generator=generator, dtype=torch.float64, device="cpu")
        return HeldBatch(batch, BatchIndex(index), own, keys)

    def _objective(
        self, snapshot: TrainingSnapshot, batches: list[HeldBatch]
    ) -> tuple[ObjectiveSpec, Hashable]:
        """The loss on some trial batches of this rank, and a value that changes with its form."""
        items = [batch.item for batch in batches]
        objective = ObjectiveSpec(snapshot.model_state(), items, self._loss_of)
        if rows := self._trial_rows(objective, batches):
            # Whatever is wrong with the loss itself shows on the whole batches too.
            with on_guessed_batches():
                pieces = [
                    take(item, torch.arange(min(rows, batch_size(item)), device="cpu"))
                    for item in items[:_TRIAL_BATCHES]
                ]
                return self._in_modes(snapshot, objective.on(pieces))
            self._may_try_rows, self._mode_finder = False, ModeFinder()
        return self._in_modes(snapshot, objective)

    def _trial_rows(self, objective: ObjectiveSpec, batches: list[HeldBatch]) -> int | None:
        """The rows of a batch on which checks run, unless they get all."""
        size = max((len(each.keys) for each in batches), default=0)
        rows = max(min(_TRIAL_ROWS, size // 2), 2)
        is_large = objective.state.total > _LARGE_MODEL or size > _LARGE_BATCH
        return rows if self._may_try_rows and is_large and rows < size else None

    def _in_modes(
        self, snapshot: TrainingSnapshot, objective: ObjectiveSpec
    ) -> tuple[ObjectiveSpec, Hashable]:
        training, batch_statistics = objective.state.training, self._monitor.batch_statistics
        state, form = self._mode_finder.find(objective, training, batch_statistics)
        return replace(objective, state=state), form

    def _loss_of(self, item: tuple[Any, int, dict[Any, Any]]) -> Any:
        batch, index, attributes = with_own_objects(item)
        self.attributes.assign(attributes)
        if self._monitor.loss_fn is None:
            return self._run.loss(batch, int(index))
        return self._monitor.loss_fn(self._run.model, batch)


def _cost_of(evaluate: Callable[[], BatchLoss], x: Tensor, scale: float) -> Cost | None:
    """That of a batch ``scale`` times as large as this one, unless training skips it."""
    counted, start = Cost(), time.perf_counter()
    with watching_operations(counted.add):
        if not evaluate().weight:
            return None
    if is_undercounted(counted, x, time.perf_counter() - start):  # which may have been the warm-up
        start = time.perf_counter()
        evaluate()
        counted = recounted(counted, x, time.perf_counter() - start)
    return Cost(round(scale * counted.flops), round(scale * counted.numbers), counted.operations)
