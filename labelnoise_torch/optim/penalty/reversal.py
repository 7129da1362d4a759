"""Find the places that leave a value as it is, and reverse or rescale its gradient.

The penalty's gradient crosses such a place in part once and in part twice, so before it the sum is
the gradient of nothing. One is written as an ``autograd.Function``, a hook, or with ``detach``.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...losses import widened
from ...support.graph import Graph, backward, kind
from ...support.internals import Node, function_of, unit_gradients
from ...support.nested import METADATA, tensors_in
from .guards import is_custom

_DETACHING = (Tensor.detach, Tensor.data.__get__)  # type: ignore[attr-defined]
_SUMS = frozenset([Tensor.add, Tensor.add_, Tensor.sub, Tensor.sub_, torch.add, torch.sub])
_ARITHMETIC = frozenset([*_DETACHING, *_SUMS, Tensor.mul, Tensor.neg, torch.mul, torch.neg])
_COPYING = METADATA | {"view_as", "view", "clone", "contiguous", "detach", "new_tensor"}
_LONGEST_TRICK = 6  # in arithmetic operations


def _is_close(one: Tensor, other: Tensor, rtol: float) -> bool:
    one, other = (widened(each.detach().to_dense()) for each in (one, other))
    return one.shape == other.shape and bool((one - other).norm() <= rtol * other.norm())


def _rtol(like: Tensor) -> float:
    return max(4 * torch.finfo(like.dtype).eps, 1e-5)


def _is_rescaled(given: Any, found: Any) -> bool:
    """Whether ``found`` is ``given`` times one number other than 1."""
    if not (isinstance(found, Tensor) and isinstance(given, Tensor) and found.shape == given.shape):
        return False
    wide, rtol = widened(given.detach().to_dense()), _rtol(given)
    factor = (found.detach().to_dense() * wide).sum() / wide.square().sum()
    return _is_close(factor * wide, found, rtol) and abs(factor.item() - 1) > rtol


def _ramp(like: Tensor) -> Tensor:
    return torch.linspace(1, 2, like.numel(), device=like.device).to(like).view(like.shape)


def _has_history(value: Any) -> bool:
    return isinstance(value, Tensor) and value.grad_fn is not None and value.is_floating_point()


class Reversals:
    """Is told of every torch call of a penalised step."""

    def __init__(self) -> None:
        self._tricks: set[Node] = set()
        self._rescalings = [0]  # by hooks, which hold this: holding nodes would make a cycle
        self._recent: deque[tuple[Any, Tensor]] = deque(maxlen=_LONGEST_TRICK)
        self._changed: set[Node] = set()  # whose results a custom forward has computed with

    def call(self, func: Any, args: tuple, options: dict) -> Any:
        if func is Tensor.register_hook and _has_history(args[0]):
            return func(args[0], partial(_counting, self._rescalings, args[1]))
        result = func(*args, **options)
        if not torch.is_grad_enabled():
            is_copy = func is Tensor.mul and isinstance(args[1], int | float) and args[1] == 1
            if not is_copy and getattr(func, "__name__", "") not in _COPYING:
                self._changed.update(each.grad_fn for each in tensors_in(args))
        elif func in _ARITHMETIC:
            if func in _SUMS and any(earlier in _DETACHING for earlier, _ in self._recent):
                self._look_for_a_trick(result, args)
            self._recent.extend((func, each) for each in filter(_has_history, args))
        return result

    def _look_for_a_trick(self, result: Tensor, terms: tuple) -> None:
        """A sum of a trained term and a detached one, with the value of an earlier tensor."""
        if not _has_history(result) or all(each.requires_grad for each in tensors_in(terms)):
            return
        for _, earlier in self._recent:
            if earlier is not result and _is_close(result, earlier, _rtol(result)):
                (found,) = backward([result], [earlier], [given := _ramp(result)])
                self._tricks.update([result.grad_fn] if _is_rescaled(given, found) else [])

    @contextmanager
    def watching(self, graph: Graph) -> Iterator[None]:
        """Around a backward pass that creates a graph, which shows what the hooks do."""
        self._rescalings[0] = 0

        def compare(found: tuple, given: tuple) -> None:
            self._rescalings[0] += any(map(_is_rescaled, given, found))

        with ExitStack() as hooks:
            for node in graph.inputs:
                if kind(node) == "BackwardHookFunctionBackward":  # of a module's hook
                    hooks.enter_context(node.register_hook(compare))
            yield

    def lie_in(self, graph: Graph, remembered: Callable[[Hashable, Any], bool]) -> bool:
        """Once that pass is over."""

        @torch.no_grad()
        def reverses(node: Node) -> bool:
            if not self._changed.isdisjoint(filter(None, graph.inputs[node])):
                return False
            given = list(map(_ramp, unit_gradients(node)))
            found = tensors_in(node.apply(*(each.clone() for each in given)))
            return any(map(_is_rescaled, given, found))

        if self._rescalings[0] or not self._tricks.isdisjoint(graph.inputs):
            return True
        customs = filter(is_custom, graph.inputs)
        return any(remembered(function_of(node), partial(reverses, node)) for node in customs)


def _counting(count: list[int], hook: Callable[[Tensor], Any], gradient: Tensor) -> Any:
    found = hook(gradient)
    count[0] += torch.is_grad_enabled() and found is not gradient and _is_rescaled(gradient, found)
    return found
