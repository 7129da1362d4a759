"""Notice when a value that was cut off from the graph flows back into it."""

from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from ..support.nested import tensors_in, value_sources

_DETACHING = frozenset([Tensor.detach, torch.detach, Tensor.data.__get__])  # type: ignore[attr-defined]
_DETACHING_IN_PLACE = frozenset([Tensor.detach_, torch.detach_])


class StopGradients:
    """``are_used`` once a detached value has entered an operation that autograd follows.

    A detached value that is only logged does not count, nor does an index or a mask made from one.
    """

    def __init__(self) -> None:
        self.are_used = False
        self._detached: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def follow(self, func: Any, args: tuple, options: dict, result: Any) -> None:
        if func in _DETACHING_IN_PLACE:
            self._detached[id(result)] = result
        elif func is F.gumbel_softmax and options["hard"] and result.requires_grad:
            self.are_used = True  # it detaches inside, where no mode sees it
        detaches = func in _DETACHING or not torch.is_grad_enabled()
        if self.are_used or not (detaches or self._detached):
            return
        name = getattr(func, "__name__", "")
        if any(
            detaches if source.requires_grad else self._detached.get(id(source)) is source
            for source in value_sources(name, args, options)
        ):
            for output in tensors_in(args[0] if name == "__setitem__" else result):
                if output.requires_grad:
                    self.are_used |= not detaches
                elif output.is_floating_point():
                    self._detached[id(output)] = output
