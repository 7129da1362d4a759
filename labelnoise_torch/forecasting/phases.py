"""A run as a list of phases: steps in a row whose settings are much the same."""

import copy
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ..diffusion import Group, read_groups
from ..manifold import AssumptionError
from ..optim import momentum_rate, nested, options_of

_RATE_RTOL = 0.025  # by which a step's rate may differ from the mean of its phase so far


@dataclass(frozen=True)
class Phase:
    steps: int
    groups: Sequence[Group]  # the mean settings of each of the optimizer's parameter groups


def add_steps(
    phases: list[Phase], steps: int, rates: Sequence[float], read: Callable[[], Sequence[Group]]
) -> None:
    """Add steps at these rates to the last phase, or else begin one with the settings that ``read``
    gives."""
    pairs = [*zip(phases[-1].groups, rates, strict=True)] if phases else []
    if not pairs or any(abs(rate - old.rate) > _RATE_RTOL * old.rate for old, rate in pairs):
        phases.append(Phase(steps, read()))
        return
    total = phases[-1].steps + steps
    groups = [
        old if rate == old.rate else replace(old, rate=old.rate + (rate - old.rate) * steps / total)
        for old, rate in pairs
    ]
    phases[-1] = Phase(total, groups)


def scheduled(
    steps: int,
    optimizer: torch.optim.Optimizer,
    scheduler: LRScheduler,
    every: int,
    modules: Iterable[nn.Module],
    on_steps: Callable[[int], Any],
) -> list[Phase]:
    """The next ``steps`` under a scheduler that steps once in ``every`` of them."""
    optimizer, scheduler = _copies(optimizer, scheduler, modules)
    phases, read = list[Phase](), partial(read_groups, optimizer)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*optimizer\.step\(\)")  # the copy never steps
        for done in range(0, steps, every):
            if done:
                _step(scheduler, done)
            rates = [float(momentum_rate(group)) for group in optimizer.param_groups]
            add_steps(phases, min(every, steps - done), rates, read)
            on_steps(every)
    return phases


def _step(scheduler: LRScheduler, done: int) -> None:
    try:
        scheduler.step()
    except ValueError as error:
        raise ValueError(
            f"The scheduler ends after {done:,} more steps ({error}). Forecast no further. If it "
            "steps once an epoch, pass the steps of an epoch as scheduler_every=."
        ) from error


def _copies(
    optimizer: torch.optim.Optimizer, scheduler: Any, modules: Iterable[nn.Module]
) -> tuple[torch.optim.Optimizer, LRScheduler]:
    """A scheduler that sets the rates of a stand-in for the optimizer. No weight is copied."""
    if isinstance(scheduler, ReduceLROnPlateau):
        raise AssumptionError(
            "ReduceLROnPlateau follows a metric of the real run, which a forecast does not have. "
            "Pass a fixed schedule, such as MultiStepLR."
        )
    if not isinstance(scheduler, LRScheduler):
        raise TypeError(f"scheduler must be one of torch's LRSchedulers, got {scheduler!r}.")
    if [*map(id, scheduler.optimizer.param_groups)] != [*map(id, optimizer.param_groups)]:
        raise ValueError("The scheduler belongs to another optimizer. Pass that one as optimizer=.")
    groups = [
        {key: value if key == "params" else copy.deepcopy(value) for key, value in group.items()}
        for group in options_of(optimizer)
    ]
    stand_in = torch.optim.SGD(groups)
    # A LambdaLR may hold a method of the model.
    kept: dict[int, Any] = {id(module): module for module in modules}
    kept |= {id(each): stand_in for each in nested(scheduler.optimizer)}
    return stand_in, copy.deepcopy(scheduler, kept)
