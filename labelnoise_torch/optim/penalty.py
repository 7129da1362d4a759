"""The regulariser that label noise implies, applied directly: the gradient of ``strength · tr G``.

``G = Jᵀ M J``, where ``J`` is the Jacobian of the outputs in the weights, and ``M`` the Hessian of
the loss in the outputs. For a random probe ``c`` of the outputs' shape, with covariance ``M``,

    u = Jᵀ c,    E ‖u‖² = tr G,    ∇ ‖u‖² = 2 (∂u/∂x)ᵀ u        (M is held fixed)

One extra backward pass makes ``u`` with its graph. The user's own backward pass then sends
``2 · strength · u`` into that graph, times the weight with which it reaches the loss call. That
weight holds the accumulation, the loss scale and any mask, so the framework need not be asked.

``M`` is held fixed so that the penalty does not reward overconfidence. On the manifold of minima
that leaves the tangent part of the gradient as it is. The penalty is on ``G``, and not on the
Hessian, whose trace has no lower bound off the manifold.

On an accelerator a step waits for the device only in its checks, which get ever rarer, and for a
tensor hook, a ``detach`` that may be a gradient reversal, an unreduced ``kl_div``, or a loss other
than cross-entropy whose outputs interact.
"""

import threading
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from ..losses import KNOWN_LOSSES, LossCall, all_options, widened
from ..per_example import rowwise_layers
from ..support.devices import SETTING_FOR, is_sharded, plain_attention
from ..support.elementary import WRITTEN_OUT
from ..support.graph import Graph, backward
from ..support.internals import (
    after_this_backward,
    gathered_stand_ins,
    is_checkpointed,
    is_graph_kept,
    is_wanted,
    postpone_first_reduction,
)
from ..support.randomness import mix
from ..support.validation import base_named, count, non_negative
from .gradients import is_fsdp1_shard, refuse_steps_in_backward
from .penalty_checks import (
    Reversals,
    drop_undefined_slopes,
    refuse_unreliable,
    refusing_missing_derivatives,
)
from .settings import nested
from .streams import is_distributed

_WAYS_TO_CONNECT = f"""Connect it in one of two ways:
  in Lightning:               NoisyOptimizer(optimizer, penalty=..., module=self)
  in a plain loop or Fabric:  with optimizer.noisy(): loss = ..., anew for each batch
A loss inside nn.DataParallel runs in other threads, out of reach: use DistributedDataParallel.
The loss has to be minimised, with a weight above 0, and to call {KNOWN_LOSSES}, or one of their \
modules. Write any other loss as a CustomLoss."""
_NOT_GATHERED = "Some FSDP2 modules were not called as module(...), so their weights were not seen."
_REVERSED = (
    "A gradient reversal lies before {}, or another backward that rescales the gradient, so its "
    "penalty would have no meaning for the layers before that."
)

_Setting = Callable[[], AbstractContextManager[Any]]
_lock = threading.RLock()  # a finalizer may run while its own thread holds this
_undo: dict[_Setting, list[ExitStack]] = defaultdict(list)  # for each setting, the latest last


@dataclass(frozen=True)
class TracePenalty:
    """Adds the gradient of ``strength · tr G`` to that of the loss, whose value stays as it is.

    ``G`` is the Gauss-Newton matrix, which equals the Hessian once the data is fitted.

    Args:
        strength: The weight of the trace. The default is a first value for a mean cross-entropy.
            SGD at rate ``η`` under label noise of size ``c`` acts like a strength of ``η c / 4``.
        every: Penalise only one step in so many, at that many times the strength. Which one it is
            varies, so that batches in a fixed order are all penalised.

    >>> TracePenalty(every=4)
    TracePenalty(strength=0.0005, every=4)
    """

    strength: float = 0.0005
    every: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "strength", non_negative("strength", self.strength))
        object.__setattr__(self, "every", count("every", self.every))


torch.serialization.add_safe_globals([TracePenalty])  # it may be among a module's hyperparameters


def is_penalised(step: int, every: int) -> bool:
    """One step of each ``every`` in a row. The very first is one, so that faults show at once."""
    turn, place = divmod(step, every)
    return place == (mix("penalty", turn) % every if turn and every > 1 else 0)


def check_penalty(penalty: object) -> TracePenalty | None:
    """Return ``penalty`` if it is a ``TracePenalty``, or ``None``."""
    if penalty is None or isinstance(penalty, TracePenalty):
        return penalty
    raise TypeError(
        f"penalty must be a TracePenalty or None, got {penalty!r}. "
        "For example: TracePenalty(0.002)."
    )


