"""Replay the user's step as it was at some point of the run, and leave nothing of it behind.

A ``TrainingSnapshot`` records the run at one step. Inside ``restored()``, the user's own objects
are as they were then, and cut off from the loggers. ``check_replay`` is the
check that such a replay gives the loss that the real step had.
"""

import math
import statistics
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..losses import all_options
from ..objective import (
    ASK_FOR_LOSS,
    LARGEST_COPY,
    Isolation,
    ModelState,
    Modes,
    ObjectiveSpec,
    Reach,
    Shards,
    Snapshot,
    copied_iterator,
    drop_distributed_hooks,
    may_follow_training,
    prepared,
    reshard,
    spans_ranks,
)
from ..optim import is_distributed, nested
from ..support.devices import is_sharded
from ..support.failures import users_code
from ..support.graph import backward
from ..support.intrusions import has_refused_autocast, without_barriers
from ..support.memory import usable_bytes
from ..support.randomness import borrowed_global_state, generator_for, global_rewinder, normal
from .held import private_copy, with_own_objects
from .run import Run

# A measurement holds the gathered weights, a working copy, and at least this many vectors.
_COPIES, _VECTORS = 2, 8
_COPIES_OF_ONE = 3  # of a tensor that is fetched, with its gradient and a temporary
# How far a replayed loss may differ from the real one, whose kernels may be others: for a step in
# float32, and for one in a lower precision.
_SINGLE_RTOL, _HALF_RTOL = 1e-4, 2e-2
# The relative rounding of the weights in those two cases, which is all there is to a loss near 0.
_SINGLE_ROUNDING, _HALF_ROUNDING = 2.0**-20, 2.0**-8
# Other kernels draw other dropout masks. Then the real loss has to lie among this many replays,
# within so many of their standard deviations. That is wide, so as not to refuse a sound step.
_REPLAYS, _DEVIATIONS = 12, 10
_shard_copies = WeakValueDictionary[int, Tensor]()  # by the id of the original


class ReplayError(RuntimeError):
    """The step cannot be replayed, so nothing that is measured on it could be trusted."""


class TrainingSnapshot:
    """The run at its present step, with ``training`` as the modules in train mode.

    With ``is_kept`` it holds copies of the weights and of the step's other state, and so stays
    valid while training goes on. Without, it has to be used at once.
    """

    def __init__(self, run: Run, training: Modes, is_kept: bool) -> None:
        reshard(run.model.modules())
        self.run, self.training = run, training
        self.step, self.logged_step, self.progress = run.step, run.logged_step, run.progress()
        self.slow_time = next((each.slow_time for each in run.noisy_runs()), None)
        self.weights = run.weights()
        optimizers = [part for each in run.optimizers() for part in nested(each)]
        self._reach = Reach(self._roots, apart=optimizers)
        self._kept = self._reach.snapshot(is_kept=True) if is_kept else None
        self._copies = {} if self._kept is None else _copies(self._kept, self.weights)
        # These are filled inside ``restored``.
        self._values: dict[int, Any] = {}  # as they were, by the ``id`` of the user's own
        self._shards: Shards | None = None
        self.shapes: set[torch.Size] = set()  # of the step's own tensors, such as a carried state

    @property
    def bytes(self) -> int:
        return sum(getattr(each, "nbytes", 0) for each in self._copies.values())

    def _roots(self) -> list[Any]:
        """Where the search for the step's state starts."""
        run = self.run
        noisy = [part for each in run.noisy_runs() for part in (each, each.streams, each.labels)]
        groups = [optimizer.param_groups for optimizer in run.optimizers()]
        return [run.model, *run.criteria(), *run.reachable(), *run.losses, *noisy, *groups]

    @contextmanager
    def restored(self, is_checked: bool, gathers: bool) -> Iterator[None]:
        """All ranks enter this together. If it ``gathers``, each gets the whole of a sharded model.

        ``is_checked`` says that the step is compared with a real one, so that its calls to other
        ranks may be answered locally.
        """
        run = self.run
        with ExitStack() as undo:
            undo.enter_context(torch.inference_mode(False))
            reshard(run.model.modules())
            snapshot = self._reach.snapshot()
            undo.callback(snapshot.restore)
            if self._kept is not None:
                snapshot = self._kept
                undo.callback(snapshot.as_it_is_now().restore)
                snapshot.restore()
            values = self._values = dict(self._copies)
            undo.callback(values.clear)
            self._serve_shards(gathers, undo)
            run.mute(self.progress, is_checked, undo)
            drop_distributed_hooks(run.model.modules())
            undo.enter_context(without_barriers())
            tensors = (each for each in snapshot.values.values() if isinstance(each, Tensor))
            self.shapes = {each.shape for each in tensors if not each.requires_grad}
            yield

    def _serve_shards(self, gathers: bool, undo: ExitStack) -> None:
        run = self.run
        tensors = [*run.model.parameters(), *run.model.buffers()]
        if not any(map(is_sharded, tensors)):
            return
        is_alone = run.ranks.size == 1  # as in a Tracker with distributed=False on every rank
        shards = Shards(tensors, self.weights, self._copies, None if is_alone else run.ranks)
        undo.callback(shards.forget)
        undo.callback(setattr, shards.ranks, "serve", None)
        if gathers or is_alone:
            with shards.ranks.together():
                self._values |= {
                    id(each): shards.fetch(each) for each in filter(is_sharded, tensors)
                }
        else:
            self._values |= shards.stand_ins()
            self._shards = shards
            undo.callback(setattr, self, "_shards", None)

    def model_state(self) -> ModelState:
        """Inside ``restored``: the model in the modes of training, with dropout still on."""
        run = self.run
        state = ModelState(
            run.model, run.criteria(), self.weights, self._reach, self._values, self._shards
        )
        others = state.in_train_mode.difference(state.own_modules)
        return state.in_modes(self.training | others)

    def isolation(self) -> Isolation:
        """Inside ``restored``: a context for running the user's hooks, which keeps no write."""
        return Isolation(self._reach, self._values)


