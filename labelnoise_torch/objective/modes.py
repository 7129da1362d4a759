"""Which modules to run in train mode: all that training does, but for the kinds of dropout.

Those are found by trial. A kind of module counts as dropout if it draws random numbers in train
mode, fewer in eval mode, and the loss keeps all its terms without it. If it has weights, it may do
more in train mode than drop, so the loss without it must also lie among the losses with it.

Norm layers outside torch are found by trial too: in eval mode they use tensors that they keep, and
in train mode something else.
"""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from itertools import compress, islice
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..support.internals import is_checkpointed
from ..support.memory import raise_if_out_of_memory
from ..support.randomness import borrowed_global_state, global_mark
from ..support.validation import base_named
from .batches import batch_size, take
from .model_state import ModelState, Modes

if TYPE_CHECKING:
    from .spec import ObjectiveSpec

# Two evaluations of one loss agree to this in float32, whichever kernels they use.
_SAME_RTOL = 1e-5
# So many draws are compared with, and this many of their standard deviations are allowed.
_DRAWS, _DEVIATIONS = 8, 5
_ONLY_DROP = (nn.MultiheadAttention, nn.RNNBase)
# The examples that an Objective's trials run on: a few; all, if its batch cannot be cut; or one, if
# memory is short.
_TRIAL_SIZES = (8, math.inf, 1)


@dataclass
class _Trial:
    """What one evaluation showed. ``form`` is ``None`` if no batch had a loss."""

    draws: Counter[type] = field(default_factory=Counter)
    checkpoints: bool = False
    value: float = 0.0
    terms: tuple[int, int] = (0, 0)
    form: Hashable = None


def torch_norms(modules: Iterable[nn.Module]) -> Modes:
    """Those of torch's layers that take statistics over a batch, or keep them."""
    return frozenset(
        module
        for module in modules
        if base_named(module, "_BatchNorm")
        or (base_named(module, "_NormBase") and module.track_running_stats)
    )


def _kept(module: nn.Module) -> list[Tensor]:
    """What could be the running statistics of a layer that is not torch's."""
    if type(module).__module__.startswith("torch.nn."):
        return []
    frozen = [p for p in module.parameters(recurse=False) if not p.requires_grad and p.dim() < 2]
    held = [*module._buffers.values(), *vars(module).values(), *frozen]
    return [t for t in held if isinstance(t, Tensor) and t.is_floating_point() and t.is_leaf]


def _is_same(one: _Trial, other: _Trial) -> bool:
    return abs(one.value - other.value) <= _SAME_RTOL * abs(one.value)


class ModeFinder:
    """Remembers the verdict on each kind of module, so that one evaluation mostly suffices."""

    def __init__(self) -> None:
        self._is_dropout: dict[type, bool] = {}
        self._is_norm: dict[type, bool] = {}

    def find(
        self, objective: "ObjectiveSpec", training: Modes, batch_statistics: bool
    ) -> tuple[ModelState, Hashable]:
        """The state to measure, and a mark that changes when the loss changes its form."""
        state, norms = objective.state, torch_norms(training)
        modes = frozenset(m for m in training if m in norms or not self._is_dropout.get(type(m)))
        modes -= frozenset() if batch_statistics else norms
        for each in (type(m) for m in state.modules if m in modes and m not in norms and _kept(m)):
            if each not in self._is_norm:
                self._is_norm[each] = _keeps_statistics(objective, modes, each)
        norms |= {module for module in training if self._is_norm.get(type(module))}
        norms, modes = (norms, modes) if batch_statistics else (frozenset(), modes - norms)
        trial = _tried(objective, state.in_modes(modes))
        while kind := next((k for k in trial.draws if k not in self._is_dropout), None):
            fewer = frozenset(m for m in modes if type(m) is not kind or m in norms)
            other = _tried_without(objective, state.in_modes(fewer))
            self._is_dropout[kind] = False
            if other is None or other.draws[kind] >= trial.draws[kind]:
                continue
            if other.terms == trial.terms and _is_typical(objective, other.value, modes, kind):
                self._is_dropout[kind], modes, trial = True, fewer, other
        # Activation checkpointing slows every derivative, and is often off in eval mode.
        other = _tried_without(objective, state.in_modes(norms)) if trial.checkpoints else None
        is_same = other and other.terms == trial.terms and _is_same(trial, other)
        if other and is_same and not other.checkpoints:
            modes, trial = norms, other
        return state.in_modes(modes, norms), (modes, trial.form)


