"""What the monitors need to know of a run. Each integration says it for its framework."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..objective import Ranks, Snapshot, modules_of
from ..optim import NoisyRun, run_in
from .census import Census


@dataclass(frozen=True)
class Length:
    """How long the run is meant to be, as far as that is known."""

    steps: int | None = None
    seconds: float | None = None
    batches_in_step: int = 1


_log = logging.getLogger("labelnoise_torch")


class Run(ABC):
    """A training run, as seen from one rank."""

    model: nn.Module
    ranks: Ranks
    data: Any = None  # for monitors that have none of their own
    has_criterion = False  # so a list of two tensors is one batch
    is_checkable = True  # whether real steps are seen, with their loss
    can_wait = True  # whether a point may be written some steps after it was due
    losses: Sequence[Any] = ()  # the functions that the monitors were given in place of the step
    _notices = frozenset[str]()

    @property
    @abstractmethod
    def step(self) -> int:
        """The optimizer steps taken."""

    @property
    def position(self) -> int:
        """That step on the axis of the logs."""
        return self.step

    @abstractmethod
    def optimizers(self) -> Sequence[torch.optim.Optimizer]:
        """Without the framework's wrappers, and with ours."""

    @abstractmethod
    def length(self) -> Length: ...

    @abstractmethod
    def loss(self, batch: Any, index: int) -> Any:
        """The loss of a batch as the step receives it, or ``SKIPPED``."""

    @abstractmethod
    def write(self, metrics: dict[str, float], position: int) -> None: ...

    @abstractmethod
    def boards(self) -> list[tuple[Any, str]]:
        """The TensorBoard writers of this rank, each with what it puts before a tag."""

    def census(self) -> Census:
        return Census()

    def transfer(self, batch: Any) -> Any:
        """From a batch as a loader yields it to one as the step receives it."""
        return batch

    def announce(self, batch: Any, index: int) -> None:  # noqa: B027
        """Run the model's own hook that comes right before a step."""

    def criteria(self) -> list[nn.Module]:
        """The modules of the loss that are not part of the model."""
        return [each for each in self.losses if isinstance(each, nn.Module)]

    def modules(self) -> list[nn.Module]:
        return modules_of(self.model, *self.criteria())

    def weights(self) -> list[Tensor]:
        """Those that the optimizers train, wherever they lie.

        An optimizer that has none that the loss reaches, as one that steps on copies does, tells
        nothing. Then these are all that require a gradient.
        """
        own = [p for module in self.modules() for p in module.parameters(recurse=False)]
        groups = [group for each in self.optimizers() for group in each.param_groups]
        trained = [p for group in groups for p in group["params"] if p.requires_grad]
        keys = set(map(id, trained))
        is_reached = not keys.isdisjoint(map(id, own)) or not keys.isdisjoint(
            Snapshot([self.model, *self.losses], apart=self.optimizers()).values
        )
        return trained if is_reached else [p for p in own if p.requires_grad]

    def reachable(self) -> list[Any]:
        """What a step may write into, besides the model and the optimizers."""
        return []

    def clock(self) -> dict[str, Any]:
        """What a step may read of the run's progress, and a snapshot would miss."""
        return {}

    def quieten(self, clock: dict[str, Any], is_checked: bool, undo: ExitStack) -> None:  # noqa: B027
        """Cut the step off from the loggers and the other ranks. What is ``reachable`` is put
        back without the help of ``undo``."""

    def real_loss(self, batch: Any, index: int, clock: dict[str, Any]) -> Any:
        """As ``loss``, but scaled as the real step's was."""
        return self.loss(batch, index)

    def noisy(self) -> AbstractContextManager[None]:
        """The context that the framework puts around a real step, to perturb its labels."""
        return nullcontext()

    @property
    def clips_gradients(self) -> bool:
        return False

    @property
    def has_mixed_precision(self) -> bool:
        return False

    def write_to_boards(self, metrics: dict[str, float], position: int) -> None:
        """For a ``write`` whose framework has no logger that does it."""
        for board, _ in self.boards():
            for key, value in metrics.items():
                board.add_scalar(key, value, position)

    def notify(self, notice: str) -> None:
        """Say something that is no fault, once in a run."""
        if notice not in self._notices and not self.ranks.index:
            _log.warning(notice)
        self._notices |= {notice}

    def noisy_runs(self) -> list[NoisyRun]:
        return [run for each in self.optimizers() if (run := run_in(each))]

    def only_optimizer(self) -> torch.optim.Optimizer | None:
        """The optimizer that takes the steps, unless there are several or none."""
        optimizers = self.optimizers()
        if len(optimizers) != 1:
            return None
        return optimizers[0]._run.inner if hasattr(optimizers[0], "_run") else optimizers[0]
