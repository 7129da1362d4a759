"""The examples that a monitor can draw on at one step, as objectives.

    whole         all of them
    subset        a fixed number, drawn evenly: those with the lowest keys
    population    for a survey, which draws for as long as it has time

Single examples are drawn where checks show that the loss lets batches be cut and joined. Elsewhere,
as under batch norm, whole batches are.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch

from ..curvature import Population
from ..noise import Noise
from ..objective import (
    BatchIndex,
    Check,
    CheckCache,
    ObjectiveSpec,
    Ranks,
    batch_size,
    is_same_loss,
    joined,
    on_guessed_batches,
    take,
)
from ..support.failures import Attempt
from ..support.rounding import is_rounding
from .budget import Budget
from .held import FEW_EXAMPLES, HeldBatch

# ``take`` and ``joined`` guess at the layout of a batch, and may fail on it in these ways.
_LAYOUT_ERRORS = (RuntimeError, TypeError, ValueError, LookupError, MemoryError)
_CUTS, _JOINS = Check[bool]("batches may be cut"), Check[bool]("batches may be joined")
_SURVEY = "survey"  # the key of its checks
_MOST_CHECKED_BATCHES = 128  # of a small pool, all of which are checked
_CHECKED_INDICES = (*range(17), 19, 24, 31, 49, 63, 99)  # with the last of each common period
_CHECKED_ROWS = 64  # of a batch that is larger than any that training would have
_SURVEY_ROWS = 8, 2048  # the fewest and the most in one batch of a survey
# A costly batch is checked for cutting and joining only in a run that is worth so many of them.
_RUN_FOR_CHECKS = 1500


@dataclass(frozen=True)
class Costs:
    """What is known of a batch of ``batch_size``. ``at_once`` such batches may be merged, which is
    below 1 for a costly one."""

    budget: Budget
    batch_size: int
    at_once: float


@dataclass(frozen=True)
class Subset:
    objective: ObjectiveSpec
    examples: int  # on all ranks
    share: float  # of the data set
    budget: Budget


@dataclass
class _Entry:
    """The checks of some batches, for as long as their ``layout`` stays."""

    layout: Hashable = None
    items: list[Any] | None = None
    checks: dict[Any, CheckCache] = field(default_factory=lambda: defaultdict(CheckCache))


@dataclass
class PoolMemory:
    """What lasts from one point to the next."""

    kept: dict[Hashable, list[HeldBatch]] = field(default_factory=dict)  # the subsets that stay
    entries: dict[Hashable, _Entry] = field(default_factory=lambda: defaultdict(_Entry))
    checks: CheckCache = field(default_factory=CheckCache)

    def at_a_later_step(self, has_same_form: bool, has_same_state: bool) -> "PoolMemory":
        """A loss of another form gets all its checks again. State of other shapes, which a step
        may carry from batch to batch, can only change whether batches may be cut and joined."""
        if not has_same_form:
            return PoolMemory(self.kept)
        if not has_same_state:
            self.checks = CheckCache()
            self.entries = defaultdict(_Entry, {_SURVEY: self.entries[_SURVEY]})
        for entry in self.entries.values():
            renewed = {noise: each.at_a_later_step() for noise, each in entry.checks.items()}
            entry.checks = defaultdict(CheckCache, renewed)
        return self


@dataclass(frozen=True)
class Pool:
    """All ranks call its methods together, each with its own ``batches``.

    Attributes:
        loss: On this rank alone. Its own batches are not used.
        stream: The items of all of the user's data, if there are more than are held.
        trial_rows: Of a batch, those that do for a check, or ``None`` if the loss needs all.
        share: Of the data set, that which is held. It is 0 if there may be no end to it.
        is_given: Whether these are the user's ``data``, and not batches of training.
        is_shuffled: Whether the loader is known to put its batches together at random.
        has_indices: Whether the loss is told the index of its batch.
        may_keep: Whether it is settled enough for a subset to be drawn for the whole run.
    """

    loss: ObjectiveSpec
    batches: list[HeldBatch]
    stream: Iterable[Any] | None
    ranks: Ranks
    costs: Costs
    memory: PoolMemory
    trial_rows: int | None
    share: float
    has_all_data: bool
    is_given: bool
    is_shuffled: bool
    has_indices: bool
    may_keep: bool

    def under(self, noise: Noise | None) -> "Pool":
        return replace(self, loss=self.loss.under(noise))

    @cached_property
    def examples(self) -> int:
        """That are held, on all ranks."""
        return int(self.ranks.total(self._own_examples))

    @cached_property
    def is_small(self) -> bool:
        """Whether all of it is cheap to measure, however short the run."""
        is_small = self._may_be_small and self._is_cheap(len(self._merged(self.batches)))
        return not self.ranks.total(not is_small) and self.examples <= FEW_EXAMPLES

    @property
    def affordable_examples(self) -> int:
        """The default size of a subset: all of a small data set, or what the run can afford."""
        if self.has_all_data and self.is_small:
            return self.examples
        costs = self.costs
        each = costs.budget.affordable_examples(costs.batch_size, self._at_once)
        return min(each * self.ranks.size, FEW_EXAMPLES)

    def whole(self) -> Subset:
        if not self.ranks.total(self.stream is not None):
            return self._subset_of(self.batches, "whole")
        share, size = max(self.share, 1e-9), self.costs.batch_size
        examples, entry = round(self._own_examples / share), self._entry("stream", ())
        data = self.stream or self._merged(self.batches)
        return self._subset(data, entry, examples, examples // size, share=1.0)

    def subset(self, count: int, is_kept: bool = True, may_split: bool = False) -> Subset:
        """About ``count`` examples. If it ``is_kept``, the same ones are drawn at every point.

        With ``may_split``, batch norm takes its statistics over the part of a batch that is drawn.
        """
        if count >= self.examples and (count, may_split) not in self.memory.kept:
            return self._subset_of(self.batches, "whole")
        key = count, may_split
        if not (chosen := is_kept and self.memory.kept.get(key)):
            chosen = self._lowest(-(-count // self.ranks.size), may_split)
            if is_kept and self.may_keep and not self.is_given:
                self.memory.kept[key] = chosen
        return self._subset_of(chosen, (*key, is_kept), must_cut=True)

    def population(self) -> tuple[ObjectiveSpec, Population]:
        """With an objective on two batches, on which the checks of the loss run."""
        costs, batches = self.costs, self.batches
        trial = [self._checked(each) for each in batches[:1] + batches[-1:]]
        if self.trial_rows and costs.at_once <= 2:
            trial = [self._first_rows(item, self.trial_rows) for item in trial]
        entry = self._entry(_SURVEY, ())
        objective = replace(self.loss.on(trial, self.ranks), checks_by_noise=entry.checks)
        numbers = torch.arange(len(batches), device="cpu")
        (fewest, most), kind = _SURVEY_ROWS, (self.share, self.is_shuffled)
        at_once = max(int(costs.at_once * costs.batch_size), min(costs.batch_size, fewest))
        if at_once > 1 and (table := self._table()) is not None:
            sizes = torch.tensor([len(each.rows or each.keys) for each in batches], device="cpu")
            origins, batch_of = numbers.repeat_interleave(sizes), partial(take, table)
            return objective, Population(origins, batch_of, min(at_once, most), *kind)
        items = self._cut(batches)
        return objective, Population(numbers, lambda unit: items[int(unit)], 1, *kind)

    # Drawing

    @cached_property
    def _own_examples(self) -> int:
        return sum(len(each.rows or each.keys) for each in self.batches)

    def _lowest(self, count: int, may_split: bool) -> list[HeldBatch]:
        """The examples with the lowest keys, or else the batches that have them."""
        batches = self.batches
        keys = [each.keys if each.rows is None else each.keys[each.rows] for each in batches]
        if count >= self._own_examples:
            return batches
        if self._table() is not None:
            highest = torch.cat(keys).kthvalue(count).values
            places = ((each <= highest).nonzero()[:, 0].tolist() for each in keys)
            return [
                replace(batch, rows=[batch.counted_rows[place] for place in own])
                for batch, own in zip(batches, places, strict=True)
                if own
            ]
        chosen = []
        for place in sorted(range(len(batches)), key=lambda n: (-len(keys[n]), keys[n][0].item())):
            batch, rows = batches[place], keys[place].argsort()[:count].sort().values.tolist()
            part = replace(batch, rows=[batch.counted_rows[row] for row in rows])
            is_cut = len(rows) < len(batch.keys) and (
                self._cuts or (may_split and self._runs(part))
            )
            chosen.append(part if is_cut else replace(batch, rows=None))
            if (count := count - len(rows)) <= 0:
                break
        return chosen

    def _table(self) -> Any:
        """One batch of all the examples, if they can be drawn singly."""
        costs = self.costs
        is_worth_checking = (
            costs.at_once > 1
            or costs.batch_size > FEW_EXAMPLES
            or costs.budget.passes_over(1, 1) >= _RUN_FOR_CHECKS
        )
        if self.batches and is_worth_checking and self._joins and self._cuts:
            with Attempt(*_LAYOUT_ERRORS):
                return joined([(batch, index, {}) for batch, index, _ in self._cut(self.batches)])
        return None

    def _subset_of(self, batches: list[HeldBatch], key: Hashable, must_cut: bool = False) -> Subset:
        entry = self._entry(key, _layout(batches))
        if entry.items is None or self.is_given:  # whose hooks may give other values at each point
            entry.items = self._merged(batches, must_cut)
        examples = sum(map(batch_size, entry.items))
        share = self.share * min(examples / self._own_examples, 1) if self.batches else 1.0
        return self._subset(entry.items, entry, examples, len(entry.items), share)

    def _subset(
        self, data: Iterable[Any], entry: _Entry, examples: int, pieces: int, share: float
    ) -> Subset:
        budget = self.costs.budget
        own = budget.passes_over(examples / self.costs.batch_size, pieces), examples, share
        passes, counts, shares = zip(*self.ranks.gather(own), strict=True)
        objective = replace(self.loss.on(data, self.ranks), checks_by_noise=entry.checks)
        return Subset(objective, sum(counts), min(shares), replace(budget, passes=min(passes)))

    def _entry(self, key: Hashable, layout: Hashable) -> _Entry:
        """Checks that span the ranks are repeated on all of them or on none."""
        if self.ranks.total(self.memory.entries[key].layout != layout):
            self.memory.entries[key] = _Entry(layout)
        return self.memory.entries[key]

    # Cutting and joining

    @property
    def _at_once(self) -> int:
        return 1 if self.loss.state.statistics else max(int(self.costs.at_once), 1)

    def _is_cheap(self, pieces: int) -> bool:
        return self.costs.budget.is_cheap(self._own_examples / self.costs.batch_size, pieces)

    @cached_property
    def _may_be_small(self) -> bool:
        count, is_held = len(self.batches), self.stream is None
        has_few = count <= _MOST_CHECKED_BATCHES and self._own_examples <= FEW_EXAMPLES
        return is_held and has_few and self._is_cheap(-(-count // self._at_once))

    @property
    def repeats_examples(self) -> bool:
        """Whether a batch that could not be cut holds some examples for a second time."""
        return any(each.rows for each in self.batches) and not self._cuts

    def _cut(self, batches: list[HeldBatch], must_cut: bool = False) -> list[Any]:
        return [
            _rows_of(each.item, each.rows) if each.rows and (must_cut or self._cuts) else each.item
            for each in batches
        ]

    def _merged(self, batches: list[HeldBatch], must_cut: bool = False) -> list[Any]:
        items = self._cut(batches, must_cut)
        if len(items) > 1 and self._at_once > 1 and self._joins:
            with Attempt(*_LAYOUT_ERRORS):
                return _in_groups(items, self._at_once * self.costs.batch_size)
        return items

    def _first_rows(self, item: Any, count: int) -> Any:
        with Attempt(*_LAYOUT_ERRORS):
            return _rows_of(item, list(range(min(count, batch_size(item)))))
        return item

    def _checked(self, batch: HeldBatch) -> Any:
        is_huge = len(batch.keys) > FEW_EXAMPLES
        return self._first_rows(batch.item, _CHECKED_ROWS) if is_huge else batch.item

    @property
    def _clean_loss(self) -> ObjectiveSpec:
        return self.loss.under(None)

    @property
    def _cuts(self) -> bool:
        """Whether the loss of a batch is the mean over its parts."""

        def check() -> bool:
            item = self._checked(max(self.batches, key=lambda each: len(each.keys)))
            if (size := batch_size(item)) == 1:
                return True
            with Attempt(*_LAYOUT_ERRORS) as attempt:
                rows, third = list(range(size)), -(-size // 3)
                parts = [_rows_of(item, rows[:third]), _rows_of(item, rows[third:])]
            loss = self._clean_loss.on([item])
            return not attempt.error and is_same_loss(loss, parts, loss.point(), order=0)

        return not self.loss.state.statistics and self.memory.checks.verdict(_CUTS, check)

    @property
    def _joins(self) -> bool:
        """Whether merged batches have the mean of their losses. A small pool is checked in full,
        and a larger one on its first and its last batch, and on some indices."""
        batches, is_small = self.batches, self._may_be_small

        def check() -> bool:
            if is_small:
                apart, rows = self._cut(batches), self._at_once * self.costs.batch_size
            elif any(each.attributes for each in batches) or self._depends_on_index():
                return False
            else:
                apart = [self._checked(each) for each in (batches[0], batches[-1])]
                if self.costs.at_once < 2 and self._cuts:
                    apart = [self._first_rows(item, _SURVEY_ROWS[0] // 2) for item in apart]
                rows = sum(map(batch_size, apart))
            with Attempt(*_LAYOUT_ERRORS) as attempt:
                together = _in_groups(apart, rows)
            loss = self._clean_loss.on(apart)
            return not attempt.error and is_same_loss(loss, together, loss.point())

        case = _layout(batches) if is_small else None
        return not self.loss.state.statistics and self.memory.checks.verdict(_JOINS, check, case)

    def _depends_on_index(self) -> bool:
        """Whether the step has another loss for some ``batch_idx``, as one with a periodic term."""
        if not self.has_indices:
            return False
        item = self.batches[0].item
        batch, _, attributes = self._first_rows(item, _SURVEY_ROWS[0]) if self._cuts else item
        indices = {*_CHECKED_INDICES, max(each.index for each in self.batches)}
        with on_guessed_batches(), self._clean_loss.alone_at(self.loss.point()) as loss:
            found = (loss.evaluate((batch, BatchIndex(n), attributes), 0) for n in indices)
            values = torch.stack([each.value.detach() for each in found])
            return not is_rounding(values - values[0], values)
        return True

    def _runs(self, part: HeldBatch) -> bool:
        with on_guessed_batches(*_LAYOUT_ERRORS):
            loss = self._clean_loss.on(self._cut([part], must_cut=True))
            return bool(loss.loss(loss.point()).isfinite())
        return False


def _layout(batches: list[HeldBatch]) -> Hashable:
    """Tells lists of batches apart."""
    return hash(tuple((b.keys[0].item(), tuple(b.rows or ()), *b.attributes) for b in batches))


def _rows_of(item: Any, rows: list[int]) -> Any:
    return take(item, torch.tensor(rows, device="cpu"))


def _in_groups(items: list[Any], rows: int) -> list[Any]:
    """Joined into batches of up to so many rows. Attributes are left out: where they count, the
    check has refused to merge."""
    groups, room = list[list[Any]](), 0
    for batch, index, _ in items:
        if (room := room - batch_size(batch)) < 0:
            groups.append([])
            room = rows - batch_size(batch)
        groups[-1].append((batch, index, {}))
    return [joined(group) for group in groups]