def as_trained(objective: "ObjectiveSpec", training: Modes, batch_statistics: bool) -> ModelState:
    """The state of a user's objective, with its modes found on the start of its data."""
    state, found = objective.state, None
    with objective.alone_at(state.point()) as loss:
        batches = [batch for _, batch in islice(loss.batches(), 1)]
    for size in _TRIAL_SIZES if batches else ():
        # Whatever is wrong with the loss itself, the measurement will meet again, and report.
        with suppress(Exception):
            is_cut = size < batch_size(batches[0])
            sample = [take(batches[0], torch.arange(size, device="cpu"))] if is_cut else batches
            tried, _ = ModeFinder().find(objective.on(sample), training, batch_statistics)
            sets = tried.training, tried.statistics
            found = [[module in each for module in state.modules] for each in sets]
            break
    # All ranks take the same, as some may have no data.
    founds = objective.ranks.gather(found)
    if found := next(
        (each for each in founds if each and len(each[0]) == len(state.modules)), None
    ):
        return state.in_modes(*(frozenset(compress(state.modules, each)) for each in found))
    norms = torch_norms(training)
    return state.in_modes(training if batch_statistics else training - norms, norms)


def _keeps_statistics(objective: "ObjectiveSpec", modes: Modes, kind: type) -> bool:
    state, members = objective.state, [module for module in modes if type(module) is kind]
    kept = (tensor for module in members for tensor in _kept(module))
    changed = state.with_values({id(each): 2 * state.value_of(each) + 1 for each in kept})

    def reads_them(trial: _Trial, modes: Modes) -> bool:
        other = _tried_without(objective, changed.in_modes(modes))
        return other is None or not _is_same(trial, other)

    fewer = modes.difference(members)
    trained, evaluated = (_tried_without(objective, state.in_modes(m)) for m in (modes, fewer))
    if not (trained and evaluated) or _is_same(trained, evaluated):
        return False
    # Where it draws, that may be all the difference between its modes.
    return reads_them(evaluated, fewer) and not (trained.draws[kind] and reads_them(trained, modes))


def _is_typical(objective: "ObjectiveSpec", value: float, modes: Modes, kind: type) -> bool:
    weighted = [m for m in modes if type(m) is kind and next(m.parameters(), None) is not None]
    if not weighted or issubclass(kind, _ONLY_DROP):
        return True
    state = objective.state.in_modes(modes)
    values = [_tried(objective, state, draw).value for draw in range(_DRAWS)]
    slack = _DEVIATIONS * statistics.stdev(values) + _SAME_RTOL * abs(value)
    return abs(value - statistics.fmean(values)) <= slack


def _tried_without(objective: "ObjectiveSpec", state: ModelState) -> _Trial | None:
    try:
        return _tried(objective, state)
    except Exception as error:
        raise_if_out_of_memory(error)
        return None  # the step needs train mode


def _tried(objective: "ObjectiveSpec", state: ModelState, draw: int = 0) -> _Trial:
    trial = _Trial()

    def watched(batch: Any) -> Any:
        with ExitStack() as stack:
            stack.enter_context(borrowed_global_state(state.device))(draw)
            stack.callback(_watch_modules(state.modules, state.device, trial, stack))
            return objective.loss_of(batch)

    other = objective.on(objective.batches).under(None)
    with replace(other, state=state, loss_of=watched).alone_at(state.point()) as loss:
        if (first := loss.first()) is not None:
            trial.value = first.value.item()
            trial.terms = len(first.calls), len(first.divisors)
            trial.form = trial.terms, frozenset(first.graph.kinds)
    return trial


def _watch_modules(
    modules: list[nn.Module], device: torch.device, trial: _Trial, hooks: ExitStack
) -> Callable[[], None]:
    """Charge each move of the global generators to the innermost module that is running."""
    running, mark = modules[:1], global_mark(device)

    def charge() -> None:
        nonlocal mark
        if (now := global_mark(device)) != mark:
            mark = now
            trial.draws[type(running[-1])] += 1

    def enter(module: nn.Module, *_: Any) -> None:
        charge()
        running.append(module)
        trial.checkpoints |= is_checkpointed() or not torch.is_grad_enabled()

    def leave(*_: Any) -> None:
        charge()
        running.pop()

    for module in modules:
        hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
        hooks.enter_context(module.register_forward_hook(leave))
    return charge
