"""Second derivatives of common layers, with all that does not depend on the probe worked out once.

For a layer ``y = f(x)`` with the gradient ``δ`` at ``y``, a rule maps a change ``t`` of ``x`` to
the change ``f′ t`` of ``y`` and to ``(δ · f″) t``. Autograd finds both anew for each probe, in
many more operations.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ...support.graph import BATCH_NORMS, kind, kinds
from ...support.internals import Node, saved

_SOFTMAXES = kinds("Softmax SafeSoftmax")


class Linearised(Protocol):
    def both(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """``f′ t``, and ``(δ · f″) t`` as a gradient at the anchor."""

    def with_value(self, t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """``f′ t``, and two tensors whose inner product is ``δ · f″(t, t)``."""


class Rule(ABC):
    """``anchor`` is the tensor of the forward graph into which the curvature flows."""

    anchor: Tensor
    variant: Hashable = None

    @abstractmethod
    def linearised(self, delta: Tensor, gradient: Tensor) -> Linearised:
        """Given ``δ``, and the ``gradient`` that it causes at ``x``."""


class Elementwise(Rule):
    def __init__(self, anchor: Tensor, slope: Tensor, curvature: Tensor) -> None:
        self.anchor, self.slope, self._curvature = anchor, slope, curvature

    def linearised(self, delta: Tensor, gradient: Tensor) -> Linearised:
        return _LinearisedElementwise(self.slope, delta * self._curvature)


@dataclass(frozen=True)
class _LinearisedElementwise:
    slope: Tensor
    weighted: Tensor

    def both(self, t: Tensor) -> tuple[Tensor, Tensor]:
        return t * self.slope, t * self.weighted

    def with_value(self, t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return *self.both(t), t


class _Softmax(Rule):
    def __init__(self, node: Node) -> None:
        self.anchor = saved(node, "result")
        # A negative axis is saved without its sign.
        self._axis = self.variant = (saved(node, "dim") + 2**63) % 2**64 - 2**63

    def linearised(self, delta: Tensor, gradient: Tensor) -> Linearised:
        y = self.anchor.detach()
        return _LinearisedSoftmax(y, delta - (y * delta).sum(self._axis, keepdim=True), self._axis)


@dataclass(frozen=True)
class _LinearisedSoftmax:
    y: Tensor
    centred: Tensor
    axis: int

    def both(self, t: Tensor) -> tuple[Tensor, Tensor]:
        change = self.y * t
        t = t - change.sum(self.axis, keepdim=True)
        return torch.mul(self.y, t, out=change), t.mul_(self.centred)

    def with_value(self, t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        change, curved = self.both(t)
        return change, change, curved


class _Norm(Rule):
    """Layer norm, or batch norm with the statistics of the batch, as a function of its input."""

    def __init__(self, node: Node) -> None:
        self.anchor = x = saved(node, "input")
        mean, inverse, weight = (saved(node, name) for name in ("result1", "result2", "weight"))
        if kind(node) in BATCH_NORMS:
            self.axes, shape = (0, *range(2, x.dim())), (1, -1) + (1,) * (x.dim() - 2)
            mean, inverse = mean.view(shape), inverse.view(shape)
            weight = None if weight is None else weight.view(shape)
        else:
            self.axes = tuple(range(-len(saved(node, "normalized_shape")), 0))
        self.mean, self.inverse = mean.detach(), inverse.detach()
        self.weight = x.new_ones(()) if weight is None else weight.detach()
        self.variant = len(self.axes), weight is None

    def linearised(self, delta: Tensor, gradient: Tensor) -> Linearised:
        return _LinearisedNorm(self, delta, gradient)


class _LinearisedNorm:
    """With ``x̂`` the standardised input, ``s`` its change and ``u`` the gradient at ``x``,
    ``(δ · f″) t = −(s mean(γ δ x̂) + u mean(x̂ t) + x̂ mean(u t)) / σ``."""

    def __init__(self, norm: _Norm, delta: Tensor, gradient: Tensor) -> None:
        self._axes, self._inverse, self._weight = norm.axes, norm.inverse, norm.weight
        self._standard = (norm.anchor.detach() - norm.mean).mul_(norm.inverse)
        self._gradient, self._share = gradient, norm.inverse.numel() / delta.numel()
        self._across = norm.inverse * -self._share
        self._along = self._sum((delta * norm.weight).mul_(self._standard)).mul_(self._across)

    def _sum(self, tensor: Tensor) -> Tensor:
        return tensor.sum(self._axes, keepdim=True)

    def _parts(self, t: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """``s``, the sums of ``x̂ t`` and ``u t``, and a spare tensor like ``t``."""
        spare = self._standard * t
        stretch, pull = self._sum(spare), self._sum(torch.mul(self._gradient, t, out=spare))
        change = torch.sub(t, self._sum(t), alpha=self._share)
        change.addcmul_(self._standard, stretch, value=-self._share).mul_(self._inverse)
        return change, stretch, pull, spare

    def both(self, t: Tensor) -> tuple[Tensor, Tensor]:
        change, stretch, pull, curved = self._parts(t)
        torch.mul(change, self._along, out=curved).addcmul_(self._gradient, stretch * self._across)
        return change.mul_(self._weight), curved.addcmul_(self._standard, pull * self._across)

    def with_value(self, t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        change, stretch, pull, spare = self._parts(t)
        values = self._sum(torch.mul(change, t, out=spare)).mul_(self._along)
        values.addcmul_(stretch.mul_(pull), self._across, value=2)
        return change.mul_(self._weight), values, torch.ones_like(values)


def rule_for(node: Node) -> Rule | None:
    name = kind(node)
    if name in _SOFTMAXES:
        return _Softmax(node)
    if name == "NativeLayerNormBackward0" or (name in BATCH_NORMS and saved(node, "training")):
        return _Norm(node)
    return None
