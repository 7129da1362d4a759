"""Which modules to measure in train mode: those that are in it, but for all kinds of dropout.

Dropout is found by running the loss in both modes, and not by its name. A kind of module is dropout
if it draws random numbers in train mode, fewer in eval mode, and the loss keeps all its terms
without it. If it has weights, it may do more in train mode than drop, so the loss without it must
also lie among the losses with it.

A norm layer outside torch is found likewise: in eval mode it uses tensors that it keeps, and in
train mode something else.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress, islice
from typing import Any

import torch
from torch import Tensor, nn

from ..support.failures import Attempt
from ..support.internals import is_checkpointed
from ..support.nested import tensors_in
from ..support.randomness import borrowed_global_state, global_mark
from ..support.rounding import SAME_VALUE
from ..support.validation import base_named
from .batches import batch_size, on_guessed_batches, take
from .checks import Check, CheckCache
from .dropout import NoDropout
from .model_state import ModelState, Modes
from .recorder import BATCH_NORM
from .spec import ObjectiveSpec

_IS_DROPOUT, _IS_NORM = Check[bool]("is dropout"), Check[bool]("is a norm layer")
# So many draws are compared with, and this many of their standard deviations are allowed.
_DRAWS, _DEVIATIONS = 8, 5
_MEAN_SLACK = 2  # how far the mean of the draws may miss, against the square that is expected
_ONLY_DROP = (nn.MultiheadAttention, nn.RNNBase)  # these have weights, and are known to do no more
# The examples that the checks run on: a few; all, if the batch cannot be cut; or one, if memory is
# short.
_SIZES = (8, math.inf, 1)


def as_trained(spec: ObjectiveSpec, training: Modes, batch_statistics: bool) -> ModelState:
    """The state in which to measure a model whose ``training`` modules are in train mode. It is
    found on the first examples. All ranks call this together, and get the same."""
    state = spec.state
    found = _on_first_examples(spec, training, batch_statistics)
    own = None
    if found is not None:  # modules cannot be sent to other ranks, so they go as masks
        own = [[m in each for m in state.modules] for each in (found.training, found.statistics)]
    for masks in spec.ranks.gather(own):  # some ranks may have no data
        if masks and len(masks[0]) == len(state.modules):
            return state.in_modes(*(frozenset(compress(state.modules, mask)) for mask in masks))
    norms = _torch_norms(training)
    return state.in_modes(training if batch_statistics else training - norms, norms)


def _on_first_examples(
    spec: ObjectiveSpec, training: Modes, batch_statistics: bool
) -> ModelState | None:
    with spec.alone_at(spec.point()) as loss:
        batches = [batch for _, batch in islice(loss.batches(), 1)]
    if not batches:
        return None
    for size in _SIZES:
        # Whatever is wrong with the loss itself, the measurement will meet again, and report.
        with on_guessed_batches(MemoryError):
            sample = batches[0]
            if size < batch_size(sample):
                sample = take(sample, torch.arange(size, device="cpu"))
            return ModeFinder().find(spec.on([sample]), training, batch_statistics)[0]
    return None


class ModeFinder:
    """Remembers the verdict on each kind of module, so that one evaluation mostly suffices."""

    def __init__(self) -> None:
        self._checks = CheckCache()

    def find(
        self, spec: ObjectiveSpec, training: Modes, batch_statistics: bool
    ) -> tuple[ModelState, Hashable]:
        """The state to measure, and a value that changes when the loss changes its form."""
        state, checks, norms = spec.state, self._checks, _torch_norms(training)
        dropout = {m for m in training - norms if checks.known(_IS_DROPOUT, type(m))}
        modes = training - dropout if batch_statistics else training - dropout - norms
        for module in state.modules:
            if module in modes and module not in norms and _kept_tensors(module):
                kind = type(module)
                checks.verdict(_IS_NORM, partial(_is_norm, spec, modes, kind), kind)
        norms |= {module for module in training if checks.known(_IS_NORM, type(module))}
        if not batch_statistics:
            modes, norms = modes - norms, frozenset()
        modes, seen = self._without_dropout(spec, modes, norms)
        # Activation checkpointing slows every derivative, and is often off in eval mode.
        other = _observe_if_possible(spec, state.in_modes(norms)) if seen.checkpoints else None
        if other and other.terms == seen.terms and seen.is_same(other) and not other.checkpoints:
            modes, seen = norms, other
        return state.in_modes(modes, norms), (modes, seen.form)

    def _without_dropout(
        self, spec: ObjectiveSpec, modes: Modes, norms: Modes
    ) -> tuple[Modes, "_Observation"]:
        """Check each new kind of module that draws random numbers, by putting it in eval mode."""
        state, checks = spec.state, self._checks
        seen = _observe(spec, state.in_modes(modes))
        while unchecked := [k for k in seen.draws if checks.known(_IS_DROPOUT, k) is None]:
            kind = unchecked[0]
            fewer = frozenset(m for m in modes if type(m) is not kind or m in norms)
            other = _observe_if_possible(spec, state.in_modes(fewer))
            checks.keep(_IS_DROPOUT, False, kind)
            if other is None or other.draws[kind] >= seen.draws[kind]:
                continue
            if other.terms == seen.terms and _only_drops(spec, kind, modes, fewer):
                checks.keep(_IS_DROPOUT, True, kind)
                modes, seen = fewer, other
        return modes, seen


def _only_drops(spec: ObjectiveSpec, kind: type, modes: Modes, fewer: Modes) -> bool:
    """Whether the loss with this kind of module in eval mode, as in ``fewer``, lies among those
    with it in train mode. torch's own dropout is off in all of them.

    A mask that the module draws itself lifts the loss of a fitted model far above that of eval
    mode. Then it is enough that the module's output in eval mode is the mean of the others.
    """
    weighted = [m for m in modes if type(m) is kind and next(m.parameters(), None) is not None]
    if not weighted or issubclass(kind, _ONLY_DROP):
        return True
    undropped = replace(spec, loss_of=NoDropout()(spec.loss_of))
    runs = [(fewer, 0), *((modes, seed) for seed in range(_DRAWS))]
    with Attempt(ValueError):
        plain, *drawn = (_observe(undropped, spec.state.in_modes(m), s, kind) for m, s in runs)
        values = torch.tensor([each.value for each in drawn], dtype=torch.float64, device="cpu")
        allowed = _DEVIATIONS * values.std() + SAME_VALUE * abs(plain.value)
        return bool((plain.value - values.mean()).abs() <= allowed) or _is_the_mean(plain, drawn)
    return False


def _is_the_mean(plain: "_Observation", drawn: list["_Observation"]) -> bool:
    outputs = [each.output for each in drawn if each.output is not None]
    if plain.output is None or [each.shape for each in outputs] != [plain.output.shape] * _DRAWS:
        return False
    variances, mean = torch.var_mean(torch.stack(outputs), 0)
    return bool((mean - plain.output).square().sum() < _MEAN_SLACK * variances.sum() / _DRAWS)


def _torch_norms(modules: Iterable[nn.Module]) -> Modes:
    """Those of torch's layers that take statistics over a batch, or keep them."""
    return frozenset(
        module
        for module in modules
        if base_named(module, "_BatchNorm")
        or (base_named(module, "_NormBase") and module.track_running_stats)
    )


