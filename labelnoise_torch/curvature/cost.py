"""What a forward pass over one batch costs, counted operation by operation."""

from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from .session import TrainingLoss


class Cost(TorchDispatchMode):
    """``numbers`` are those that the operations put out, also in frozen layers.

    torch's ``FlopCounterMode`` hooks into modules, which breaks a loss that calls ``grad``.
    """

    supports_higher_order_operators = True  # which lack the two attributes read below

    def __init__(self) -> None:
        super().__init__()
        self.flops, self.numbers = 0, 1

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if formula := flop_registry.get(getattr(func, "overloadpacket", None)):
            self.flops += formula(*args, **(kwargs or {}), out_val=result)
        if not getattr(func, "is_view", False):
            outputs = result if isinstance(result, tuple | list) else [result]
            self.numbers += sum(each.numel() for each in outputs if isinstance(each, Tensor))
        return result


def cost_of_first_batch(loss: TrainingLoss, x: Tensor) -> Cost:
    with loss.at(x) as session:
        index, batch = next(session.batches(), (0, None))
        with Cost() as cost:
            if batch is not None:
                session.evaluate(batch, index)
    return cost