def _copies(snapshot: Snapshot, weights: list[Tensor]) -> dict[int, Any]:
    """Of all that training may change in place. A large frozen base and the data are left out."""
    modules, trained = snapshot.modules, set(map(id, weights))
    parameters = {id(p): p for m in modules for p in m._parameters.values() if p is not None}
    fixed = [p for key, p in parameters.items() if key not in trained and not p.requires_grad]
    skipped = set() if may_follow_training(fixed, weights) else set(map(id, fixed))
    in_modules = {*parameters, *(id(b) for m in modules for b in m._buffers.values()), *trained}
    copies: dict[int, Any] = {}
    for key, value in snapshot.values.items():
        if isinstance(value, Tensor) and key not in skipped:
            if is_sharded(value):
                copies[key] = _copy_of_shard(value)
            elif key in in_modules or value.numel() <= LARGEST_COPY:
                copies[key] = value.detach().to("cpu", copy=True)
        elif isinstance(value, np.ndarray) and value.size <= LARGEST_COPY:
            copies[key] = value.copy("K")
        elif isinstance(value, Iterator) and (own := copied_iterator(value)) is not None:
            copies[key] = own
    return copies


def _copy_of_shard(sharded: Any) -> Tensor:
    """The first point and the first real step have the same weights, and share their copies."""
    own, earlier = sharded.detach().to_local().cpu(), _shard_copies.get(id(sharded))
    if earlier is None or not torch.equal(earlier, own):
        earlier = _shard_copies[id(sharded)] = own.clone()
    return earlier