class PenaltyState:
    """Whether a run's penalty has reached the gradient, in this step and before it."""

    def __init__(self) -> None:
        self.has_ever_reached = False
        self.advance()

    def advance(self) -> None:
        self.reached = False
        self.was_off = False  # this step's loss began without it, so it starts with the next step
        self.left_out: str | None = None  # why a loss call got no penalty

    def confirm(self, penalty: TracePenalty) -> None:
        """Called before the weights change. Only a first step is stopped: later ones may be
        meant to train on some other loss."""
        if self.reached:
            self.has_ever_reached = True
            if self.left_out:
                warnings.warn(f"Part of the loss gets no penalty. {self.left_out}", stacklevel=1)
        elif not self.was_off:
            advice = self.left_out or _WAYS_TO_CONNECT
            if not self.has_ever_reached:
                raise RuntimeError(
                    f"{penalty} never reached the gradient, so no weight was changed. {advice}"
                )
            warnings.warn(f"A step was taken without its penalty. {advice}", stacklevel=1)


def refuse_unpenalisable(optimizer: torch.optim.Optimizer) -> None:
    """Raise if this optimizer or its parameters cannot take a penalty."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    refuse_steps_in_backward(optimizer, "TracePenalty")
    for each in nested(optimizer):
        if isinstance(each, torch.optim.LBFGS) and each.defaults["line_search_fn"]:
            raise ValueError(
                "A line search needs a gradient that belongs to its loss, and TracePenalty is in "
                "the gradient alone. Use line_search_fn=None, or another optimizer."
            )
    # Opacus marks the parameters, which shows also where its optimizer is around ours.
    if base_named(optimizer, "DPOptimizer") or any(hasattr(p, "grad_sample") for p in parameters):
        raise ValueError(
            "Opacus rebuilds the gradient from those of single examples, which TracePenalty has "
            "no part in. Use LabelNoise."
        )
    if any(p.is_complex() for p in parameters):
        raise ValueError(
            "TracePenalty needs real parameters. Store complex ones as pairs of reals."
        )
    if any(map(is_fsdp1_shard, parameters)):
        raise ValueError("TracePenalty cannot gather the shards of FSDP1. Use FSDP2 (fully_shard).")


@contextmanager
def _process_wide(setting: _Setting) -> Iterator[None]:
    """Hold one of torch's switches. The penalty sets each of them here.

    torch keeps the attention kernels, the compiler's stance and cuDNN's switch in one variable for
    the whole process. A mode is for one thread, but it does not see what checkpointing runs again
    during backward, a compiled module decides before any mode is asked, and neither attention nor
    a recurrent layer takes its kernel as an argument. So other threads get these settings too.

    Two threads may leave in the order that they came, and the second would put back the value that
    the first has set. So whichever leaves undoes the latest entry, and the last one the earliest.
    """
    with _lock:
        entry = ExitStack()
        entry.enter_context(setting())
        _undo[setting].append(entry)
    try:
        yield
    finally:
        with _lock:
            _undo[setting].pop().close()


def _without_compiling() -> AbstractContextManager[Any]:
    return torch.compiler.set_stance("force_eager")


@contextmanager
def _plain_kernels() -> Iterator[None]:
    with _process_wide(plain_attention), _process_wide(_without_compiling):
        yield


class PenaltyMode(TorchFunctionMode):
    """The forward pass of a penalised step, whose graph will be differentiated twice.

    It uses plain attention, no compiled code, and no fused layer whose second derivative is wrong.
    It also notes the DDP and FSDP2 wrappers that run, which must not act on the extra backward
    pass.
    """

    def __init__(self) -> None:
        super().__init__()
        self.reversals = Reversals()
        self.has_checkpoints = False
        self._sharded: dict[Any, None] = {}  # in order, as all ranks must gather alike
        self._replicated: set[nn.Module] = set()
        self._stack = ExitStack()

    @torch.compiler.disable
    def open(self) -> None:
        """Until ``close``, which is due also if this raises."""
        self._stack.enter_context(_plain_kernels())
        self._stack.enter_context(self)
        if is_distributed():
            # An optimizer does not know the model, and a mode sees no modules. That leaves torch's
            # hook on all modules, which it keeps for the whole process.
            note = partial(self._note_wrapper, threading.get_ident())
            self._stack.enter_context(register_module_forward_pre_hook(note))

    @torch.compiler.disable
    def close(self) -> None:
        self._stack.close()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        # Checkpointing runs its part again where no mode is active, and must find the same.
        if is_checkpointed():
            self.has_checkpoints = True
        elif func in WRITTEN_OUT:
            func = WRITTEN_OUT[func]
        elif func in SETTING_FOR:
            with _process_wide(SETTING_FOR[func]):
                return func(*args, **(kwargs or {}))
        return self.reversals.call(func, args, all_options(func, kwargs))

    def _note_wrapper(self, thread: int, module: nn.Module, _: Any) -> None:
        if threading.get_ident() != thread:
            return  # the hook is global, and that model is not ours
        if base_named(module, "FSDPModule"):
            self._sharded[module] = None
        elif isinstance(module, nn.parallel.DistributedDataParallel):
            self._replicated.add(module)

    def leaves(self, parameters: list[Tensor]) -> list[Tensor]:
        """What stands for each parameter in the graph: under FSDP2, its gathered copy."""
        stand_ins = {key: p for each in self._sharded for key, p in gathered_stand_ins(each)}
        return [stand_ins.get(id(p), p) for p in parameters] if stand_ins else parameters

    @contextmanager
    def extra_pass(self) -> Iterator[None]:
        """Around a backward pass of ours."""
        with ExitStack() as stack:
            for module in self._replicated:
                postpone_first_reduction(module, stack)
            yield
        self._gather()

    def resume(self) -> None:
        """Prepare the rest of the user's backward pass, which is running. A checkpointed part runs
        again in it, and must find the kernels of the forward pass."""
        if self.has_checkpoints:
            stack = ExitStack()
            stack.enter_context(_plain_kernels())
            restore = partial(stack.close)
            # A pass that fails drops its callbacks without calling them.
            weakref.finalize(restore, stack.close)
            after_this_backward(restore)
        self._gather()

    def _gather(self) -> None:
        """FSDP2 frees the weights after a pass, and knows nothing of the graph that this made."""
        for module in self._sharded:
            module.unshard()


class _SquaredNorm:
    """``‖Jᵀ c‖²`` for one probe ``c``, as tensors in the graph and the slope in each of them.

    With ``by_example``, it is summed over the examples in the layers that treat them one by one.
    That has the same mean, less variance, and half the cost. All other ``leaves`` share the
    gradient of the whole batch.
    """

    def __init__(
        self,
        outputs: Tensor,
        graph: Graph,
        leaves: list[Tensor],
        mode: PenaltyMode,
        by_example: bool,
    ) -> None:
        self._outputs, self._mode = outputs, mode
        used = {id(getattr(node, "variable", None)) for node in graph.inputs}
        self.leaves = [leaf for leaf in leaves if id(leaf) in used]
        trained = set(map(id, self.leaves))
        self._layers = rowwise_layers(graph, len(outputs), trained) if by_example else []
        served = {id(parameter) for layer in self._layers for parameter in layer.parameters}
        self._pooled = [leaf for leaf in self.leaves if id(leaf) not in served]

    def parts(self, probe: Tensor) -> list[Tensor]:
        """What the norm is computed from, with their graph."""
        self._found = self._pulled_back(probe, create_graph=True)
        return [*self._found, *(layer.inputs for layer in self._layers)]

    @torch.no_grad()
    def halved_slopes(self, partner: Tensor | None) -> list[Tensor]:
        """One for each part. With a ``partner``, ``Jᵀ partner`` takes the place of one ``Jᵀ c``."""
        others = self._found if partner is None else self._pulled_back(partner)
        triples = zip(self._layers, self._found, others, strict=False)
        pairs = [layer.halved_slopes(delta, other) for layer, delta, other in triples]
        pooled = (other.detach() for other in others[len(pairs) :])
        return [*(pair[0] for pair in pairs), *pooled, *(pair[1] for pair in pairs)]

    def _pulled_back(self, cotangent: Tensor, create_graph: bool = False) -> list[Tensor]:
        """The gradient at the output of each layer, and then in each pooled parameter."""
        places = [*(layer.output for layer in self._layers), *self._pooled]
        with self._mode.extra_pass():
            found = backward([self._outputs], places, [cotangent.to(self._outputs)], create_graph)
        with torch.set_grad_enabled(create_graph):
            # A custom backward may give a parameter nothing.
            return [cotangent.new_zeros(()) if u is None else u.to_dense() for u in found]


class PenaltyTerm:
    """The penalty of one loss call, from one probe."""

    def __init__(self, strength: float, mode: PenaltyMode, state: PenaltyState) -> None:
        self._strength, self._mode, self._state = strength, mode, state
        self._leaves: list[Tensor] = []
        # Kept for an unreduced loss, whose terms get their weights only in the backward pass.
        self._unweighted: tuple[LossCall, _SquaredNorm, Tensor] | None = None

    def joined(
        self,
        call: LossCall,
        loss: Tensor,
        parameters: list[Tensor],
        generator: torch.Generator,
        is_checked: bool,
    ) -> Tensor:
        """The value of ``loss``, with the penalty in its gradient. ``is_checked`` turns on the
        checks that cost time."""
        if is_checkpointed():
            raise RuntimeError(
                "The loss is computed inside activation checkpointing, which would recompute "
                "it without its penalty. Compute the loss outside the checkpointed part."
            )
        if not call.outputs.numel() or not self._has_root(call):
            return loss
        graph, leaves = Graph([call.outputs.grad_fn], []), self._mode.leaves(parameters)
        with _without_autocast(loss.device):
            with torch.no_grad(), refusing_missing_derivatives():
                probe, partner = call.probes(generator)
                call.set_scale(torch.ones_like(loss, dtype=probe.dtype))
                size, is_shared = _by_output(call, call.scale.sqrt()), partner is probe
                probe = probe * size
            if is_checked:
                self._check(call, graph, leaves, probe)
            # A probe with a partner may couple the examples. And reading a layer's input back
            # would run a checkpointed part once more.
            by_example = is_shared and not self._mode.has_checkpoints
            norm = _SquaredNorm(call.outputs, graph, leaves, self._mode, by_example)
            with self._mode.reversals.watching(graph):
                parts = norm.parts(probe)
            if not parts:
                return loss
            if self._mode.reversals.lie_in(graph, call.remembered):
                self._state.left_out = _REVERSED.format(call.name)
                return loss
            drop_undefined_slopes(parts, graph)
            slopes = norm.halved_slopes(None if is_shared else partner * size)
            if not self._state.has_ever_reached and graph.unvouched_kinds:
                # Try the second pass here, or it would fail in the user's backward.
                with self._mode.extra_pass(), refusing_missing_derivatives():
                    backward(parts, norm.leaves, [each.detach() for each in parts])
        self._leaves = norm.leaves
        self._unweighted = (call, norm, probe) if loss.numel() > 1 else None
        return _Penalised.apply(self, loss, *parts, *slopes)

    def _check(self, call: LossCall, graph: Graph, leaves: list[Tensor], probe: Tensor) -> None:
        refuse_unreliable(graph)
        if any(map(is_sharded, leaves)):
            self._state.left_out = _NOT_GATHERED
        if not call.has_no_terms and not probe.any():
            message = f"{call.name} has no curvature at these outputs, so its penalty is zero."
            warnings.warn(message, stacklevel=1)

    def _has_root(self, call: LossCall) -> bool:
        """Whether the call's Hessian can be probed. If not, the reason is kept for a message."""
        reason = call.lack_of_root
        self._state.left_out = reason or self._state.left_out
        return reason is None

    def is_trained_by_this_pass(self) -> bool:
        """A derivative in the inputs, or one that the loss takes of itself, gets no penalty."""
        is_final = not torch.is_grad_enabled()
        return any(is_wanted(leaf, if_captured=is_final) for leaf in self._leaves)

    @torch.no_grad()
    def weighed(self, slopes: Sequence[Tensor], weights: Tensor) -> Sequence[Tensor] | None:
        """What flows into each part. ``weights`` is what has flowed into the loss."""
        self._mode.resume()
        # A term that is subtracted would be rewarded for sharpness without bound.
        weights = widened(weights).clamp_min(0)
        factor = weights.flatten()[0]
        # On an accelerator, asking whether the weights are equal would wait for it.
        if self._unweighted is not None and (not weights.is_cpu or (weights != factor).any()):
            call, norm, probe = self._unweighted
            call.set_scale(weights)
            if not self._has_root(call):
                return None
            slopes = norm.halved_slopes(probe * _by_output(call, call.scale))
            factor = torch.ones_like(factor)
        if self._state.has_ever_reached or weights.any():  # the first spares a wait for the device
            self._state.reached = True
        factor = 2 * self._strength * factor
        return [each * factor.to(each.device) for each in slopes]


def _without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()


def _by_output(call: LossCall, by_term: Tensor) -> Tensor:
    """A number for each term, with the axes that make it broadcast against the outputs."""
    return by_term[(..., *[None] * (call.outputs.dim() - by_term.dim()))]


class _Penalised(torch.autograd.Function):
    """Takes the loss, the parts of the squared norm, and half its slope in each of those."""

    @staticmethod
    def forward(ctx: Any, term: PenaltyTerm, loss: Tensor, *tensors: Tensor) -> Tensor:
        ctx.term = term
        ctx.save_for_backward(*tensors[len(tensors) // 2 :])
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        slopes, term = ctx.saved_tensors, ctx.term
        nothing = [None] * len(slopes)
        flowing = term.weighed(slopes, weights) if term.is_trained_by_this_pass() else None
        if not is_graph_kept():
            del ctx.term  # or a loss that is kept, as in a running total, would keep its outputs
        if flowing is None:
            return None, weights, *nothing, *nothing
        # A part that no weight moves would drop its NaN on the way. This keeps it.
        total = torch.stack([widened(each).sum().to(weights.device) for each in slopes]).sum()
        return None, weights.masked_fill(~total.isfinite(), torch.nan), *flowing, *nothing
