"""The gradient of ``strength · tr G``, joined to the result of a loss call.

With a random cotangent ``c`` whose covariance is the loss's Hessian in the outputs, ``u = Jᵀ c``
has ``E ‖u‖² = tr G``. So the backward pass sends ``2 · strength · u`` into the graph of ``u``,
times the weight with which it reaches the call. That weight holds the accumulation, the loss scale
and any mask, and the rest of the pass is shared with the loss's own.
"""

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ...losses import LossCall, widened
from ...support.graph import Graph, backward
from ...support.internals import is_graph_kept, is_wanted
from ..gradients import is_sharded
from .channel import PenaltyChannel
from .guards import refuse_unreliable, refusing_missing_derivatives
from .kernels import Kernels
from .norm import SquaredNorm
from .parallel import Parallel
from .undefined import drop_undefined_slopes

_NOT_GATHERED = "Some FSDP2 modules were not called as module(...), so their weights were not seen."
_REVERSED = (
    "A gradient reversal lies before {}, or another backward that rescales the gradient, so its "
    "penalty would have no meaning for the layers before that."
)


class Term:
    """One probe of one loss call."""

    def __init__(
        self, strength: float, kernels: Kernels, parallel: Parallel, channel: PenaltyChannel
    ) -> None:
        self._strength, self._channel = strength, channel
        self._kernels, self._parallel = kernels, parallel
        # Kept for an unreduced loss, whose terms get their weights only in the backward pass.
        self._unweighted: tuple[LossCall, SquaredNorm, Tensor] | None = None

    def joined(
        self,
        call: LossCall,
        loss: Tensor,
        parameters: list[Tensor],
        generator: torch.Generator,
        is_watched: bool,
    ) -> Tensor:
        """The value of ``loss``, with the penalty in its gradient. ``is_watched`` turns on the
        checks that cost time."""
        if not call.outputs.numel() or not self._has_root(call):
            return loss
        graph, leaves = Graph([call.outputs.grad_fn], []), self._parallel.leaves(parameters)
        with _without_autocast(loss.device):
            with torch.no_grad(), refusing_missing_derivatives():
                probe, partner = call.probes(generator)
                call.set_scale(torch.ones_like(loss, dtype=probe.dtype))
                size, is_shared = _by_output(call, call.scale.sqrt()), partner is probe
                probe = probe * size
            if is_watched:
                self._check(call, graph, leaves, probe)
            # A probe with a partner may couple the examples. And reading a layer's input back
            # would run a checkpointed part once more.
            by_example = is_shared and not self._kernels.runs_again
            norm = SquaredNorm(call.outputs, graph, leaves, self._parallel, by_example)
            with self._kernels.reversals.watching(graph):
                parts = norm.parts(probe)
            if not parts:
                return loss
            if self._kernels.reversals.lie_in(graph, call.remembered):
                self._channel.left_out = _REVERSED.format(call.name)
                return loss
            drop_undefined_slopes(parts, graph)
            slopes = norm.halved_slopes(None if is_shared else partner * size)
            if not self._channel.has_ever_reached and graph.unvouched_kinds:
                # A trial of the second pass, which would else fail in the user's backward.
                with self._parallel.extra_pass(), refusing_missing_derivatives():
                    backward(parts, norm.leaves, [each.detach() for each in parts])
        self._leaves = norm.leaves
        self._unweighted = (call, norm, probe) if loss.numel() > 1 else None
        return _Penalised.apply(self, loss, *parts, *slopes)

    def _check(self, call: LossCall, graph: Graph, leaves: list[Tensor], probe: Tensor) -> None:
        refuse_unreliable(graph)
        if any(map(is_sharded, leaves)):
            self._channel.left_out = _NOT_GATHERED
        if not call.has_no_terms and not probe.any():
            message = f"{call.name} has no curvature at these outputs, so its penalty is zero."
            warnings.warn(message, stacklevel=1)

    def _has_root(self, call: LossCall) -> bool:
        reason = call.lack_of_root
        self._channel.left_out = reason or self._channel.left_out
        return reason is None

    def is_trained_by_this_pass(self) -> bool:
        """A derivative in the inputs, or one that the loss takes of itself, gets no penalty."""
        is_final = not torch.is_grad_enabled()
        return any(is_wanted(leaf, if_captured=is_final) for leaf in self._leaves)

    @torch.no_grad()
    def weighed(self, slopes: Sequence[Tensor], weights: Tensor) -> Sequence[Tensor] | None:
        """What flows into each part. ``weights`` is what has flowed into the loss."""
        self._kernels.resume()
        self._parallel.gather()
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
        self._channel.reached |= self._channel.has_ever_reached or bool(weights.any())
        factor = 2 * self._strength * factor
        return [each * factor.to(each.device) for each in slopes]


def _without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()


def _by_output(call: LossCall, by_term: Tensor) -> Tensor:
    return by_term[(..., *[None] * (call.outputs.dim() - by_term.dim()))]


class _Penalised(torch.autograd.Function):
    """Takes the loss, the parts of the squared norm, and half its slope in each of those."""

    @staticmethod
    def forward(ctx: Any, term: Term, loss: Tensor, *tensors: Tensor) -> Tensor:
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
