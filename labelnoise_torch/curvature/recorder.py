"""The mode under which a loss is evaluated for measurement."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.overrides import TorchFunctionMode

from ..losses.family import LossCall
from ..losses.interception import as_call, is_checkpointed
from ..losses.registry import FAMILY_OF, KNOWN_LOSSES
from ..losses.targets import expected_target
from ..noise import LabelNoise

_CASTS = (Tensor.float, Tensor.half, Tensor.bfloat16)
_NEED_SUBJECT = frozenset(
    ["__get__", "__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"]
)


@dataclass(frozen=True)
class RecordedCall:
    call: LossCall
    # The result is known by its place in the graph, which outlasts `loss += penalty`.
    result: GradientEdge
    input_version: int


@dataclass
class LabelRoute:
    """How the user's code takes in label noise. It is learnt by running that code."""

    chosen_by_hand: bool = False  # it calls perturb(), so other losses stay clean
    hand_written: bool = False  # and what perturb() returns goes to no known loss


class Recorder(TorchFunctionMode):
    """Records the known losses, swaps in their expected values, and keeps derivatives right.

    Args:
        noise: The label noise to average over.
        route: Updated by ``finish``.
        stand_ins: Tensors to use in place of others, by ``id``, however the code reaches them.
        rewrites: Functions to use in place of others.
        dtype: The precision below which nothing is computed.
        widen: Whether tensors of lower precision, such as a closure's constants, are cast up.
    """

    def __init__(
        self,
        noise: LabelNoise | None,
        route: LabelRoute,
        stand_ins: dict[int, Tensor],
        rewrites: dict[Any, Callable[..., Tensor]],
        dtype: torch.dtype,
        widen: bool,
    ) -> None:
        super().__init__()
        self.recorded: list[RecordedCall] = []
        self._noise, self._route = noise, route
        self._stand_ins, self._rewrites = stand_ins, rewrites
        self._dtype, self._widen = dtype, widen
        self._chosen: list[Tensor] = []
        self._noisy_calls = 0

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if getattr(func, "__module__", None) == "torch.distributed.distributed_c10d":
            raise RuntimeError(
                f"The loss calls {name}, but ranks evaluate it at different times. "
                "Pass a loss_fn that uses its own batch alone."
            )
        # Casting the subject of a write or of an attribute would act on a copy.
        keeps_subject = (name.endswith("_") and not name.endswith("__")) or name in _NEED_SUBJECT
        if func is not Tensor.view:
            args = tuple(
                self._substitute(value, self._widen and not (keeps_subject and place == 0))
                for place, value in enumerate(args)
            )
        elif args:
            args = (self._substitute(args[0], False), *args[1:])
        options = {
            key: self._substitute(value, self._widen and key != "out")
            for key, value in (kwargs or {}).items()
        }
        if func in FAMILY_OF:
            return self._record(as_call(func, args, options))
        if func in _CASTS:
            return args[0].to(self._dtype)
        if func in self._rewrites and not is_checkpointed():
            func = self._rewrites[func]
        return func(*args, **options)

    def _substitute(self, value: Any, widen: bool) -> Any:
        if isinstance(value, Tensor):
            value = self._stand_ins.get(id(value), value)
            return value.to(self._dtype) if widen and value.is_floating_point() else value
        if type(value) in (list, tuple):
            return type(value)(self._substitute(item, widen) for item in value)
        if isinstance(value, torch.dtype) and value.is_floating_point:
            return torch.promote_types(value, self._dtype)
        return value

    def perturb(self, target: Tensor, classes: int | None) -> Tensor:
        """Stands in for ``NoisyOptimizer.perturb``: it marks the target that is to be noisy."""
        if self._noise is None:
            return target
        if self._route.hand_written:
            self._noisy_calls += 1
            return expected_target(target, classes, self._noise)
        self._chosen.append(target.clone(memory_format=torch.contiguous_format))
        return self._chosen[-1]

    def _record(self, call: LossCall) -> Tensor:
        if not (torch.is_grad_enabled() and call.input.requires_grad):
            return call.expected()
        base = call.target if call.target._base is None else call.target._base
        is_chosen = not self._route.chosen_by_hand or any(base is t for t in self._chosen)
        if is_chosen and getattr(self._noise, call.level_name, None):
            if is_checkpointed():
                raise RuntimeError(
                    "The loss is computed inside activation checkpointing, which would recompute "
                    "it on the clean labels. Compute the loss outside the checkpointed part."
                )
            call.noise = self._noise
            self._noisy_calls += 1
        result = call.expected()
        edge = GradientEdge(result.grad_fn, result.output_nr)  # type: ignore[arg-type]
        self.recorded.append(RecordedCall(call, edge, call.input._version))
        return result

    def finish(self) -> bool:
        """Whether this evaluation stands. If not, the route has been corrected for the next."""
        if self._noise is None:
            return True
        if self._chosen and not self._route.chosen_by_hand:
            self._route.chosen_by_hand = True
            return False
        if self._chosen and not self._noisy_calls:
            self._route.hand_written = True
            return False
        if not self._noisy_calls:
            found = ", ".join({each.call.function.__name__ for each in self.recorded})
            raise ValueError(
                f"{self._noise} does not apply to this loss, which calls "
                f"{found or 'none of ' + KNOWN_LOSSES}. Use std= with mse_loss and flip= with the "
                "cross-entropies, or write the expected loss yourself and give no label noise."
            )
        return True
