"""Notice an optimizer that steps on a gradient of its own, in which our noise is lost."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..support.nested import METADATA, tensors_in

USE_IT_INSIDE = (
    "Put NoisyOptimizer inside it, around the optimizer that takes the step, or use LabelNoise."
)
_OVERWRITING = frozenset(["copy_", "zero_", "_foreach_copy_", "_foreach_zero_"])


class OverwriteGuard(TorchFunctionMode):
    """Raises if a step reads a gradient that has replaced ours, without having read ours."""

    def __init__(self, parameters: list[Tensor], owner: str) -> None:
        super().__init__()
        self._parameters, self._owner = parameters, owner
        self._noisy = {id(p.grad): p.grad for p in parameters}
        self._was_read = False

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if not self._was_read:
            self._follow(name, args, kwargs or {})
        return func(*args, **(kwargs or {}))

    def _follow(self, name: str, args: tuple, kwargs: dict) -> None:
        if name in _OVERWRITING:
            for tensor in tensors_in(args[0]):
                self._noisy.pop(id(tensor), None)
            args = args[1:]
        given = {id(tensor) for tensor in tensors_in([args, [*kwargs.values()]])}
        # What becomes of .data cannot be followed, so any attribute of ours counts as a read.
        self._was_read = not given.isdisjoint(self._noisy)
        if self._was_read or name in METADATA:
            return
        if any(id(p.grad) in given for p in self._parameters):
            raise ValueError(
                f"{self._owner} replaces the gradient before it steps, so gradient noise would "
                f"have no effect. No weight was changed. {USE_IT_INSIDE}"
            )
