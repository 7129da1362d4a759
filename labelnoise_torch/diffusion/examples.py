"""How many examples a batch has, in the unit of ``batch_size``."""

import torch

from ..objective import BatchLoss, PointLoss, batch_size, take
from ..support.memory import raise_if_out_of_memory


def taken_twice(loss: PointLoss, batch: BatchLoss) -> BatchLoss:
    """The loss on every example twice over, if the batch has them along its first dimension."""
    examples = torch.arange(batch_size(batch.batch), device="cpu").repeat(2)
    return loss.evaluate(take(batch.batch, examples), batch.index)


def examples_in(loss: PointLoss, batch: BatchLoss) -> int:
    """The labels, for a loss on classes. For any other it is the length of the batch, whatever
    shape the outputs have been given, provided that they grow with it."""
    rows = batch_size(batch.batch)
    if not batch.convex_calls:
        return rows
    call = batch.convex_calls[0]
    if (labels := call.class_labels) is not None:
        return labels
    if len(call.outputs) == rows:
        return rows
    try:
        doubled = taken_twice(loss, batch).convex_calls[0].outputs.numel()
    except Exception as error:  # its first dimension is something else
        raise_if_out_of_memory(error)
        doubled = 0
    return rows if doubled == 2 * call.outputs.numel() else len(call.outputs)
