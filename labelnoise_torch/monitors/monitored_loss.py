"""Turn a sample and the user's step into the objective that monitors measure.

Monitors with the same ``sample_key`` share one ``MonitoredLoss``, and so its sample and its checks.
For each point, inside ``TrainingSnapshot.restored``, it takes these steps:

1. get the batches, from the sample or from the user's data;
2. find the modes in which to measure: those of training, with dropout off;
3. cut the last batch to the sample's size and merge small batches, where the loss stays the same;
4. work out what the run can afford on that sample.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..objective import (
    BatchIndex,
    CheckCache,
    ModeFinder,
    ObjectiveSpec,
    Ranks,
    Snapshot,
    as_batches,
    batch_size,
    batches_at_once,
    cost_of_first_batch,
    is_same_loss,
    joined,
    take,
)
from ..support.failures import Attempt, users_code
from ..support.randomness import borrowed_global_state
from .batch_attributes import BatchAttributes
from .budget import FEWEST_EXAMPLES, Budget
from .monitor import MeasureContext, Monitor
from .replay import TrainingSnapshot
from .run import Run
from .sample import (
    GivenData,
    SampleBatch,
    TrainingSample,
    private_copy,
    with_own_objects,
)

# ``take`` and ``joined`` guess at the layout of a batch, and may fail on it in these ways.
_LAYOUT_ERRORS = (RuntimeError, TypeError, ValueError, LookupError, MemoryError)


class MonitoredLoss:
    """The data and the loss of some monitors, and all that has been found out about them.

    ``monitor`` is any one of them. Only the arguments behind its ``sample_key`` are read.
    """

    def __init__(self, run: Run, monitor: Monitor) -> None:
        self._run, self._monitor, self._size = run, monitor, monitor.sample_size
        self._data = run.data if monitor.data is None else monitor.data
        self._given: GivenData | None = None  # once ``_data`` has been read
        self.sample: TrainingSample | None = None  # unless there is ``_data``
        self.budget: Budget | None = None  # once a batch has had a loss
        self.failure: Exception | None = None  # which ends its measurements for the rest of the run
        self.has_undecided_attributes = False  # on any rank
        self._batch_size = self._most_at_once = 1  # found with the budget
        self._mode_finder = ModeFinder()
        # The modes, weights and batches of the last point. Until they change, the checks are kept,
        # and so are the arguments of ``_rebatched``.
        self._form: object = None
        self._checks: dict[Any, CheckCache] = defaultdict(CheckCache)
        self._cuts, self._at_once = False, 1
        self.restart_sample()

    @property
    def is_replayed(self) -> bool:
        """Whether the loss is the run's own step, which can be checked against a real one."""
        return self._monitor.loss_fn is None and self._run.is_checkable

    @property
    def takes_batches(self) -> bool:
        return self.sample is not None and not self.sample.is_complete and self.failure is None

    @property
    def is_filling(self) -> bool:
        """Whether its points have to wait: for batches, or to see what belongs to each."""
        return self.takes_batches or (self.has_undecided_attributes and self.failure is None)

    @property
    def is_empty(self) -> bool:
        """Whether it still waits for its first batch."""
        return self.sample is not None and self.is_filling and self.sample.is_empty

    @property
    def is_spread(self) -> bool:
        return self.sample is not None and self.sample.is_spread

    def restart_sample(self) -> None:
        dicts = Snapshot(self._run.modules()).dicts()
        self.attributes = BatchAttributes(dicts, is_watched=self._run.is_checkable)
        if self._data is None:
            self.sample = TrainingSample(self._size, self._run)

    def offer(self, batch: Any, index: int) -> None:
        """A batch that a step is about to receive."""
        if self.sample is not None and self.takes_batches and self.sample.wants_next():
            self.sample.add(batch, index, self.attributes.candidates())

    def find_budget(self, snapshot: TrainingSnapshot) -> None:
        """Count the cost of a batch, and shrink a default sample to what the run can afford.

        All ranks call this together.
        """
        run, found = self._run, None
        with self._seeded():
            objective, _ = self._objective(snapshot, self._batches(snapshot)[0])
            x = objective.point()
            with objective.alone_at(x) as loss:
                if (first := loss.first()) is not None:
                    cost = cost_of_first_batch(loss.over([first.batch]))
                    at_once = 1 if first.has_batch_statistics else batches_at_once(cost, x.device)
                    found = cost, max(at_once, 1), batch_size(first.batch)
        found = next(filter(None, run.ranks.gather(found)), None)
        if found is None:
            return  # every batch so far was skipped
        cost, self._most_at_once, self._batch_size = found
        trained = self._batch_size  # the size of a training batch
        if self.sample is None:
            trained = run.loader_info().batch_size or min(trained, FEWEST_EXAMPLES)
        self.budget = Budget.for_run(run.length(), cost, x, trained / self._batch_size)
        if self.sample is not None and not (self._monitor.examples or self._monitor.needs_all_data):
            examples = self.budget.affordable_examples(self._batch_size, self._most_at_once)
            self.sample.shrink(examples * run.ranks.size)
            self._size = self.sample.size

    def context(self, snapshot: TrainingSnapshot) -> MeasureContext:
        """All that a monitor needs for a point, but its own noise. All ranks call this together."""
        ranks = self._run.ranks
        if self.budget is None:
            self.find_budget(snapshot)
        with self._seeded():
            batches, stream = self._batches(snapshot)
            objective, loss_form = self._objective(snapshot, batches)
            layout = [(batch.index, batch.rows, list(batch.attributes)) for batch in batches]
            form = loss_form, id(self.sample), layout
            # Checks that span the ranks are repeated on all of them or on none.
            if ranks.total(form != self._form):
                rebatching = False, 1
                if stream is None:
                    rebatching = _check_rebatching(objective, batches, self._most_at_once)
                self._form, self._checks, (self._cuts, self._at_once) = form, {}, rebatching
        renewed = {noise: each.at_a_later_step() for noise, each in self._checks.items()}
        self._checks = defaultdict(CheckCache, renewed)
        if self.budget is None:
            raise ValueError("No batch has had a loss so far. Pass data= with batches that do.")

        items = _rebatched(batches, self._cuts, self._at_once)
        examples, pieces = sum(map(batch_size, items)), len(items)
        if stream is not None and self._given is not None:
            examples, pieces = self._given.length * self._batch_size, self._given.length
        own = self.budget.passes_over(examples / self._batch_size, pieces), examples
        shares = ranks.gather((*own, self._has_all_data(batches)))
        passes, counts, have_all_data = zip(*shares, strict=True)
        is_shared = self.sample is not None or not self._monitor.needs_all_data
        objective = objective.on(stream or items, ranks if is_shared else Ranks())
        return MeasureContext(
            run=self._run,
            step=snapshot.step,
            objective=replace(objective, checks_by_noise=self._checks),
            budget=replace(self.budget, passes=min(passes)),
            examples=sum(counts) if is_shared else examples,
            has_all_data=all(have_all_data),
        )

    def _has_all_data(self, batches: list[SampleBatch]) -> bool:
        source = self.sample or self._given
        # A batch that could not be cut holds some examples for a second time.
        has_repeats = not self._cuts and any(batch.rows for batch in batches)
        if source is None or (self._monitor.needs_all_data and has_repeats):
            return False
        return source.has_all_data

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        """The user's loader and hooks draw the same at each point, and the run is not moved on."""
        with borrowed_global_state(next(self._run.model.parameters()).device) as seed:
            seed(0)
            yield

    def _batches(
        self, snapshot: TrainingSnapshot
    ) -> tuple[list[SampleBatch], Iterable[Any] | None]:
        """The batches that are held, and the stream of all if there are more."""
        places = self.attributes.places()
        if self.sample is not None:
            return [
                replace(each, attributes={k: v for k, v in each.attributes.items() if k in places})
                for each in self.sample.batches()
            ], None
        transfer = partial(self._transferred, snapshot)
        if self._given is None:
            self._given = self._read_data(batch_statistics=False)
            if isinstance(self._data, DataLoader):
                # Batch statistics need the batches that training has, and not those in order.
                first = self._given.batches(transfer)[:1]
                if first and self._objective(snapshot, first)[0].state.statistics:
                    self._given = self._read_data(batch_statistics=True)
        return self._given.batches(transfer), self._given.stream(transfer)

    def _read_data(self, batch_statistics: bool) -> GivenData:
        monitor, run = self._monitor, self._run
        ranks = 1 if monitor.needs_all_data else run.ranks.size
        share = (
            None
            if monitor.needs_all_data or not monitor.examples
            else -(-monitor.examples // ranks)
        )
        batches = as_batches(self._data, run.has_criterion, batch_statistics, ranks > 1)
        with users_code:
            return GivenData(batches, share, self._size)

    def _transferred(self, snapshot: TrainingSnapshot, batch: Any, index: int) -> SampleBatch:
        """A batch of the user's data, after the hooks that a training batch passes."""
        attributes, places = self.attributes, self.attributes.places()
        with snapshot.isolation(), users_code:
            before = attributes.copies()
            batch = self._run.transfer(private_copy(batch))
            own = attributes.assigned_since(before)
            if not places <= own.keys():
                self._run.on_batch_start(batch, index)
                own |= {key: v for key, v in attributes.candidates().items() if key in places}
            return SampleBatch(batch, BatchIndex(index), own)

    def _objective(
        self, snapshot: TrainingSnapshot, batches: list[SampleBatch]
    ) -> tuple[ObjectiveSpec, Hashable]:
        """The loss on these batches of this rank, and a value that changes when its form does."""
        items = [batch.item for batch in batches]
        objective = ObjectiveSpec(snapshot.model_state(), items, self._loss_of)
        training, batch_statistics = objective.state.training, self._monitor.batch_statistics
        state, form = self._mode_finder.find(objective, training, batch_statistics)
        weights = frozenset(map(id, snapshot.weights))
        return replace(objective, state=state), (form, weights, frozenset(snapshot.shapes))

    def _loss_of(self, item: tuple[Any, int, dict[Any, Any]]) -> Any:
        batch, index, attributes = with_own_objects(item)
        self.attributes.assign(attributes)
        if self._monitor.loss_fn is None:
            return self._run.loss(batch, int(index))
        return self._monitor.loss_fn(self._run.model, batch)


def _rebatched(batches: list[SampleBatch], cuts: bool, at_once: int) -> list[Any]:
    """The items of the objective: cut to their rows if ``cuts``, and joined ``at_once``."""
    items = [_rows_of(each, each.rows) if cuts and each.rows else each.item for each in batches]
    if at_once == 1:
        return items
    # Attributes are left out. Where they count, the check has refused to merge.
    items = [(batch, index, {}) for batch, index, _ in items]
    return [joined(items[start : start + at_once]) for start in range(0, len(items), at_once)]


def _rows_of(batch: SampleBatch, rows: list[int]) -> Any:
    return take(batch.item, torch.tensor(rows, device="cpu"))


def _check_rebatching(
    objective: ObjectiveSpec, batches: list[SampleBatch], most_at_once: int
) -> tuple[bool, int]:
    """The arguments of ``_rebatched`` that leave the loss as it is."""
    partial_batch = next((batch for batch in batches if batch.rows), None)
    cuts = partial_batch is not None and _may_cut(objective, partial_batch)
    at_once = min(most_at_once, len(batches))
    if at_once <= 1 or objective.state.statistics:
        return cuts, 1
    with Attempt(*_LAYOUT_ERRORS) as attempt:
        apart, merged = _rebatched(batches, cuts, 1), _rebatched(batches, cuts, at_once)
    if attempt.error or not is_same_loss(objective.on(apart), merged, objective.point()):
        return cuts, 1
    return cuts, at_once


def _may_cut(objective: ObjectiveSpec, batch: SampleBatch) -> bool:
    """Whether the loss of the batch is the mean over its parts. With batch statistics it is not."""
    rows = batch.rows or []
    others = sorted(set(range(batch_size(batch.batch))).difference(rows))
    with Attempt(*_LAYOUT_ERRORS) as attempt:
        parts = [_rows_of(batch, rows), _rows_of(batch, others)]
    whole = objective.on([batch.item])
    return not attempt.error and is_same_loss(whole, parts, objective.point(), order=0)
