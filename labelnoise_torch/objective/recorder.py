"""The mode under which a loss is evaluated for measurement."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..losses import FAMILY_OF, LossCall, all_options, as_call
from ..support.elementary import HIGHER_ORDER, SECOND_ORDER
from ..support.internals import is_checkpointed
from ..support.kernels import SETTING_FOR
from ..support.nested import tensors_in
from .checks import CheckCache
from .dropout import WITHOUT_DROPOUT, would_drop
from .forecast import GraphSize
from .labels import Labels
from .stop_gradients import StopGradients

DROPOUT, BATCH_NORM = "dropout", "batch norm"

# By name, as autograd.functional and torch.func reach these too. The last starts forward mode.
_DIFFERENTIATING = frozenset(["grad", "backward", "_make_dual"])
_CASTS = (Tensor.float, Tensor.half, Tensor.bfloat16)
_NEED_SUBJECT = frozenset(
    ["__get__", "__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"]
)
# Through these, code can write to a weight behind autograd's back.
_UNTRACKING = frozenset([Tensor.detach, torch.detach, Tensor.data.__get__, Tensor.data.__set__])  # type: ignore[attr-defined]
_NO_WRITES = frozenset(["__get__", "__set__", "requires_grad_", "detach_", "share_memory_"])


def _is_weight(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and value.is_leaf


class Recorder(TorchFunctionMode):
    """Records the known losses, hands them to ``labels``, and keeps derivatives right.

    Args:
        labels: Evaluates the known losses. With ``None`` they are not looked at.
        index: The number of the batch.
        checks: Updated by ``finish``.
        stand_ins: Tensors to use in place of others, by ``id``, however the code reaches them.
        dtype: The precision below which nothing is computed.
        before_writing: Called before the code gets a chance to write to a weight.
        widen: Whether tensors of lower precision, such as a closure's constants, are cast up.
        higher_order: Whether derivatives beyond one plain second derivative will be taken.
        stop_gradients: Those of an evaluation that this is a part of.
    """

    def __init__(
        self,
        labels: Labels | None,
        index: int,
        checks: CheckCache,
        stand_ins: dict[int, Tensor],
        dtype: torch.dtype,
        before_writing: Callable[[], None],
        widen: bool,
        higher_order: bool,
        stop_gradients: StopGradients | None = None,
    ) -> None:
        super().__init__()
        self.calls: list[LossCall] = []
        self.own_noises: set[str] = set()
        self.stop_gradients, self.has_batch_statistics = stop_gradients or StopGradients(), False
        self._labels, self._index, self._before_writing = labels, index, before_writing
        self._checks, self._stand_ins = checks, stand_ins
        self._dtype, self._widen, self._higher_order = dtype, widen, higher_order
        self._rewrites = HIGHER_ORDER if higher_order or checks.differentiates else SECOND_ORDER
        self._differentiates, self._size = False, GraphSize()
        # The function of a CustomLoss is the user's code too. A call keeps this, so it must not
        # lead back to the calls, or only the garbage collector would free their graphs.
        settings = (
            checks,
            stand_ins,
            dtype,
            before_writing,
            widen,
            higher_order,
            self.stop_gradients,
        )
        self._inside_a_loss = partial(Recorder, None, index, *settings)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if getattr(func, "__module__", None) == "torch.distributed.distributed_c10d":
            raise RuntimeError(
                f"The loss calls {name}, but ranks evaluate it at different times. "
                "Pass a loss_fn that uses its own batch alone."
            )
        # A derivative in a widened copy would be one in a tensor that the graph has never seen.
        widen = self._widen and name not in _DIFFERENTIATING
        # Casting the subject of a write or of an attribute would act on a copy.
        keeps_subject = (name.endswith("_") and not name.endswith("__")) or name in _NEED_SUBJECT
        if func is not Tensor.view:
            args = tuple(
                self._substitute(value, widen and not (keeps_subject and place == 0))
                for place, value in enumerate(args)
            )
        elif args:
            args = (self._substitute(args[0], False), *args[1:])
        options = {
            key: self._substitute(value, widen and key != "out")
            for key, value in all_options(func, kwargs).items()
        }
        is_untracked = not torch.is_grad_enabled()
        may_write = is_untracked or func in _UNTRACKING or options.get("max_norm") is not None
        if may_write and any(map(_is_weight, tensors_in(args))):
            self._before_writing()
            if is_untracked and keeps_subject and name not in _NO_WRITES and _is_weight(args[0]):
                # As a layer does that clamps its weight. Other graphs of this point stay valid.
                self._checks.writes_weights = True
                func(args[0].data, *args[1:], **options)
                return None if name == "__setitem__" else args[0]
        if name in _DIFFERENTIATING:
            self._differentiates = True
        elif "batch_norm" in name or "instance_norm" in name:
            self.has_batch_statistics |= func is not F.batch_norm or options["training"]
            if func is F.batch_norm and options["training"]:
                self.own_noises.add(BATCH_NORM)
        elif func in WITHOUT_DROPOUT and would_drop(args, options):
            self.own_noises.add(DROPOUT)
        result = self._call(func, args, options)
        self._size.follow(func, args, result)
        if not self._higher_order:
            self.stop_gradients.follow(func, args, options, result)
        return result

    def _call(self, func: Any, args: tuple, options: dict) -> Any:
        if self._labels is None:
            return self._plain(func, args, options)
        if func in FAMILY_OF:
            return self._record(as_call(func, args, options))
        result = self._plain(func, args, options)
        self._labels.follow(func, args, options, result)
        return result

    def _plain(self, func: Any, args: tuple, options: dict) -> Any:
        if func in _CASTS:
            return args[0].to(self._dtype)
        rewrite = self._rewrites.get(func) or WITHOUT_DROPOUT.get(func)
        if (rewrite is None and func not in SETTING_FOR) or is_checkpointed():
            return func(*args, **options)
        with SETTING_FOR.get(func, nullcontext)():
            return (rewrite or func)(*args, **options)

    def _substitute(self, value: Any, widen: bool) -> Any:
        if isinstance(value, Tensor):
            value = self._stand_ins.get(id(value), value)
            return value.to(self._dtype) if widen and value.is_floating_point() else value
        if type(value) is tuple or isinstance(value, list):
            items = [self._substitute(item, widen) for item in value]
            return tuple(items) if type(value) is tuple else items
        if isinstance(value, torch.dtype) and value.is_floating_point:
            return torch.promote_types(value, self._dtype)
        return value

    def _record(self, call: LossCall) -> Tensor:
        assert self._labels is not None
        call.memory = self._checks.memories.setdefault((len(self.calls), call.name), {})
        call.batch_index, call.context = self._index, self._inside_a_loss
        if not call.is_trained_on:
            return call.expected()
        call.record(result := self._labels.loss(call))
        self.calls.append(call)
        return result

    def finish(self) -> bool:
        """Whether this evaluation stands. If not, the checks are corrected for the next."""
        if self._differentiates and self._rewrites is SECOND_ORDER:
            # The Hessian of such a loss holds third derivatives of the model.
            self._checks.differentiates = True
            return False
        return self._labels is None or self._labels.finish()
