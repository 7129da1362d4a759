"""The mode under which a loss is evaluated for measurement."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..losses.family import LossCall
from ..losses.interception import as_call
from ..losses.registry import FAMILY_OF, KNOWN_LOSSES
from ..losses.targets import expected_target
from ..noise import LabelNoise
from ..support.internals import is_checkpointed, view_base
from .dropout import WITHOUT_DROPOUT
from .elementary import HIGHER_ORDER, SECOND_ORDER
from .findings import Findings
from .stop_gradients import StopGradients

# By name, as autograd.functional and torch.func reach these too. The last starts forward mode.
_DIFFERENTIATING = frozenset(["grad", "backward", "_make_dual"])
_CASTS = (Tensor.float, Tensor.half, Tensor.bfloat16)
_NEED_SUBJECT = frozenset(
    ["__get__", "__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"]
)


class Recorder(TorchFunctionMode):
    """Records the known losses, swaps in their expected values, and keeps derivatives right.

    Args:
        noise: The label noise to average over.
        findings: Updated by ``finish``.
        stand_ins: Tensors to use in place of others, by ``id``, however the code reaches them.
        dtype: The precision below which nothing is computed.
        widen: Whether tensors of lower precision, such as a closure's constants, are cast up.
        higher_order: Whether derivatives beyond one plain second derivative will be taken.
    """

    def __init__(
        self,
        noise: LabelNoise | None,
        findings: Findings,
        stand_ins: dict[int, Tensor],
        dtype: torch.dtype,
        widen: bool,
        higher_order: bool,
    ) -> None:
        super().__init__()
        self.calls: list[LossCall] = []
        self.stop_gradients, self.has_batch_statistics = StopGradients(), False
        self._noise, self._findings, self._stand_ins = noise, findings, stand_ins
        self._dtype, self._widen, self._higher_order = dtype, widen, higher_order
        self._rewrites = HIGHER_ORDER if higher_order or findings.differentiates else SECOND_ORDER
        self._chosen: list[Tensor] = []
        self._noisy_calls, self._differentiates = 0, False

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
            for key, value in (kwargs or {}).items()
        }
        if name in _DIFFERENTIATING:
            self._differentiates = True
        elif "batch_norm" in name or "instance_norm" in name:
            self.has_batch_statistics |= func is not F.batch_norm or options["training"]
        result = self._call(func, args, options)
        if not self._higher_order:
            self.stop_gradients.follow(func, args, options, result)
        return result

    def _call(self, func: Any, args: tuple, options: dict) -> Any:
        if func in FAMILY_OF:
            return self._record(as_call(func, args, options))
        if func in _CASTS:
            return args[0].to(self._dtype)
        rewrite = self._rewrites.get(func) or WITHOUT_DROPOUT.get(func)
        if rewrite is not None and not is_checkpointed():
            func = rewrite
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
        if self._findings.perturbs_by_hand:
            self._noisy_calls += 1
            return expected_target(target, classes, self._noise)
        self._chosen.append(target.clone(memory_format=torch.contiguous_format))
        return self._chosen[-1]

    def _record(self, call: LossCall) -> Tensor:
        if not (torch.is_grad_enabled() and call.input.requires_grad):
            return call.expected()
        base = view_base(call.target)
        is_chosen = not self._findings.calls_perturb or any(base is t for t in self._chosen)
        if is_chosen and getattr(self._noise, call.level_name, None):
            if is_checkpointed():
                raise RuntimeError(
                    "The loss is computed inside activation checkpointing, which would recompute "
                    "it on the clean labels. Compute the loss outside the checkpointed part."
                )
            call.noise = self._noise
            self._noisy_calls += 1
        result = call.expected()
        if call.reduction == "mean" and call.has_no_terms:
            result = call.input.flatten()[:0].sum()  # and not 0 / 0: other terms may still count
        call.record(result)
        self.calls.append(call)
        return result

    def finish(self) -> bool:
        """Whether this evaluation stands. If not, the findings are corrected for the next."""
        if self._differentiates and self._rewrites is SECOND_ORDER:
            # The Hessian of such a loss holds third derivatives of the model.
            self._findings.differentiates = True
            return False
        if self._noise is None:
            return True
        if self._chosen and not self._findings.calls_perturb:
            self._findings.calls_perturb = True
            return False
        if self._chosen and not self._noisy_calls:
            self._findings.perturbs_by_hand = True
            return False
        if not self._noisy_calls:
            found = ", ".join({call.function.__name__ for call in self.calls})
            raise ValueError(
                f"{self._noise} does not apply to this loss, which calls "
                f"{found or 'none of ' + KNOWN_LOSSES}. Use std= with mse_loss and flip= with the "
                "cross-entropies, or write the expected loss yourself and give no label noise."
            )
        return True
