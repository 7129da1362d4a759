"""Shorten autograd's second pass, by hooks on the nodes of its graph.

The hooks put the closed forms of ``second_order.py`` in the place of autograd's own, each once it
has been checked against autograd. Any other layer is left alone.

They also allow *half passes*. The first half of a second pass carries the probe ``v`` forward, as a
change ``t`` of each tensor. The second half sends curvature back, which tells each parameter's
share. But the total needs only the first:

    vᵀRv = Σ δ · f″(t, t)        over the operations f that are not linear
"""

import math
import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ..objective import Check, CheckCache
from ..per_example import dots, falling_back
from ..support.failures import our_code
from ..support.graph import Graph, backward, kind, kinds
from ..support.internals import Node, output_shape
from ..support.randomness import generator_for, signs
from ..support.rounding import SAME_DERIVATIVE
from .second_order import Chain, ClosedForm, closed_form, find_chains, weighted_curvature

_CHAIN = Check[bool]("a chain agrees with autograd")
_FORM = Check[bool]("a closed form agrees with autograd")
# Below this many numbers in the largest layer's output, a hook costs more than it saves.
_SMALLEST = 2048
# Operations that are left to autograd, and whose term of a half pass is known all the same.
_UNARY = kinds("Tanh Sigmoid Exp Log Sin Cos Pow Sqrt Rsqrt Reciprocal Gelu Silu Elu Softplus")
_PRODUCTS: dict[str, Callable[..., Tensor]] = {"BmmBackward0": torch.bmm, "MulBackward0": torch.mul}

Gradients = tuple[Tensor | None, ...]


@dataclass
class Ledger:
    """Collects the terms ``δ · f″(t, t)`` of a pass, for each of its ``columns``.

    It serves one graph of gradients. While it ``is_open``, each closed form enters its own term.
    The other terms are computed in ``close``: the change ``t`` of a tensor is the derivative in
    that tensor's gradient, so the pass has to differentiate in the gradients that are ``wanted``.
    """

    columns: int
    is_open: bool = False
    is_half: bool = False  # so the closed forms need not send their curvature back
    ends: list[GradientEdge] = field(default_factory=list)  # that a half pass has to reach
    # For each operation: the gradients at its inputs, and a function of their changes, which gives
    # two tensors whose inner product is its term.
    _watched: list[tuple[list[GradientEdge], Callable[..., tuple[Tensor, Tensor]]]] = field(
        default_factory=list
    )
    _terms: list[Tensor] = field(default_factory=list)

    @our_code
    def watch(self, node: Node, own: Sequence[Tensor | None], incoming: Sequence[Tensor]) -> None:
        """A hook for a node that has no closed form, while the gradients are formed."""
        gradients = [get_gradient_edge(g) for g in own if g is not None and g.requires_grad]
        if kind(node) in _UNARY and len(gradients) == 1:
            curvature = cache(partial(weighted_curvature, node, incoming[0].detach()))
            self._watched.append((gradients, lambda t: (t * curvature(), t)))
        elif kind(node) in _PRODUCTS and len(gradients) == 2:
            product, delta = _PRODUCTS[kind(node)], incoming[0].detach()
            self._watched.append((gradients, lambda a, b: (product(a, b).mul_(2), delta)))

    @property
    def wanted(self) -> list[GradientEdge]:
        return [gradient for gradients, _ in self._watched for gradient in gradients]

    def enter(self, left: Tensor, right: Tensor) -> None:
        # The examples are guessed to lie in blocks. If they do not, the check of half passes fails.
        if left.numel() % self.columns:
            self._terms.append(left.new_full((self.columns,), torch.nan))
        else:
            self._terms.append(dots(left, right, self.columns))

    def close(self, changes: Sequence[Tensor | None], start: Tensor) -> Tensor:
        """``start`` plus the total of each column, given the derivatives in what is ``wanted``."""
        found = iter(changes)
        for gradients, factors in self._watched:
            own = [next(found) for _ in gradients]
            if all(change is not None for change in own):
                self.enter(*factors(*own))
        terms, self._terms, self.is_open, self.is_half = self._terms, [], False, False
        return torch.stack([start, *terms]).sum(0)


class Shortcuts:
    """For passes over ``graph`` that need gradients at the ``kept`` nodes and the leaves alone."""

    def __init__(self, graph: Graph, kept: Collection[Node], checks: CheckCache) -> None:
        self._chains: list[Chain] = []
        self._forms: dict[Node, ClosedForm] = {}
        self._watched: list[Node] = []
        with falling_back():
            self._find(graph, kept, checks)

    def _find(self, graph: Graph, kept: Collection[Node], checks: CheckCache) -> None:
        """Each variant is checked once, and a closed form where it is smallest."""
        sizes = {node: math.prod(output_shape(node)) for node in graph.inputs if graph.inputs[node]}
        if max(sizes.values(), default=0) < _SMALLEST:
            return
        self._watched = [n for n in graph.inputs if kind(n) in _UNARY or kind(n) in _PRODUCTS]
        for chain in find_chains(graph, kept):
            if checks.verdict(_CHAIN, partial(_check_chain, chain), chain.form.variant):
                self._chains.append(chain)
        forms = {}
        for node in sorted(sizes, key=sizes.__getitem__):
            if graph.inputs[node][0] is not None and (form := closed_form(node)):
                variant = kind(node), form.variant
                if checks.verdict(_FORM, partial(_check_form, node, form), variant):
                    forms[node] = form
        self._forms = forms

    @property
    def are_used(self) -> bool:
        return bool(self._chains or self._forms or self._watched)

    def backward(
        self,
        outputs: Sequence[Tensor],
        inputs: Sequence[Any],
        cotangents: Sequence[Tensor],
        ledger: Ledger | None = None,
    ) -> list[Tensor | None]:
        """A first pass, as by ``graph.backward``. With a ``ledger`` the gradients get a graph."""
        # A hook can add only to a gradient that exists. In a second pass the curvature is one.
        starts = [chain.form.anchor for chain in self._chains]
        zeros = [start.new_zeros(()).expand_as(start) for start in starts]
        with self._bypassed_chains(ledger) as stack:
            if ledger is not None:
                for node, form in self._forms.items():
                    stack.enter_context(node.register_hook(partial(_replace, form, ledger)))
                for node in self._watched:
                    stack.enter_context(node.register_hook(partial(ledger.watch, node)))
            return backward([*outputs, *starts], inputs, [*cotangents, *zeros], ledger is not None)

    def second_backward(
        self, gradients: Sequence[Tensor], inputs: Sequence[Any], cotangents: Sequence[Tensor]
    ) -> list[Tensor | None]:
        """A full second pass, from gradients that ``backward`` has given a graph."""
        with self._bypassed_chains(None):
            return backward(gradients, inputs, cotangents)

    def _bypassed_chains(self, ledger: Ledger | None) -> ExitStack:
        """Hooks last for one pass, as they would keep the graph alive for ever."""
        stack = ExitStack()
        for chain in self._chains:
            _bypass(chain, ledger, stack)
        return stack


