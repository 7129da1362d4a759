"""The loss of one batch: its value, its graph, and how it is made of known losses.

    ℓ = F(c₁, …, c_m, x)

``c_j`` is the result of the ``j``-th loss call, a scalar or one term for each label, and ``F`` is
whatever the user's code makes of those. The *sensitivity* ``∂ℓ/∂c_j`` has the shape of ``c_j``. If
``F`` is a fixed weighted sum, ``ℓ`` has a Gauss-Newton matrix and a floor in closed form.

The end of the file counts what a forward pass costs, in operations and in memory.
"""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.utils.flop_counter import flop_registry

from ..losses import LossCall, Root
from ..support.failures import our_code, users_code
from ..support.graph import Graph, backward, flattened, kind
from ..support.internals import Node, UnreadableError, output_shape, saved, view_base
from ..support.memory import available_bytes
from .batches import batch_size
from .checks import Check
from .sketch import add_folded, size_in_sketch
from .stand_ins import is_stand_in

SKIPPED = object()  # what a loss returns for a batch that training leaves out
Weigh = Callable[["BatchLoss"], float]  # gives a batch its weight in the mean over the data
WEIGHTS = Check[Weigh]("how batches weigh")
REENTRANT = "CheckpointFunctionBackward"  # the kind of node that reentrant checkpointing leaves
_MEAN = 1  # torch's number for reduction="mean"
# The peak of a measurement over the bytes of its activations, by the order of its derivatives.
_PEAKS = (1.5, 2.0, 6.0)
# Smaller results are not counted, and up to this many bytes the system is not asked what is free.
_SMALL_RESULT, _SURELY_FITS = 2**16, 2**27
_ATTENTION_MATRICES = 2  # the scores and their softmax, which no mode sees