def _kept_tensors(module: nn.Module) -> list[Tensor]:
    """What could be the running statistics of a layer that is not torch's."""
    if type(module).__module__.startswith("torch.nn."):
        return []
    frozen = [p for p in module.parameters(recurse=False) if not p.requires_grad and p.dim() < 2]
    held = [*module._buffers.values(), *vars(module).values(), *frozen]
    return [t for t in held if isinstance(t, Tensor) and t.is_floating_point() and t.is_leaf]


def _is_norm(spec: ObjectiveSpec, modes: Modes, kind: type) -> bool:
    """Whether the loss differs between the modes of this kind of module, and in eval mode depends
    on the tensors that it keeps."""
    state, members = spec.state, [module for module in modes if type(module) is kind]
    kept = (tensor for module in members for tensor in _kept_tensors(module))
    changed = state.with_values({id(each): 2 * state.value_of(each) + 1 for each in kept})

    def reads_them(seen: _Observation, modes: Modes) -> bool:
        other = _observe_if_possible(spec, changed.in_modes(modes))
        return other is None or not seen.is_same(other)

    fewer = modes.difference(members)
    trained, evaluated = (_observe_if_possible(spec, state.in_modes(m)) for m in (modes, fewer))
    if not (trained and evaluated) or trained.is_same(evaluated):
        return False
    # Where it draws, that may be all the difference between its modes.
    return reads_them(evaluated, fewer) and not (trained.draws[kind] and reads_them(trained, modes))


