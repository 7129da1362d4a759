"""DDP and FSDP2 on a penalised step, whose first backward pass is none that they should act on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from ...support.internals import gathered_stand_ins, postpone_first_reduction
from ...support.validation import base_named


class Parallel:
    """Knows the wrappers whose forward pass has run."""

    def __init__(self) -> None:
        self._sharded: dict[Any, None] = {}  # in order, as all ranks must gather alike
        self._replicated: set[nn.Module] = set()

    def enter(self, stack: ExitStack) -> None:
        stack.enter_context(register_module_forward_pre_hook(self._note))

    def _note(self, module: nn.Module, _: Any) -> None:
        if base_named(module, "FSDPModule"):
            self._sharded[module] = None
        elif isinstance(module, nn.parallel.DistributedDataParallel):
            self._replicated.add(module)

    def leaves(self, parameters: list[Tensor]) -> list[Tensor]:
        """What stands for each parameter in the graph."""
        stand_ins = {key: p for each in self._sharded for key, p in gathered_stand_ins(each)}
        return [stand_ins.get(id(p), p) for p in parameters] if stand_ins else parameters

    def gather(self) -> None:
        """FSDP2 frees the weights after a pass, and knows nothing of the graph that this made."""
        for module in self._sharded:
            module.unshard()

    @contextmanager
    def extra_pass(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module in self._replicated:
                postpone_first_reduction(module, stack)
            yield
        self.gather()