class _GradientByForm(torch.autograd.Function):
    """The gradient at a layer's input, as a function of that at its output and of the anchor."""

    @staticmethod
    def forward(ctx: Any, delta: Tensor, anchor: Tensor, found: tuple[Any, ...]) -> Tensor:
        gradient, ctx.derivatives, ctx.ledger = found
        return gradient.detach()

    @staticmethod
    @our_code
    def backward(ctx: Any, t: Tensor) -> Gradients:
        if (ledger := ctx.ledger()) is not None and ledger.is_open:
            change, *factors = ctx.derivatives.half(t)
            if factors:
                ledger.enter(*factors)
            if ledger.is_half:
                return change, None, None
        return *ctx.derivatives.full(t), None


def _with_form(form: ClosedForm, ledger: Ledger, delta: Tensor, gradient: Tensor) -> Tensor:
    """The ``gradient`` that ``delta`` causes, with the closed form as its graph."""
    gradient = gradient.detach()
    with torch.no_grad():
        derivatives = form.at(delta.detach(), gradient)
    if delta.requires_grad:
        ledger.ends.append(get_gradient_edge(delta))
    # The ledger holds the graph, so a strong reference back would keep both alive.
    return _GradientByForm.apply(delta, form.anchor, (gradient, derivatives, weakref.ref(ledger)))


@our_code
def _replace(form: ClosedForm, ledger: Ledger, own: Gradients, incoming: Gradients) -> Gradients:
    (gradient, *others), delta = own, incoming[0]
    # A closed form takes the layer's parameters for constants.
    if gradient is None or delta is None or any(other is not None for other in others):
        return own
    return _with_form(form, ledger, delta, gradient), *others


def _bypass(chain: Chain, ledger: Ledger | None, stack: ExitStack) -> None:
    """Take the gradient off at the chain's end, and hand it in at its input."""
    taken: list[Tensor] = []

    def take(incoming: Gradients) -> Gradients:
        taken.extend(delta for delta in incoming if delta is not None)
        return (None,)

    @our_code
    def hand_in(gradient: Tensor) -> Tensor:
        if not taken:
            return gradient
        delta = taken.pop()
        if ledger is None:
            return torch.addcmul(gradient, delta, chain.slope)
        return gradient + _with_form(chain.form, ledger, delta, delta.detach() * chain.slope)

    stack.enter_context(chain.last.register_prehook(take))
    stack.enter_context(chain.form.anchor.register_hook(hand_in))


def _check_chain(chain: Chain) -> bool:
    """Whether what lies below a bypassed chain gets the gradient that autograd would give it."""
    anchor, last = chain.form.anchor, GradientEdge(chain.last, 0)
    edges = anchor.grad_fn.next_functions if anchor.grad_fn else ()
    below = [GradientEdge(node, at) for node, at in edges if node][:1]
    if not below:
        return False
    delta = signs(anchor.shape, anchor, generator_for(anchor.device, "rules"))
    (expected,) = backward([last], below, [delta])
    with ExitStack() as stack:
        _bypass(chain, None, stack)
        (found,) = backward([last, anchor], below, [delta, torch.zeros_like(delta)])
    return _is_close(expected, found)


def _check_form(node: Node, form: ClosedForm) -> bool:
    """Whether both of its derivatives agree with autograd's, for random ``δ`` and ``t``."""
    like, source = form.anchor, GradientEdge(*node.next_functions[0])
    generator = generator_for(like.device, "rules")
    delta, change = (signs(shape, like, generator) for shape in (output_shape(node), like.shape))
    delta.requires_grad_()
    (plain,) = backward([GradientEdge(node, 0)], [source], [delta], create_graph=True)
    if plain is None:
        return False
    expected, found = (
        backward([gradient], [delta, source], [change])
        for gradient in (plain, _with_form(form, Ledger(1), delta, plain))
    )
    if found[1] is None:  # the form is linear
        return _is_close(expected[0], found[0]) and (expected[1] is None or not expected[1].any())
    return all(map(_is_close, expected, found))


def _is_close(expected: Tensor | None, found: Tensor | None) -> bool:
    if expected is None or found is None:
        return False
    return bool((expected - found).norm() <= SAME_DERIVATIVE * expected.norm())