@dataclass(eq=False, repr=False)
class BatchLoss:
    """The scalar ``value`` of the loss on batch number ``index``, with its graph."""

    value: Tensor
    calls: list[LossCall]  # the known losses that it called, in their order
    leaves: list[Tensor]  # the measured weights, at which the graph ends
    batch: Any  # as the data gave it
    index: int
    weigh: Weigh | None  # None if training skips the batch
    stops_gradients: bool = False  # a detached value flows back into the graph
    has_batch_statistics: bool = False
    own_noises: Collection[str] = ()  # the layers that would add noise to training
    keeps_dropout: bool = False  # it ran inside activation checkpointing, so it stayed on
    has_jumps: bool = False  # in its slope, which Gaussian label noise turns into curvature
    awaits_average: bool = False  # over its labels, which is left out until batches have weights
    # Gives the mean over the labels, where ``value`` has its gradient but is a constant off.
    find_mean: Callable[[], Tensor] | None = None

    @property
    def is_skipped(self) -> bool:
        return self.weigh is None

    @cached_property
    def weight(self) -> float:
        """Its weight in the mean over the data."""
        return 0.0 if self.weigh is None else self.weigh(self)

    def mean_value(self) -> Tensor:
        """The value to report, without a graph."""
        return (self.value if self.find_mean is None else self.find_mean()).detach()

    def gradient(self) -> Tensor:
        """``∇ℓ``, of shape ``(D,)``. The graph is kept."""
        if REENTRANT not in self.graph.kinds and not any(map(is_stand_in, self.leaves)):
            return flattened(backward([self.value], self.leaves), self.leaves)
        pieces = [leaf.new_zeros(size_in_sketch(leaf)) for leaf in self.leaves]
        self.each_gradient(lambda place, gradient: add_folded(pieces[place], gradient))
        return torch.cat(pieces)

    def each_gradient(self, use: Callable[[int, Tensor], object]) -> None:
        """Hand each parameter's gradient to ``use`` with its place, perhaps in several terms, and
        keep none. Unlike ``autograd.grad``, this works with reentrant checkpointing."""

        @our_code
        def hand_over(place: int, leaf: Tensor) -> None:
            gradient, leaf.grad = leaf.grad, None
            if gradient is not None:
                use(place, gradient.to_dense())

        with ExitStack() as hooks, users_code:
            for place, leaf in enumerate(self.leaves):
                leaf.grad = None
                hook = partial(hand_over, place)
                hooks.enter_context(leaf.register_post_accumulate_grad_hook(hook))
            self.value.backward(retain_graph=True)

    @cached_property
    def graph(self) -> Graph:
        return Graph([self.value.grad_fn], self.leaves)

    @cached_property
    def output_graph(self) -> Graph:
        """The part of the graph that computes the ``outputs``: the network without the loss."""
        return Graph([outputs.grad_fn for outputs in self.outputs], self.leaves)

    @property
    def is_one_call(self) -> bool:
        """Whether the value is the result of one known loss, and nothing else."""
        return len(self.calls) == 1 and self.value.grad_fn is self.calls[0].result.node

    @cached_property
    def sensitivities(self) -> list[Tensor | None]:
        """``∂ℓ/∂c_j`` for each call, or ``None`` where the value does not use its result."""
        if self.is_one_call:
            return [torch.ones_like(self.value)]
        return backward([self.value], [call.result for call in self.calls], create_graph=True)

    @cached_property
    def convex_calls(self) -> list[LossCall]:
        """The calls whose curvature in their outputs is known: the value adds them and does not
        subtract them, and only their outputs are trained. Each gets its ``scale`` here."""
        convex = []
        for call, sensitivity in zip(self.calls, self.sensitivities, strict=True):
            if sensitivity is None or not call.is_intact or not call.input.numel():
                continue
            if not (sensitivity < 0).any() and not call.has_other_inputs:
                call.set_scale(sensitivity.detach())
                convex.append(call)
        return convex

    def count_examples(self, times: Tensor) -> None:
        """From here on the ``convex_calls`` count each example so many ``times``. Their outputs
        have to keep each example's rows together."""
        for call in self.convex_calls:
            terms = call.term_weights.shape or call.term_shape
            if not terms or terms[0] % len(times):
                raise ValueError(f"The terms of {call.name} do not divide by example.")
            rows = times.to(call.scale).repeat_interleave(terms[0] // len(times))
            call.scale = call.scale * rows.view(-1, *[1] * (len(terms) - 1))

    @property
    def outputs(self) -> list[Tensor]:
        """The model's outputs that go into ``convex_calls``."""
        return [call.outputs for call in self.convex_calls]

    def roots(self) -> list[Root]:
        """For each of the ``outputs``, the root of the value's Hessian in it."""
        return [call.root(call.scale, call.outputs.detach()) for call in self.convex_calls]

    @cached_property
    def has_known_form(self) -> bool:
        """Whether the value depends on the parameters through ``convex_calls`` alone."""
        results = {call.result.node for call in self.convex_calls}
        if not results or not all(call.is_canonical for call in self.convex_calls):
            return False
        if len(results) > 1 and any(node in self.output_graph.inputs for node in results):
            return False
        return not Graph([self.value.grad_fn], self.leaves, stop=results).parameter_at

    @property
    def is_plain_sum(self) -> bool:
        """Whether the value is a fixed weighted sum of ``convex_calls``, and not, say, a root."""
        curved = (s is not None and s.requires_grad for s in self.sensitivities)
        return self.has_known_form and not any(curved)

    @property
    def has_floor(self) -> bool:
        """Whether the least that any outputs would give is known."""
        return self.has_known_form and not any(c.ideal().isnan().any() for c in self.convex_calls)

    def excess(self) -> Tensor:
        """For a plain sum, the value less the least that any outputs would give."""
        return torch.stack([(call.scale * call.excess()).sum() for call in self.convex_calls]).sum()

    def is_one_mean(self) -> bool:
        """Whether it ``is_one_call``, with ``reduction="mean"``."""
        return self.is_one_call and self.calls[0].reduction == "mean"

    def terms(self) -> float:
        """The count that the value seems to average over. That is certain if ``is_one_mean``."""
        counts = [count for count in self.divisors if not math.isnan(count)]
        return next(filter(None, counts), 0.0) if counts else float(batch_size(self.batch))

    @cached_property
    def divisors(self) -> list[float]:
        """What each sum within the value is divided by, or NaN where that is no constant."""
        if self.is_one_mean():
            return [float(self.calls[0].denominator)]
        known = {call.result.node: call for call in self.calls if call.reduction != "none"}
        try:
            sums = self._reductions(known)
            means = set(filter(_is_mean, sums))
        except UnreadableError:
            return []
        slopes = backward([self.value], [GradientEdge(node, 0) for node in sums], create_graph=True)
        counts = []
        for node, slope in zip(sums, slopes, strict=True):
            call = known.get(node)
            if call is not None and call.reduction == "mean":
                counts.append(float(call.denominator))
            elif call is None and node in means:
                counts.append(float(math.prod(output_shape(*node.next_functions[0]))))
            else:
                # An empty sum counts 0, and not the 1 to which the code may clamp its count.
                is_empty = self.terms_by_share == 0 if call is None else call.has_no_terms
                counts.append(0.0 if is_empty else _reciprocal(slope))
        return counts

    def _reductions(self, known: dict[Node, LossCall]) -> list[Node]:
        """The last operations that turn many numbers into one, with known losses first. Known
        losses further down, as under ``stack(losses).sum()``, come last."""
        found, seen, pending = [], set(), [self.value.grad_fn]
        while pending:
            node = pending.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            edges = [edge for edge in node.next_functions if edge[0] is not None]
            if node in known or any(output_shape(*edge) for edge in edges):
                found.append(node)
            else:
                pending.extend(child for child, _ in reversed(edges))
        found = [node for node in found if not output_shape(node)]
        deeper = [node for node in known if node not in found and node in self.graph.inputs]
        return [n for n in known if n in found] + [n for n in found if n not in known] + deeper

    @cached_property
    def terms_by_share(self) -> float:
        """One over the largest weight that the value gives to a term of a call with
        ``reduction="none"``. It is NaN without such calls, or if the weights are no constants."""
        pairs = zip(self.calls, self.sensitivities, strict=True)
        shares = [s for call, s in pairs if call.reduction == "none" and s is not None]
        if not shares or any(share.requires_grad for share in shares):
            return math.nan
        largest = max((share.abs().max().item() for share in shares if share.numel()), default=0)
        return 1 / largest if largest > 0 else 0.0


class AveragedLoss(BatchLoss):
    """The mean of a batch's loss over many sets of labels, in a graph of its own.

    The calls of one ``plain`` evaluation still give its weight, and a Gauss-Newton matrix for the
    trace to split off.
    """

    has_known_form = False

    def __init__(self, value: Tensor, plain: BatchLoss, has_jumps: bool) -> None:
        super().__init__(value, [], plain.leaves, plain.batch, plain.index, lambda _: plain.weight)
        self._plain, self.has_jumps = plain, has_jumps
        self.stops_gradients, self.keeps_dropout = plain.stops_gradients, plain.keeps_dropout
        self.has_batch_statistics = plain.has_batch_statistics

    @cached_property
    def convex_calls(self) -> list[LossCall]:
        return self._plain.convex_calls

    def terms(self) -> float:
        return self._plain.terms()


def _is_mean(node: Node) -> bool:
    """Some losses, such as Huber's, take their mean inside one operation."""
    is_fused = "LossBackward" in kind(node)
    return saved(node, "reduction") == _MEAN if is_fused else kind(node).startswith("MeanBackward")


def _reciprocal(slope: Tensor | None) -> float:
    """The count that a sum is divided by, from the slope of the value in that sum."""
    if slope is None or slope.requires_grad or slope.item() == 0:
        return math.nan
    return 1 / abs(slope.item())


@dataclass
class Cost:
    """What a forward pass costs, as counted by ``watching_operations(cost.add)``. torch's own
    ``FlopCounterMode`` hooks into modules, which breaks a loss that calls ``grad``."""

    flops: int = 0
    numbers: int = 1  # that the operations put out, also in frozen layers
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


class WouldNotFitError(torch.OutOfMemoryError):
    """An estimate says that the derivatives would not fit. Nothing has failed yet."""


def activation_bytes(func: Any, args: tuple, result: Tensor) -> int:
    """What one torch call adds to the activations of a forward pass. Those that checkpointing
    drops count too, as a second derivative holds them all at once."""
    first = args[0] if args and isinstance(args[0], Tensor) else None
    numbers = result.numel()
    if func is F.scaled_dot_product_attention and len(args) > 1 and not result.is_nested:
        numbers += _ATTENTION_MATRICES * math.prod(result.shape[:-1]) * args[1].shape[-2]
    elif func is F.cross_entropy and first is not None:
        numbers += first.numel()
    if numbers <= _SMALL_RESULT or (first is not None and view_base(first) is view_base(result)):
        return 0
    return numbers * result.element_size()


# Is given the bytes of a forward pass's activations so far, and raises if they are too many.
memory_guard: ContextVar[Callable[[int], None] | None] = ContextVar("memory_guard", default=None)


@contextmanager
def estimating_memory(order: int | None) -> Iterator[None]:
    """Inside, a forward pass is stopped if its derivatives, up to this ``order``, would not fit in
    memory. With ``None``, none is.

    On a CPU, Linux kills a process that takes too much, and raises no error that could be caught.
    """
    available = cache(available_bytes)

    def guard(peak: float, activations: int) -> None:
        if peak * activations > _SURELY_FITS and peak * activations > available():
            raise WouldNotFitError(f"out of memory: {available() / 2**30:,.1f} GiB are free")

    token = memory_guard.set(None if order is None else partial(guard, _PEAKS[order]))
    try:
        yield
    finally:
        memory_guard.reset(token)
