"""What a forward pass costs, counted operation by operation."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.utils.flop_counter import flop_registry

from ..support.internals import OperationWatcher

if TYPE_CHECKING:
    from .point_loss import PointLoss


@dataclass
class Cost:
    """``numbers`` are those that the operations put out, also in frozen layers."""

    flops: int = 0
    numbers: int = 1
    operations: int = 0

    def add(self, operation: Any, args: tuple, kwargs: dict, result: Any) -> None:
        # Higher-order operators lack both attributes.
        if formula := flop_registry.get(getattr(operation, "overloadpacket", None)):
            self.flops += formula(*args, **kwargs, out_val=result)
        self.operations += 1
        self.add_numbers(operation, args, kwargs, result)

    def add_numbers(self, operation: Any, args: tuple, kwargs: dict, result: Any) -> None:
        if not getattr(operation, "is_view", False):
            outputs = result if isinstance(result, tuple | list) else [result]
            self.numbers += sum(each.numel() for each in outputs if isinstance(each, Tensor))


def cost_of_first_batch(loss: "PointLoss") -> Cost:
    """torch's ``FlopCounterMode`` hooks into modules, which breaks a loss that calls ``grad``."""
    if loss.checks.cost is None:
        cost = Cost()
        index, batch = next(loss.batches(), (0, None))
        if batch is not None:
            with OperationWatcher(cost.add):
                loss.evaluate(batch, index)
        loss.checks.cost = cost
    return loss.checks.cost
