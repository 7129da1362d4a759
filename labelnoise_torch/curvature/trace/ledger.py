"""The value ``vᵀRv`` of a probe from half a pass.

The first half carries ``v`` forward, as a change ``t`` of each tensor. The second sends curvature
back, which tells each parameter's share. But the total is just the sum of ``δ · f″(t, t)`` over the
operations ``f`` that are not linear. A comparison with a full pass shows if one is missing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ...support.graph import backward, kind, kinds
from ...support.internals import Node

_UNARY = kinds("Tanh Sigmoid Exp Log Sin Cos Pow Sqrt Rsqrt Reciprocal Gelu Silu Elu Softplus")
WATCHED = _UNARY | {"BmmBackward0", "MulBackward0"}


def dots(left: Tensor, right: Tensor, count: int | None = None) -> Tensor:
    """One for each of ``count`` blocks of the first dimension, with no temporary."""
    count = count or len(left)
    return (left.reshape(count, 1, -1) @ right.reshape(count, 1, -1).mT).view(-1)


@dataclass(frozen=True)
class _Term:
    """The change of a tensor is the derivative in its gradient. ``factors`` takes those changes,
    and gives two tensors whose inner product is the term."""

    gradients: Sequence[GradientEdge]
    factors: Callable[..., tuple[Tensor, Tensor]]


@dataclass
class Ledger:
    """For one graph of gradients. While ``is_open``, the rules of a pass ``enter`` their terms."""

    columns: int
    is_open: bool = False
    is_half: bool = False  # so they need not send their curvature back
    ends: list[GradientEdge] = field(default_factory=list)  # that a half pass has to reach
    _terms: list[_Term] = field(default_factory=list)
    _entries: list[Tensor] = field(default_factory=list)

    def watch(self, node: Node, own: Sequence[Tensor | None], incoming: Sequence[Tensor]) -> None:
        """A hook for a node that has no rule, while the gradients are formed."""
        gradients = [get_gradient_edge(g) for g in own if g is not None and g.requires_grad]
        if kind(node) in _UNARY and len(gradients) == 1:
            curvature = cache(partial(_curvature, node, incoming[0].detach()))
            self._terms.append(_Term(gradients, lambda t: (t * curvature(), t)))
        elif kind(node) not in _UNARY and len(gradients) == 2:
            product, delta = torch.bmm if "Bmm" in kind(node) else torch.mul, incoming[0].detach()
            self._terms.append(_Term(gradients, lambda a, b: (product(a, b).mul_(2), delta)))

    @property
    def wanted(self) -> list[GradientEdge]:
        """The gradients in which a pass has to differentiate for ``close``."""
        return [gradient for term in self._terms for gradient in term.gradients]

    def enter(self, left: Tensor, right: Tensor) -> None:
        # The examples are guessed to lie in blocks. If they do not, the comparison fails.
        if left.numel() % self.columns:
            self._entries.append(left.new_full((self.columns,), torch.nan))
        else:
            self._entries.append(dots(left, right, self.columns))

    def close(self, changes: Sequence[Tensor | None], start: Tensor) -> Tensor:
        """``start`` plus the total of each column, given the derivatives in what is ``wanted``."""
        found = iter(changes)
        for term in self._terms:
            own = [next(found) for _ in term.gradients]
            if all(change is not None for change in own):
                self.enter(*term.factors(*own))
        entries, self._entries, self.is_open, self.is_half = self._entries, [], False, False
        return torch.stack([start, *entries]).sum(0)


@torch.enable_grad()
def _curvature(node: Node, delta: Tensor) -> Tensor:
    source = [GradientEdge(*edge) for edge in node.next_functions if edge[0]][:1]
    (gradient,) = backward([GradientEdge(node, 0)], source, [delta], create_graph=True)
    (curvature,) = backward([gradient], source, [torch.ones_like(delta)])
    return torch.zeros_like(delta) if curvature is None else curvature
