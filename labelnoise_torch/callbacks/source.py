"""From a running Trainer to the ``Objective`` that a monitor measures."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from ..objective.batches import batch_size
from ..objective.loaders import as_batches, known_length
from ..objective.merging import is_same_loss
from ..objective.model_state import ModelState
from ..objective.objective import Objective, assembled
from ..objective.ranks import Ranks
from ..objective.training_step import call_training_step, transfer_hook
from ..support.randomness import borrowed_global_state
from .budget import Budget, budget_for
from .replay import replica_of
from .sample import Sample, draw_sample

DEFAULT_EXAMPLES = 512
# The default sample is cut until it can be passed over this often.
_FEWEST_PASSES = 24
# What each Trainer was last told, as its monitors mostly draw the same sample.
_NOTICES: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


class _Transferred:
    """The user's own data, as the Trainer would hand it to ``training_step``."""

    def __init__(self, batches: Iterable[Any], transfer: Callable[[Any], Any]) -> None:
        self._batches, self._transfer = batches, transfer

    def __iter__(self) -> Iterator[Any]:
        return map(self._transfer, self._batches)


class Source:
    """The data and the loss of one monitor, for one ``fit``.

    Once ``objective`` has been called, ``passes`` is how often a measurement can afford the data.
    """

    def __init__(
        self,
        trainer: Any,
        data: Any,
        loss_fn: Callable[[Any, Any], Tensor] | None,
        examples: int | None,
        ranks: Ranks,
    ) -> None:
        self._trainer, self._loss_fn, self._examples = trainer, loss_fn, examples
        self.ranks, self.is_whole = ranks, True
        self.passes: float | None = None
        self._sample: Sample | None = None
        self._batches: Iterable[Any]
        self._length: int | None = None
        with borrowed_global_state(trainer.lightning_module.device) as seed:
            seed(0)
            if data is None:
                self._sample = draw_sample(
                    trainer.train_dataloader, examples or DEFAULT_EXAMPLES, ranks
                )
                self._batches, self.is_whole = self._regrouped(1), self._sample.is_whole
            else:
                batches = as_batches(data, has_criterion=False)
                self._batches = _Transferred(batches, self._transfer)
                self._length = known_length(batches)
                if self._length == 1:
                    self._batches = list(self._batches)

    def _transfer(self, batch: Any) -> Any:
        module, datamodule = self._trainer.lightning_module, self._trainer.datamodule
        before = transfer_hook("on_before_batch_transfer", module, datamodule)
        return self._trainer.strategy.batch_to_device(before(batch, 0))

    def _regrouped(self, factor: int) -> list[Any]:
        assert self._sample is not None
        return [self._transfer(batch) for batch in self._sample.batches(factor)]

    def objective(self) -> Objective:
        module, loss_fn = self._trainer.lightning_module, self._loss_fn
        try:
            replica = replica_of(module, self._trainer)
        except RuntimeError:
            if loss_fn is None:
                raise
            replica = module
        loss_of = partial(loss_fn or call_training_step, replica)
        # Hooks and closures may still lead to the original, so it is protected too.
        objective = assembled(ModelState(replica, [module]), self._batches, loss_of)
        if self.passes is None:
            with borrowed_global_state(module.device) as seed:
                seed(0)
                self._fit_to_model(objective)
        return objective._on(self._batches, self.ranks)

    def _fit_to_model(self, objective: Objective) -> None:
        budget = budget_for(objective)
        if self._sample is not None:
            self._shape_sample(objective, budget)
            self._sample = None
        elif self._length is None:
            with objective._alone_at(objective.point()) as loss:
                self._length = sum(1 for _ in loss.batches())
        # Every rank has to take the same number of passes.
        shares = self.ranks.total((self._length or 1) / budget.passes)
        self.passes = self.ranks.size / shares

    def _shape_sample(self, objective: Objective, budget: Budget) -> None:
        """Cut the default sample for a large model, and merge its batches for a small one."""
        assert self._sample is not None and isinstance(self._batches, list)
        self._length, affordable = len(self._batches), max(int(budget.passes / _FEWEST_PASSES), 1)
        if self._examples is None and affordable < self._length:
            self._batches, self._length = self._batches[:affordable], affordable
            self.is_whole = False
        elif self._sample.can_merge and (factor := min(budget.at_once, self._length)) > 1:
            self._merge_if_equal(objective, factor)
        size = sum(map(batch_size, self._batches)) * self.ranks.size
        notice = f"Monitoring a fixed sample of {size} training examples (see examples=)."
        if not self.is_whole and _NOTICES.get(self._trainer) != notice:
            _NOTICES[self._trainer] = notice
            rank_zero_info(notice)

    def _merge_if_equal(self, objective: Objective, factor: int) -> None:
        try:
            merged = self._regrouped(factor)
        except Exception:
            return  # the user's collation may hold for one size only
        if is_same_loss(objective, merged, objective.point()):
            self._batches = merged
