"""What the monitors need to know of a training run. Each integration subclasses ``Run``."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence, Sized
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from ..objective import Ranks, Snapshot, modules_of
from ..optim import NoisyOptimizer, NoisyRun, run_in
from ..support.validation import base_named

_log = logging.getLogger("labelnoise_torch")

# The wrappers that frameworks put around a model, each with the attribute that holds it.
_MODEL_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "_FabricModule": "module",
    "OptimizedModule": "_orig_mod",
}
_OPTIMIZER_WRAPPERS = ("AcceleratedOptimizer", "_FabricOptimizer", "LightningOptimizer")


@dataclass(frozen=True)
class RunLength:
    """How long the run is planned to be, as far as that is known."""

    steps: int | None = None
    seconds: float | None = None
    batches_in_step: int = 1


@dataclass(frozen=True)
class LoaderInfo:
    """What the settings of the training loader tell about an epoch. ``None`` is unknown."""

    examples: int | None = None  # in the training set, if each is trained on equally often
    batch_size: int | None = None
    batches: int | None = None  # in an epoch, on each rank
    is_ordered: bool = False
    draws_with_replacement: bool = False


class Run(ABC):
    """A training run, as seen from one rank."""

    model: nn.Module
    ranks: Ranks
    data: Any = None  # for monitors that have none of their own
    has_criterion = False  # if so, a list of two tensors is one batch
    is_checkable = True  # whether we see real steps with their loss, to check a replay against
    can_wait = True  # whether a point may be written some steps after it was due
    passes_index = False  # whether ``loss`` hands the index of the batch to the user's code
    has_batch_hooks = False  # whether ``transfer`` or ``on_batch_start`` runs the user's code
    advice_for_a_minimiser: str  # how label noise or smoothing is turned on in this framework
    losses: Sequence[Any] = ()  # the functions that the user has given in place of the step
    _notices: frozenset[str] = frozenset()

    # Progress and settings

    @property
    @abstractmethod
    def step(self) -> int:
        """The optimizer steps taken."""

    @property
    def logged_step(self) -> int:
        """The same step on the axis of the logs."""
        return self.step

    @abstractmethod
    def length(self) -> RunLength:
        """The planned length."""

    def loader_info(self) -> LoaderInfo:
        return LoaderInfo()

    @property
    def clips_gradients(self) -> bool:
        return False

    @property
    def has_mixed_precision(self) -> bool:
        return False

    # Optimizers and weights

    @abstractmethod
    def optimizers(self) -> Sequence[Optimizer]:
        """Without the framework's wrappers. A ``NoisyOptimizer`` stays."""

    def noisy_runs(self) -> list[NoisyRun]:
        """The state of each ``NoisyOptimizer``."""
        runs = map(run_in, self.optimizers())
        return [run for run in runs if run is not None]

    def only_optimizer(self) -> Optimizer | None:
        """The optimizer that takes the steps, unless there are several or none."""
        optimizers = self.optimizers()
        if len(optimizers) != 1:
            return None
        return optimizers[0].inner if isinstance(optimizers[0], NoisyOptimizer) else optimizers[0]

    def criteria(self) -> list[nn.Module]:
        """The modules of the loss that are not part of the model."""
        return [each for each in self.losses if isinstance(each, nn.Module)]

    def modules(self) -> list[nn.Module]:
        return modules_of(self.model, *self.criteria())

    def weights(self) -> list[Tensor]:
        """The weights to measure: those that the optimizers train, wherever they lie.

        If the loss reaches none of those, as when the optimizer steps on copies, these are all
        the parameters that require a gradient.
        """
        own = [p for module in self.modules() for p in module.parameters(recurse=False)]
        groups = [group for each in self.optimizers() for group in each.param_groups]
        trained = [p for group in groups for p in group["params"] if p.requires_grad]
        ids = set(map(id, trained))
        if not ids.isdisjoint(map(id, own)):
            return trained
        reached = Snapshot([self.model, *self.losses], apart=self.optimizers()).values
        return [p for p in own if p.requires_grad] if ids.isdisjoint(reached) else trained

    # Replaying a step

    @abstractmethod
    def loss(self, batch: Any, index: int) -> Any:
        """The loss of a batch as the step receives it, or ``SKIPPED``."""

    def real_loss(self, batch: Any, index: int, progress: dict[str, Any]) -> Any:
        """As ``loss``, but scaled as the real step's was."""
        return self.loss(batch, index)

    def transfer(self, batch: Any) -> Any:
        """From a batch as a loader yields it to one as the step receives it."""
        return batch

    def on_batch_start(self, batch: Any, index: int) -> None:  # noqa: B027
        """Run the model's own hook that comes right before a step."""

    def noisy(self) -> AbstractContextManager[None]:
        """The context that the framework puts around a real step, to perturb its labels."""
        return nullcontext()

    def reachable(self) -> list[Any]:
        """What a step may write into, besides the model and the optimizers."""
        return []

    def progress(self) -> dict[str, Any]:
        """What a step may read of the run, such as its epoch, and is not ``reachable``."""
        return {}

    def mute(self, progress: dict[str, Any], is_checked: bool, undo: ExitStack) -> None:  # noqa: B027
        """Cut the step off from the loggers and the other ranks, and show it this ``progress``.

        What is ``reachable`` is put back without the help of ``undo``.
        """

    # Output

    @abstractmethod
    def write(self, metrics: dict[str, float], logged_step: int) -> None:
        """Send one point to all loggers."""

    @abstractmethod
    def boards(self) -> list[tuple[Any, str]]:
        """The TensorBoard writers of this rank, each with the prefix of its tags."""

    def write_to_boards(self, metrics: dict[str, float], logged_step: int) -> None:
        """For a ``write`` whose framework has no logger that does it."""
        for board, _ in self.boards():
            for key, value in metrics.items():
                board.add_scalar(key, value, logged_step)

    def notify(self, notice: str) -> None:
        """Tell the user of something that is no fault, once in a run."""
        if notice not in self._notices and self.ranks.index == 0:
            _log.warning(notice)
        self._notices |= {notice}