def gathered(tensor: Tensor) -> Tensor:
    """The whole of a tensor that FSDP2 may have sharded. All ranks call this together."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def require_room_to_gather(model: nn.Module, gatherer: str | None) -> None:
    """Raise unless each rank has room for a sharded model: for all of it if a monitor is named as
    the ``gatherer``, and else for its largest tensor."""
    parameters = list(model.parameters())
    if not any(map(is_sharded, parameters)):
        return
    if gatherer is None:
        count = max(p.numel() for p in parameters)
        numbers, what = _COPIES_OF_ONE * count, "The monitors gather one tensor at a time"
        fix = "Remove the monitors, or split the largest layer."
    else:
        count = sum(p.numel() for p in parameters)
        numbers = _COPIES * count + _VECTORS * sum(p.numel() for p in parameters if p.requires_grad)
        what = f"{gatherer} gathers the whole model"
        fix = "Remove that monitor. Those of the trace and the spectrum leave the model sharded."
    needed, device = torch.float32.itemsize * numbers, parameters[0].device
    if needed > (usable := usable_bytes(device)):
        raise MemoryError(
            f"{what} on each rank. Its {count:,} parameters would take {needed / 2**30:,.1f} GiB, "
            f"and the limit on {device} is {usable / 2**30:,.1f} GiB (half of its memory). {fix}"
        )


class RealStep:
    """A step that training is about to take, with all that it starts from."""

    def __init__(self, run: Run, training: Modes, batch: Any, index: int) -> None:
        self.snapshot = TrainingSnapshot(run, training, is_kept=True)
        self.rewind_generators = global_rewinder(next(run.model.parameters()).device)
        self.batch, self.index = private_copy(batch), index
        self.loss: Tensor | None = None  # once the step has returned a finite one


def check_replay(real: RealStep) -> None:
    """Raise unless a replay, with the real weights, dropout and label noise, gives the real loss.

    All ranks call this together, and each replays its own step.
    """
    with real.snapshot.restored(is_checked=True, gathers=False), real.snapshot.run.ranks.together():
        if any(map(spans_ranks, real.snapshot.training)):
            return  # the real step's statistics came from all ranks
        try:
            _compare_losses(real, real.snapshot.model_state())
        except Exception as error:
            if "loss_fn" not in str(error):
                error.add_note(f"This came from replaying the step. {ASK_FOR_LOSS}")
            raise


def _compare_losses(real: RealStep, state: ModelState) -> None:
    assert real.loss is not None
    run, x, expected = real.snapshot.run, state.point(), real.loss.item()
    spec = ObjectiveSpec(state, [], lambda batch: run.loss(with_own_objects(batch), real.index))
    # A measurement refuses calls that wait for other ranks, which the replays would really make.
    if is_distributed():
        with spec.alone_at(x) as loss:
            loss.evaluate(real.batch, 0)

    has_refused_autocast.set(False)
    first, second = _replayed(real, spec, x), _replayed(real, spec, x)
    rtol, rounding = _SINGLE_RTOL, _SINGLE_ROUNDING
    if _may_be_half(run, x):
        rtol, rounding = _HALF_RTOL, _HALF_ROUNDING
    if abs(first - second) <= _SINGLE_RTOL * abs(first):
        if abs(first - expected) <= rtol * abs(expected):
            return
        generator, values = generator_for(x.device, "replay"), [first]
        for seed in range(_REPLAYS):
            nearby = x + rounding * x * normal(x.shape, x, generator)
            if math.isfinite(value := _replayed(real, spec, nearby, seed)):
                values.append(value)
        slack = rtol * abs(expected) + _DEVIATIONS * statistics.pstdev(values)
        if abs(statistics.fmean(values) - expected) <= slack:
            return
    raise ReplayError(
        f"The real step had a loss of {expected:.6g}, and two replays of it gave {first:.6g} and "
        f"{second:.6g}. So it depends on more than its batch and its module: on the time, "
        f"a file or the other ranks, say. {ASK_FOR_LOSS}"
    )


def _replayed(real: RealStep, spec: ObjectiveSpec, x: Tensor, seed: int | None = None) -> float:
    """The loss at ``x`` with dropout and noise on: the real step's draws, or those of ``seed``.

    ``PointLoss.evaluate`` cannot give this. It sets seeds of its own and takes over the calls of
    the loss, whereas this has to run as training did, or the check would prove nothing.
    """
    run = real.snapshot.run
    with spec.alone_at(x) as loss, borrowed_global_state(x.device) as set_seed:
        isolation = loss.isolation
        isolation.rewind()
        isolation.unshare()
        if seed is None:
            real.rewind_generators()
        else:
            set_seed(seed)
        batch = with_own_objects(prepared(real.batch, x))
        with run.noisy(), _UsingStandIns(isolation.stand_ins), users_code:
            value = run.real_loss(batch, real.index, real.snapshot.progress)
        if not isinstance(value, Tensor):
            return math.nan
        _refuse_stale(value, list(isolation.stale.values()))
        return value.item()


class _UsingStandIns(TorchFunctionMode):
    """A step may reach the real tensors where no snapshot looks, as through the Trainer. It would
    then read the weights of a later step, and write to the run."""

    def __init__(self, stand_ins: dict[int, Tensor]) -> None:
        super().__init__()
        self._stand_ins = stand_ins

    def _swapped(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(self._swapped, value))
        if isinstance(value, list):
            return list(map(self._swapped, value))
        return self._stand_ins.get(id(value), value)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        options = {key: self._swapped(value) for key, value in all_options(func, kwargs).items()}
        return func(*self._swapped(args), **options)


def _refuse_stale(value: Tensor, stale: list[Tensor]) -> None:
    """``stale`` stands in for tensors that had a graph before the step began."""
    if stale and value.requires_grad and any(g is not None for g in backward([value], stale)):
        raise ReplayError(
            "The loss uses a tensor that was computed from the weights before the step began, so "
            f"a replay would miss its curvature. Compute it inside the step. Or: {ASK_FOR_LOSS}"
        )


def _may_be_half(run: Run, x: Tensor) -> bool:
    """Whether the real step may have run in less than float32, as it can on any accelerator."""
    is_narrow = any(p.element_size() < 4 or is_sharded(p) for p in run.model.parameters())
    is_cast = run.has_mixed_precision or has_refused_autocast.get()
    return is_narrow or is_cast or x.device.type != "cpu" or torch.is_autocast_enabled("cpu")
