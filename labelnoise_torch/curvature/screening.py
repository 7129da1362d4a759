"""What a forward pass tells of each example's trace.

An example's share of ``tr G`` is the curvature of its loss in the outputs, times how strongly those
follow the weights. A forward pass gives the first factor, which spans many decades in a trained
classifier. The size of the layers' inputs hints at the second.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..objective import BatchLoss, PointLoss, batch_size, joined, take
from ..per_example import squared_norms
from ..support.failures import Attempt
from ..support.graph import kind
from ..support.internals import UnreadableError, saved
from ..support.nested import mapped, tensors_in
from .gauss_newton import is_network_alone, output_gradients

# How a guess is mixed from the rows of ``signs_of_trace``. Each has a share of its own, so that an
# example is drawn if it stands out in any one of them.
_MIXTURE = (0.75, 0.1, 0.15)
_INPUT_OF = {"AddmmBackward0": "mat1", "MmBackward0": "self"}
_KEPT_BYTES = 2**28  # of a loader's batches, so that it need not be read again


def difficulty(batch: BatchLoss) -> Tensor | None:
    """Two numbers for each example, of shape ``(2, examples)``.

    The first row is the trace of the loss's Hessian in the outputs, to which ``tr G`` is roughly
    proportional: ``1 − ‖p‖²`` under cross-entropy. The second is the length of its gradient there,
    which sets the size of ``tr R``. It is ``None`` if the outputs do not divide by example.
    """
    examples = batch_size(batch.batch)
    if not batch.outputs or any(len(outputs) % examples for outputs in batch.outputs):
        return None
    rows = [
        torch.stack(
            [root.weights.reshape(examples, -1).sum(1), slope.reshape(examples, -1).norm(dim=1)]
        )
        for root, slope in zip(batch.roots(), output_gradients(batch), strict=True)
    ]
    return batch.weight * torch.stack(rows).sum(0).detach().cpu().double()


def signs_of_trace(batch: BatchLoss) -> Tensor | None:
    """The ``difficulty``, and three numbers that go with an example's trace: ``(5, examples)``.

    Those are its curvature times the squared size of the last layer's input, the same for the
    model's input, and its slope if there is a remainder. It is ``None`` if an example has no trace
    of its own, as far as one pass shows.
    """
    if batch.has_batch_statistics or (found := difficulty(batch)) is None:
        return None
    if not is_network_alone(batch, batch.roots()):
        return None
    curvature, slope = found
    given = next((each for each in tensors_in(batch.batch) if each.is_floating_point()), None)
    sizes = [_sizes(each, len(curvature)) for each in (_last_input(batch), given)]
    is_curved = bool(batch.output_graph.curved_parameters(has_batch_statistics=False))
    return torch.stack([*found, *(curvature * each for each in sizes), slope * is_curved])


def _last_input(batch: BatchLoss) -> Tensor | None:
    """That of the last linear layer whose weight is measured."""
    products = (node for node in reversed(batch.output_graph.inputs) if kind(node) in _INPUT_OF)
    with Attempt(UnreadableError):
        inputs = (saved(node, _INPUT_OF[kind(node)]) for node in products)
        return next((each for each in inputs if each is not None), None)
    return None


def _sizes(tensor: Tensor | None, examples: int) -> Tensor | float:
    """The squared size of each example's rows, with 1 for a bias."""
    if tensor is None or tensor.layout != torch.strided or not tensor.dim() or not tensor.numel():
        return 1.0
    if len(tensor) % examples:
        return 1.0
    rows = tensor.detach().reshape(examples, -1).float()
    return squared_norms(rows).cpu().double().nan_to_num(0.0, 0.0) + 1


def guesses_from(signs: Tensor) -> Tensor:
    """From the ``signs_of_trace`` of some examples to guesses of their shares, which sum to 1."""
    shares = (signs[2:] / signs[2:].sum(1, keepdim=True)).nan_to_num()
    mixed = signs.new_tensor(_MIXTURE) @ shares
    return mixed / mixed.sum()


@dataclass(frozen=True)
class Screened:
    """All the examples of this rank, after a forward pass. They are numbered in their order."""

    signs: Tensor  # the ``signs_of_trace``
    weight: float  # of all batches
    sizes: dict[int, int]  # of each batch that has any weight, by its index
    example_bytes: float
    source: PointLoss  # whose data gives those batches again

    def batches_of(self, examples: Tensor, most: int) -> list[tuple[Any, Tensor]]:
        """These ascending ``examples`` in batches of up to about ``most``, each with their places
        in ``examples``. Only pieces of one shape are joined."""
        ends = torch.tensor([*self.sizes.values()], device="cpu").cumsum(0)
        cuts = torch.searchsorted(examples, ends[:-1])
        places = torch.arange(len(examples), device="cpu").tensor_split(cuts)
        wanted = dict(zip(self.sizes, zip(places, ends.tolist(), strict=True), strict=False))
        alike = defaultdict[tuple, list[tuple[Any, Tensor]]](list)
        for index, batch in self.source.batches():
            own, end = wanted.get(index, (examples[:0], 0))
            if len(own):
                piece = take(batch, examples[own] - (end - self.sizes[index]))
                alike[tuple(each.shape[1:] for each in tensors_in(piece))].append((piece, own))
        return [each for pieces in alike.values() for each in _joined_up_to(pieces, most)]


def _joined_up_to(pieces: list[tuple[Any, Tensor]], most: int) -> Iterable[tuple[Any, Tensor]]:
    groups, room = list[list[tuple[Any, Tensor]]](), 0
    for piece, places in pieces:
        for start in range(0, len(places), most):
            rows = torch.arange(start, min(start + most, len(places)), device="cpu")
            if len(rows) > room:
                groups.append([])
                room = most
            groups[-1].append((piece if len(places) <= most else take(piece, rows), places[rows]))
            room -= len(rows)
    for group in groups:
        with Attempt():
            batches, places = zip(*group, strict=True)
            group = [(joined(batches), torch.cat(places))] if len(group) > 1 else group
        yield from group


def screened(loss: PointLoss) -> Screened | None:
    """From one pass over the data. ``None`` if some batch has no ``signs_of_trace``."""
    signs, weights, sizes = list[Tensor | None](), list[float](), dict[int, int]()
    kept, size = dict[int, Any](), 0

    def note(batch: BatchLoss) -> None:
        nonlocal size
        signs.append(signs_of_trace(batch))
        weights.append(batch.weight)
        sizes[batch.index] = batch_size(batch.batch)
        size += sum(each.numel() * each.element_size() for each in tensors_in(batch.batch))
        if size <= _KEPT_BYTES and not isinstance(loss.data, list):
            # A copy, as each tensor from a loader's worker keeps a file open.
            kept[batch.index] = mapped(batch.batch, Tensor, _copy)
        else:
            kept.clear()

    loss.visit(note)
    known = [each for each in signs if each is not None]
    if not known or len(known) < len(signs) or not math.isfinite(sum(e.sum() for e in known)):
        return None
    source = loss.over([kept.get(index) for index in range(max(kept) + 1)]) if kept else loss
    return Screened(torch.cat(known, 1), sum(weights), sizes, size / sum(sizes.values()), source)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.is_leaf and tensor.requires_grad)