def describe_loader(loader: Any, batches: float, ranks: int) -> LoaderInfo:
    """Reads no example. ``batches`` is the length of an epoch, which a framework may limit."""
    length = int(batches) if math.isfinite(batches) else None
    # Accelerate wraps the batch sampler in one of its own.
    batch_sampler = getattr(loader, "batch_sampler", None)
    batch_sampler = getattr(batch_sampler, "batch_sampler", batch_sampler)
    size = getattr(batch_sampler, "batch_size", None)
    # Lightning wraps a sampler of the user's in a distributed one.
    sampler = getattr(batch_sampler, "sampler", None)
    sampler = getattr(getattr(sampler, "dataset", None), "_sampler", sampler)
    if getattr(sampler, "replacement", False):
        return LoaderInfo(batches=length, draws_with_replacement=True)
    dataset = getattr(loader, "dataset", None)
    is_plain = isinstance(sampler, SequentialSampler | RandomSampler | DistributedSampler)
    if not (is_plain and size and isinstance(dataset, Sized)):
        return LoaderInfo(batches=length)
    shuffles = getattr(sampler, "shuffle", None)
    is_ordered = isinstance(sampler, SequentialSampler) or shuffles is False
    examples = len(dataset)
    if is_ordered and length is not None:
        examples = min(examples, length * size * ranks)
    return LoaderInfo(examples, size, length, is_ordered)


def bare_model(model: Any) -> nn.Module:
    """The user's own model, inside the wrappers of DDP, Fabric and ``torch.compile``."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}.")
    while wrapper := base_named(model, *_MODEL_WRAPPERS):
        model = getattr(model, _MODEL_WRAPPERS[wrapper.__name__])
    return model


def bare_optimizer(optimizer: Any) -> Optimizer:
    """The user's own optimizer, inside the wrappers of frameworks. A ``NoisyOptimizer`` stays."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch optimizer, got {type(optimizer).__name__}.")
    while base_named(optimizer, *_OPTIMIZER_WRAPPERS):
        optimizer = optimizer.optimizer  # type: ignore[attr-defined]
    return optimizer