@dataclass
class _Observation:
    """What one evaluation of the first batch showed."""

    draws: Counter[type] = field(default_factory=Counter)  # of random numbers, by kind of module
    checkpoints: bool = False
    value: float = 0.0
    terms: tuple[int, int] = (0, 0)  # the numbers of known losses and of sums
    form: Hashable = None  # of its graph; None if no batch had a loss
    kind: type | None = None  # of module, whose first ``output`` is kept
    output: Tensor | None = None

    def is_same(self, other: "_Observation") -> bool:
        return abs(self.value - other.value) <= SAME_VALUE * abs(self.value)


def _observe(
    spec: ObjectiveSpec, state: ModelState, seed: int = 0, kind: type | None = None
) -> _Observation:
    """Evaluate the first batch in the modes of ``state``, without label noise."""
    seen = _Observation(kind=kind)

    def watched(batch: Any) -> Any:
        with borrowed_global_state(state.device) as set_seed:
            set_seed(seed)
            with _watching(state, seen):
                return spec.loss_of(batch)

    clean = replace(spec.on(spec.batches), noise=None, state=state, loss_of=watched)
    with clean.alone_at(state.point()) as loss:
        if (first := loss.first()) is not None:
            seen.value = first.value.item()
            seen.terms = len(first.calls), len(first.divisors)
            seen.form = seen.terms, frozenset(first.graph.kinds)
    return seen


def _observe_if_possible(spec: ObjectiveSpec, state: ModelState) -> _Observation | None:
    """``None`` if the loss fails in these modes, as one does that needs train mode."""
    with Attempt(ValueError):
        return _observe(spec, state)
    return None


@contextmanager
def _watching(state: ModelState, seen: _Observation) -> Iterator[None]:
    """Count each draw from the global generators, for the innermost module that is running."""
    device, running = state.device, state.modules[:1]
    mark = global_mark(device)

    def count_draws() -> None:
        nonlocal mark
        if (now := global_mark(device)) != mark:
            mark = now
            seen.draws[type(running[-1])] += 1

    def enter(module: nn.Module, *_: Any) -> None:
        count_draws()
        running.append(module)
        seen.checkpoints |= is_checkpointed() or not torch.is_grad_enabled()

    def leave(module: nn.Module, _: Any, output: Any) -> None:
        count_draws()
        running.pop()
        if type(module) is seen.kind and seen.output is None:
            with torch.no_grad():
                numbers = (t.clone() for t in tensors_in(output) if t.is_floating_point())
                seen.output = next(numbers, None)

    with ExitStack() as hooks:
        for module in state.modules:
            hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
            hooks.enter_context(module.register_forward_hook(leave))
        yield
    count_draws()


def own_noise(spec: ObjectiveSpec, x: Tensor, training: Modes | None = None) -> str | None:
    """A warning about the noise that the model itself adds to training, or ``None`` if the first
    batch shows none. ``training`` are the modules in train mode, by default those that are now."""
    training = spec.state.in_train_mode if training is None else training
    with Attempt(ValueError, RuntimeError) as attempt:
        found = _noisy_layers(replace(spec, noise=None, state=spec.state.in_modes(training)), x)
    if attempt.error is not None:  # as batch norm raises on a single example
        found = {BATCH_NORM} if _torch_norms(training) else set()
    if not found:
        return None
    return (
        f"In train mode the model has {' and '.join(sorted(found))}, which brings a noise that the "
        "limit leaves out. For SGD, labelnoise_torch.forecast has it. If training runs in eval "
        "mode, call model.eval()."
    )


def _noisy_layers(spec: ObjectiveSpec, x: Tensor) -> set[str]:
    with spec.alone_at(x) as loss:
        index, batch = next(loss.batches(), (0, None))
        if batch is None:
            return set()
        first = loss.evaluate(batch, index)
        found, value = set(first.own_noises), first.value.item()
        del first
        again = loss.evaluate(batch, index + 1).value.item()  # the index seeds the draws
    if not found and abs(again - value) > SAME_VALUE * abs(value):
        return {"dropout or another random layer"}
    return found
