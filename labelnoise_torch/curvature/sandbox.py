"""Run a model at other parameter values, and leave it exactly as it was."""

import functools
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

_REDUCED_PRECISION = ("tf32", "bf16")


class Sandbox:
    """A model and the layout of its trainable parameters in one flat vector.

    ``others`` are modules that the loss may reach too, and that get the same protection.
    """

    def __init__(self, model: nn.Module, others: Sequence[nn.Module] = ()) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"model must be a torch.nn.Module, got {type(model).__name__}. "
                "For a plain function, use Objective.from_function(f, x)."
            )
        trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        if not trainable:
            raise ValueError("model has no trainable parameters. Set requires_grad on some.")
        self.names = [name.replace("_orig_mod.", "") for name in trainable]
        self.parameters = list(trainable.values())
        self.sizes = [p.numel() for p in self.parameters]
        self._modules = list(dict.fromkeys(m for root in (model, *others) for m in root.modules()))
        self._slots = [dict(module._parameters) for module in self._modules]
        refuse_unmeasurable(model)

    @property
    def dtype(self) -> torch.dtype:
        """The precision of measurements: that of the parameters, and float32 at least."""
        dtypes = {p.dtype for p in self.parameters}
        return functools.reduce(torch.promote_types, dtypes, torch.float32)

    @property
    def device(self) -> torch.device:
        return self.parameters[0].device

    def point(self) -> Tensor:
        return torch.cat([p.detach().reshape(-1) for p in self.parameters]).to(self.dtype)

    def split(self, x: Tensor) -> list[Tensor]:
        pairs = zip(x.split_with_sizes(self.sizes), self.parameters, strict=True)
        return [piece if p.dim() == 1 else piece.view(p.shape) for piece, p in pairs]

    @contextmanager
    def holding(self, values: Sequence[Tensor]) -> Iterator[dict[int, Tensor]]:
        """Inside, the model is in eval mode, with ``values`` for parameters and cloned buffers.

        Yields the replacement of each parameter by its ``id``.
        """
        stand_ins = {id(p): value for p, value in zip(self.parameters, values, strict=True)}
        dtype = values[0].dtype

        def replacement(tensor: Tensor | None) -> Tensor | None:
            if tensor is None:
                return None
            if id(tensor) not in stand_ins:
                kind = dtype if tensor.is_floating_point() else tensor.dtype
                # Frozen weights are copied too: a moving-average teacher is updated in place.
                stand_ins[id(tensor)] = tensor.detach().to(kind, copy=True)
            return stand_ins[id(tensor)]

        self._refuse_stale()
        # Layers also write plain attributes (weight_norm, recurrent layers), so all are restored.
        saved = [dict(vars(module)) for module in self._modules]
        try:
            for module, slots in zip(self._modules, self._slots, strict=True):
                vars(module).update(
                    training=False,
                    _parameters={name: replacement(p) for name, p in slots.items()},
                    _buffers={name: replacement(b) for name, b in module._buffers.items()},
                    _non_persistent_buffers_set=set(module._non_persistent_buffers_set),
                )
            with self._differentiable_kernels():
                yield stand_ins
        finally:
            for module, attributes in zip(self._modules, saved, strict=True):
                vars(module).clear()
                vars(module).update(attributes)

    def _refuse_stale(self) -> None:
        for module, slots in zip(self._modules, self._slots, strict=True):
            for name, value in module._parameters.items():
                if isinstance(value, nn.Parameter) and value is not slots.get(name):
                    raise RuntimeError(
                        f"The parameter {name!r} of a {type(module).__name__} was replaced after "
                        "the Objective was made. Make a new Objective."
                    )

    @contextmanager
    def _differentiable_kernels(self) -> Iterator[None]:
        backends = torch.backends
        with ExitStack() as stack:

            def override(owner: Any, name: str, value: Any) -> None:
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)

            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            if torch.is_autocast_enabled(self.device.type):
                stack.enter_context(torch.autocast(self.device.type, enabled=False))
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            kernels: list[Any] = [backends.mkldnn.matmul, backends.mkldnn.conv]  # type: ignore[attr-defined]
            if self.device.type == "cuda":
                kernels = [backends.cuda.matmul, backends.cudnn.conv]  # type: ignore[attr-defined]
                if any(isinstance(module, nn.RNNBase) for module in self._modules):
                    override(backends.cudnn, "enabled", False)
            for kernel in kernels:
                if kernel.fp32_precision in _REDUCED_PRECISION:
                    override(kernel, "fp32_precision", "ieee")
            yield


def refuse_unmeasurable(model: nn.Module) -> None:
    """Raise for a model whose parameters cannot be laid out in one real vector."""
    parameters = list(model.parameters())
    if any(hasattr(p, "device_mesh") or hasattr(p, "_fsdp_flattened") for p in parameters):
        raise ValueError(
            "Curvature cannot be measured on sharded parameters. Train with DDP, or load a "
            "checkpoint into an unsharded model and measure that."
        )
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise TypeError(
            "model holds TorchScript, which hides its operations. Pass the eager model."
        )
    if any(p.is_complex() for p in parameters):
        raise TypeError("model has complex parameters. Store them as pairs of reals.")
    devices = {str(p.device) for p in parameters if p.requires_grad}
    if len(devices) > 1:
        raise ValueError(f"model is spread over {sorted(devices)}. Move it to one device.")
