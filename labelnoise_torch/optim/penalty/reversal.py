"""Find the places where a gradient is reversed, or rescaled, on its way back.

The penalty's gradient crosses such a place in part once and in part twice, so before it the sum is
the gradient of nothing. One is written as an ``autograd.Function``, a hook, or with ``detach``.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...losses.laws import widened
from ...objective.graph import Graph, backward
from ...support.arguments import tensors_in
from ...support.internals import Node, function_of, unit_gradients
from .guards import is_custom

_SAME_RTOL = 0.02  # as near as half precision gets
_SUMS = (Tensor.add, Tensor.sub, torch.add, torch.sub)
WATCHED = frozenset([Tensor.register_hook, Tensor.detach, *_SUMS])


def _is_rescaled(given: Tensor, found: Any) -> bool:
    """Whether ``found`` is ``given`` times one number other than 1."""
    if not isinstance(found, Tensor) or found is given or found.shape != given.shape:
        return False
    rounding = 8 * torch.finfo(given.dtype).eps
    given, found = (widened(each.detach().to_dense()).flatten() for each in (given, found))
    factor = found @ given / (given @ given)
    is_multiple = (found - factor * given).norm() <= rounding**0.5 * found.norm()
    return bool(is_multiple & ((factor - 1).abs() > rounding**0.5))


def _ramp(like: Tensor) -> Tensor:
    return torch.linspace(1, 2, like.numel(), device=like.device).to(like).view(like.shape)


def has_reversing_function(graph: Graph, remembered: Callable[[Hashable, Any], bool]) -> bool:
    def rescales(node: Node) -> bool:
        like, *others = unit_gradients(node)
        if others or sum(child is not None for child in graph.inputs[node]) != 1:
            return False
        # One that keeps its input may well have a slope that is the same everywhere just now.
        if any(each is not None and each.numel() > 1 for each in node.saved_tensors):
            return False
        with torch.no_grad():
            return _is_rescaled(_ramp(like), next(tensors_in(node.apply(_ramp(like))), None))

    customs = filter(is_custom, graph.inputs)
    return any(remembered(function_of(node), partial(rescales, node)) for node in customs)


class Reversals:
    """Those that are written as a hook, which a pass shows, or with ``detach``."""

    def __init__(self) -> None:
        self.nodes: set[Node] = set()
        self._hooked = [0]  # the hooks hold this, and not the nodes, which would make a cycle
        self._detached: Tensor | None = None  # the last tensor of which a detached copy was made

    @property
    def by_hooks(self) -> int:
        """How often a hook has rescaled a gradient in one of the penalty's own passes."""
        return self._hooked[0]

    def call(self, func: Any, args: tuple, options: dict) -> Any:
        """For the functions that are ``WATCHED``."""
        if func is Tensor.register_hook and not args[0].is_leaf:
            return func(args[0], partial(_counting, self._hooked, args[1]))
        result, first = func(*args, **options), self._detached
        if func is Tensor.detach:
            self._detached = first if args[0].is_leaf else args[0]
        elif func in _SUMS and first is not None and _stands_for(first, result, args):
            (found,) = backward([result], [first], [given := _ramp(result)])
            self.nodes.update([result.grad_fn] if _is_rescaled(given, found) else [])
        return result


def _counting(count: list[int], hook: Callable[[Tensor], Any], gradient: Tensor) -> Any:
    found = hook(gradient)
    count[0] += torch.is_grad_enabled() and _is_rescaled(gradient, found)
    return found


def _stands_for(first: Tensor, result: Tensor, terms: tuple) -> bool:
    """Whether this sum of a trained term and a detached one has the value of ``first``."""
    is_mixed = {each.requires_grad for each in tensors_in(terms)} == {True, False}
    if not (is_mixed and result.requires_grad and result.shape == first.shape):
        return False
    return bool((result.detach() - first.detach()).norm() <= _SAME_RTOL * first.detach().norm())
