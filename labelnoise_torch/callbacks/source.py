"""From a running Trainer to the ``Objective`` that a monitor measures."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info
from lightning_utilities.core.overrides import is_overridden
from torch import Tensor

from ..curvature.batches import as_batches, batch_size, known_length
from ..curvature.objective import Objective, wrap
from ..curvature.ranks import Ranks
from ..curvature.sandbox import Sandbox
from ..curvature.session import TrainingLoss
from ..support.randomness import borrowed_global_state
from .replay import replica_of, training_step_loss
from .sample import Sample, draw_sample

DEFAULT_EXAMPLES = 512
# Activations, in numbers: for one merged batch, and for a whole sample of the default size.
_MERGED = {"cpu": 2**24}
_SAMPLE = {"cpu": 2**29}
_GPU_FACTOR = 8


class _Transferred:
    """The user's own data, as the Trainer would hand it to ``training_step``."""

    def __init__(self, batches: Iterable[Any], transfer: Callable[[Any], Any]) -> None:
        self._batches, self._transfer = batches, transfer

    def __iter__(self) -> Iterator[Any]:
        return map(self._transfer, self._batches)


class Source:
    """The data and the loss of one monitor, for one ``fit``."""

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
        self._sample: Sample | None = None
        self._batches: Iterable[Any]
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
                if known_length(batches) == 1:
                    self._batches = list(self._batches)

    def _transfer(self, batch: Any) -> Any:
        module, datamodule = self._trainer.lightning_module, self._trainer.datamodule
        hook, owner = "on_before_batch_transfer", module
        if datamodule is not None:
            base = next(c for c in type(datamodule).__mro__ if c.__name__ == "LightningDataModule")
            owner = datamodule if is_overridden(hook, datamodule, base) else module
        return self._trainer.strategy.batch_to_device(getattr(owner, hook)(batch, 0))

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
        self._share_buffers(replica, module)
        batch_loss = (
            training_step_loss(replica) if loss_fn is None else lambda b: loss_fn(replica, b)
        )
        # Hooks and closures may still lead to the original, so it is in the sandbox too.
        loss = TrainingLoss(Sandbox(replica, [module]), self._batches, batch_loss)
        if self._sample is not None:
            with borrowed_global_state(module.device) as seed:
                seed(0)
                self._fit_to_model(loss)
        return wrap(loss.replace(batches=self._batches, ranks=self.ranks))

    def _share_buffers(self, replica: Any, module: Any) -> None:
        """Each rank has running statistics of its own. Measure those of rank 0, which are saved."""
        if self.ranks.size > 1 and replica is not module:
            for child in replica.modules():
                for name, buffer in child._buffers.items():
                    if buffer is not None and buffer.is_floating_point():
                        own = buffer if self.ranks.index == 0 else torch.zeros_like(buffer)
                        child._buffers[name] = self.ranks.sum(own)

    def _fit_to_model(self, loss: TrainingLoss) -> None:
        """Cut the default sample for a large model, and merge its batches for a small one."""
        assert self._sample is not None and isinstance(self._batches, list)
        with loss.at(loss.sandbox.point()) as session:
            first = session.first()
            numbers = max(first.graph.numbers - 2 * len(session.x), 1) if first else 1
        kind = session.x.device.type
        affordable = _SAMPLE.get(kind, _GPU_FACTOR * _SAMPLE["cpu"]) // numbers
        factor = min(_MERGED.get(kind, _GPU_FACTOR * _MERGED["cpu"]) // numbers, len(self._batches))
        if self._examples is None and affordable < len(self._batches):
            self._batches, self.is_whole = self._batches[: max(affordable, 1)], False
        elif self._sample.can_merge and factor > 1:
            self._merge_if_equal(loss, factor)
        self._sample = None
        if not self.is_whole:
            size = sum(map(batch_size, self._batches)) * self.ranks.size
            rank_zero_info(
                f"Monitoring a fixed sample of {size} training examples (see examples=)."
            )

    def _merge_if_equal(self, loss: TrainingLoss, factor: int) -> None:
        """A loss that sums over its batch, or compares its examples, changes with its size."""
        before = wrap(loss).gradient()
        try:
            merged = self._regrouped(factor)
            after = wrap(loss.replace(batches=merged)).gradient()
        except Exception:
            return
        counts_examples = sum(map(batch_size, merged)) == sum(map(batch_size, self._batches))
        if counts_examples and (after - before).norm() <= 1e-3 * before.norm():
            self._batches = merged
