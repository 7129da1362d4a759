"""Check that replaying a step gives the loss that the real step had."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..losses import all_options
from ..objective import ASK_FOR_LOSS, ObjectiveSpec, prepared, spans_ranks
from ..optim import is_sharded
from ..support.graph import backward
from ..support.intrusions import has_refused_autocast
from ..support.randomness import borrowed_global_state, generator_for, normal
from .moment import Moment, Stage
from .rows import with_own_objects
from .run import Run

# For a step in float32 and for one in a lower precision: how far the two losses may differ, and
# the relative rounding of the weights, whose effect is all there is to a loss near zero.
_FINE, _COARSE = (1e-4, 2.0**-20), (2e-2, 2.0**-8)
# Other kernels draw other dropout masks. Then the real loss has to lie among this many replays,
# within so many of their standard deviations. That is wide, so as not to refuse a sound step.
_REPLAYS, _DEVIATIONS = 12, 10


class ReplayError(RuntimeError):
    """The step cannot be replayed, so nothing that is measured on it could be trusted."""


@dataclass
class RealStep:
    """A step that training took, with all that it started from."""

    moment: Moment
    batch: Any
    index: int
    rewind_generators: Callable[[], None]
    loss: Tensor | None = None


class _Substituting(TorchFunctionMode):
    """A step may reach the real weights through a list of its own, and must get the stand-ins."""

    def __init__(self, stand_ins: dict[int, Tensor]) -> None:
        super().__init__()
        self._stand_ins = stand_ins

    def _swapped(self, value: Any) -> Any:
        if type(value) is tuple or isinstance(value, list):
            return (tuple if type(value) is tuple else list)(map(self._swapped, value))
        return self._stand_ins.get(id(value), value)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        options = {key: self._swapped(value) for key, value in all_options(func, kwargs).items()}
        return func(*self._swapped(args), **options)


def check_replay(run: Run, real: RealStep, stage: Stage) -> None:
    """The replay has the real step's weights, dropout and label noise. This rank does it alone."""
    try:
        _compare(run, real, stage)
    except Exception as error:
        if "loss_fn" not in str(error):
            error.add_note(f"This came from replaying the step. {ASK_FOR_LOSS}")
        raise


def _compare(run: Run, real: RealStep, stage: Stage) -> None:
    assert real.loss is not None
    state = stage.state()
    x, expected = state.point(), real.loss.item()
    if any(map(spans_ranks, stage.training)):
        return  # the real step's statistics came from all ranks
    objective = ObjectiveSpec(
        state, [], lambda batch: run.loss(with_own_objects(batch), real.index)
    )
    # A measurement refuses calls that wait for other ranks, which the replays would really make.
    with objective.alone_at(x) as loss:
        loss.evaluate(real.batch, 0)

    def replayed(point: Tensor, seed: int | None = None) -> float:
        with objective.alone_at(point) as held, borrowed_global_state(x.device) as set_seed:
            held.isolation.rewind()
            held.isolation.unshare()
            real.rewind_generators() if seed is None else set_seed(seed)
            batch = with_own_objects(prepared(real.batch, x))
            with run.noisy(), _Substituting(held.isolation.stand_ins):
                value = run.real_loss(batch, real.index, real.moment.clock)
            if not isinstance(value, Tensor):
                return float("nan")
            _refuse_stale(value, [*held.isolation.stale.values()])
            return value.item()

    has_refused_autocast.set(False)
    first, second = replayed(x), replayed(x)
    rtol, rounding = _COARSE if _is_coarse(run, x) else _FINE
    if abs(first - second) <= _FINE[0] * abs(first):
        if abs(first - expected) <= rtol * abs(expected):
            return
        generator = generator_for(x.device, "replay")
        values = [
            replayed(x + rounding * x * normal(x.shape, x, generator), seed)
            for seed in range(_REPLAYS)
        ]
        finite = [first, *(value for value in values if abs(value) < float("inf"))]
        slack = rtol * abs(expected) + _DEVIATIONS * statistics.pstdev(finite)
        if abs(statistics.fmean(finite) - expected) <= slack:
            return
    raise ReplayError(
        f"The real step had a loss of {expected:.6g}, and two replays of it gave {first:.6g} and "
        f"{second:.6g}. So it depends on more than its batch and its module: on the time, "
        f"a file or the other ranks, say. {ASK_FOR_LOSS}"
    )


def _refuse_stale(value: Tensor, stale: list[Tensor]) -> None:
    if stale and value.requires_grad and any(g is not None for g in backward([value], stale)):
        raise ReplayError(
            "The loss uses a tensor that was computed from the weights before the step began, so "
            f"a replay would miss its curvature. Compute it inside the step. Or: {ASK_FOR_LOSS}"
        )


def _is_coarse(run: Run, x: Tensor) -> bool:
    """Whether the real step may have run in less than float32, as it can on any accelerator."""
    is_narrow = any(p.element_size() < 4 or is_sharded(p) for p in run.model.parameters())
    is_cast = run.has_mixed_precision or has_refused_autocast.get()
    return is_narrow or is_cast or x.device.type != "cpu" or torch.is_autocast_enabled("cpu")
