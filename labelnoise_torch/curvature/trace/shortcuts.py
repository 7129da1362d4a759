"""Put the rules of ``second_order.py`` in the place of autograd's own, by hooks on its nodes."""

import math
import weakref
from collections.abc import Collection, Hashable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ...support.graph import Graph, backward, kind
from ...support.internals import Node, output_shape
from ...support.memory import raise_if_out_of_memory
from ...support.randomness import generator_for, signs
from .chains import Chain, chains
from .ledger import WATCHED, Ledger
from .second_order import Rule, rule_for

_RTOL = 1e-3
# Below this many numbers in a layer's output, a hook costs more than it saves.
_SMALLEST = 2048
Gradients = tuple[Tensor | None, ...]


class _Shortcut(torch.autograd.Function):
    """The gradient at a layer's input, as a function of that at its output and of an anchor."""

    @staticmethod
    def forward(ctx: Any, delta: Tensor, anchor: Tensor, found: tuple[Any, ...]) -> Tensor:
        gradient, ctx.linearised, ctx.ledger = found
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, t: Tensor) -> Gradients:
        if (ledger := ctx.ledger()) is not None and ledger.is_open:
            change, *factors = ctx.linearised.with_value(t)
            ledger.enter(*factors)
            if ledger.is_half:
                return change, None, None
        return *ctx.linearised.both(t), None


def _through(rule: Rule, ledger: Ledger, delta: Tensor, gradient: Tensor) -> Tensor:
    gradient = gradient.detach()
    with torch.no_grad():
        linearised = rule.linearised(delta.detach(), gradient)
    if delta.requires_grad:
        ledger.ends.append(get_gradient_edge(delta))
    # The ledger holds the graph, so a strong reference back would keep both alive.
    return _Shortcut.apply(delta, rule.anchor, (gradient, linearised, weakref.ref(ledger)))


class Shortcuts:
    """For passes over ``graph`` that need gradients at the ``kept`` nodes and the leaves alone.

    Each variant of a rule is compared with autograd once, and noted in ``verdicts``.
    """

    def __init__(
        self, graph: Graph | None, kept: Collection[Node], verdicts: dict[Hashable, bool]
    ) -> None:
        self._chains: list[Chain] = []
        self._rules: dict[Node, Rule] = {}
        self._watched: list[Node] = []
        if graph is None:
            return
        try:
            sizes = {
                node: math.prod(output_shape(node)) for node in graph.inputs if graph.inputs[node]
            }
            if max(sizes.values(), default=0) < _SMALLEST:
                return
            self._watched = [node for node in graph.inputs if kind(node) in WATCHED]
            for chain in chains(graph, kept):
                if chain.variant not in verdicts:
                    verdicts[chain.variant] = _can_bypass(chain)
                self._chains += [chain] * verdicts[chain.variant]
            for node in sorted(sizes, key=sizes.__getitem__):
                if graph.inputs[node][0] is not None and (rule := rule_for(node)):
                    variant = "second order", kind(node), rule.variant
                    if variant not in verdicts:
                        verdicts[variant] = _agrees(node, rule)
                    if verdicts[variant]:
                        self._rules[node] = rule
        except Exception as error:
            raise_if_out_of_memory(error)
            self._rules = {}  # a field that torch has changed can fail in any way

    @property
    def are_used(self) -> bool:
        return bool(self._chains or self._rules or self._watched)

    def second(
        self, gradients: Sequence[Tensor], inputs: Sequence[Any], cotangents: Sequence[Tensor]
    ) -> list[Tensor | None]:
        with self._bypasses(None):
            return backward(gradients, inputs, cotangents)

    def first(
        self,
        outputs: Sequence[Tensor],
        inputs: Sequence[Any],
        cotangents: Sequence[Tensor],
        ledger: Ledger | None = None,
    ) -> list[Tensor | None]:
        """As ``graph.backward``. With a ``ledger`` the gradients get a graph, for ``second``."""
        # A hook can add only to a gradient that exists. In a second pass the rule provides one.
        starts = [chain.rule.anchor for chain in self._chains]
        zeros = [start.new_zeros(()).expand_as(start) for start in starts]
        with self._bypasses(ledger) as stack:
            if ledger is not None:
                for node, rule in self._rules.items():
                    stack.enter_context(node.register_hook(partial(_replaced, rule, ledger)))
                for node in self._watched:
                    stack.enter_context(node.register_hook(partial(ledger.watch, node)))
            return backward([*outputs, *starts], inputs, [*cotangents, *zeros], ledger is not None)

    def _bypasses(self, ledger: Ledger | None) -> ExitStack:
        """Hooks last for one pass, as they would keep the graph alive for ever."""
        stack = ExitStack()
        for chain in self._chains:
            _bypass(chain, ledger, stack)
        return stack


def _replaced(rule: Rule, ledger: Ledger, own: Gradients, incoming: Gradients) -> Gradients:
    (gradient, *others), delta = own, incoming[0]
    # A rule takes the layer's parameters for constants.
    if gradient is None or delta is None or any(other is not None for other in others):
        return own
    return _through(rule, ledger, delta, gradient), *others


def _bypass(chain: Chain, ledger: Ledger | None, stack: ExitStack) -> None:
    """Take the gradient off at the chain's end, and hand it in at its input."""
    rule, taken = chain.rule, list[Tensor]()

    def take(incoming: Gradients) -> Gradients:
        taken.extend(delta for delta in incoming if delta is not None)
        return (None,)

    def hand_in(gradient: Tensor) -> Tensor:
        if not taken:
            return gradient
        delta = taken.pop()
        if ledger is None:
            return torch.addcmul(gradient, delta, rule.slope)
        return gradient + _through(rule, ledger, delta, delta.detach() * rule.slope)

    stack.enter_context(chain.last.register_prehook(take))
    stack.enter_context(rule.anchor.register_hook(hand_in))


def _can_bypass(chain: Chain) -> bool:
    """Whether what lies below the chain gets the gradient that autograd would give it."""
    anchor, last = chain.rule.anchor, GradientEdge(chain.last, 0)
    assert anchor.grad_fn is not None
    below = [GradientEdge(node, at) for node, at in anchor.grad_fn.next_functions if node][:1]
    delta = signs(anchor.shape, anchor, generator_for(anchor.device, "rules"))
    (expected,) = backward([last], below, [delta])
    with ExitStack() as stack:
        _bypass(chain, None, stack)
        (found,) = backward([last, anchor], below, [delta, torch.zeros_like(delta)])
    return _is_close(expected, found)


def _is_close(expected: Tensor | None, found: Tensor | None) -> bool:
    if expected is None or found is None:
        return False
    return bool((expected - found).norm() <= _RTOL * expected.norm())


def _agrees(node: Node, rule: Rule) -> bool:
    like, source = rule.anchor, GradientEdge(*node.next_functions[0])
    generator = generator_for(like.device, "rules")
    delta, change = (signs(like.shape, like, generator) for _ in range(2))
    delta.requires_grad_()
    (plain,) = backward([GradientEdge(node, 0)], [source], [delta], create_graph=True)
    assert plain is not None
    expected, found = (
        backward([gradient], [delta, source], [change])
        for gradient in (plain, _through(rule, Ledger(1), delta, plain))
    )
    return all(map(_is_close, expected, found))
