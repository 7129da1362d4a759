"""Find the sites of a graph: the operations at which weights meet the data.

The rules read the autograd graph, not the modules. So they hold for any layer that is built from
these operations: attention, Hugging Face's ``Conv1D``, a norm or a class token written by hand.
They rest on private fields of the graph, so each is checked against autograd before it is used.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..objective import Check, CheckCache
from ..support.failures import Attempt
from ..support.graph import BATCH_NORMS, SELECTING, Graph, backward, kind, kinds, members
from ..support.internals import Node, UnreadableError, output_shape, saved
from ..support.memory import raise_if_out_of_memory
from ..support.randomness import generator_for, signs
from ..support.rounding import SAME_DERIVATIVE
from .factors import Broadcast, Kernel, Layout, Matrix, Table, Use, Weight

_RULE = Check[bool]("a per-example rule agrees with autograd")
_LARGEST_DENSE_COPY = 2**24  # numbers of a sparse input that may be written out: 64 MiB
_LOOKING_UP = kinds("Embedding Index IndexSelect")  # as in a table of positions
_PICKING = SELECTING | _LOOKING_UP


@dataclass(frozen=True)
class Rule:
    """For input number ``slot`` of a node: the ``axes`` of the output along which that weight is
    shared, and how to ``make`` its use once the layout of the examples is known."""

    slot: int
    axes: Collection[int]
    make: Callable[[Layout], Use]


@dataclass(frozen=True)
class Site:
    """A node with the rules for its weights, and the layouts that its output could have."""

    node: Node
    rules: list[Rule]
    layouts: list[Layout]
    may_be_shared: bool  # no input is known to hold examples, so its output may hold none either


def find_sites(
    graph: Graph, examples: int, rejected: Collection[Node] = ()
) -> tuple[list[Site], set[int]]:
    """The sites, of which the ``rejected`` nodes are none, and the parameters to pool.

    A node is *shared* if it is computed from parameters without meeting the examples. A parameter
    has to be pooled if some path from it to the outputs passes no site.
    """
    sites, shared, pooled = [], set[Node](), 0
    for node, inputs in graph.inputs.items():
        slots = [slot for slot, child in enumerate(inputs) if child in shared]
        has_only_shared = len(slots) == sum(child is not None for child in inputs)
        site = None
        if slots and node not in rejected:
            site = _site(node, slots, examples, has_only_shared)
        if site is not None:
            sites.append(site)
            slots = [slot for slot in slots if all(slot != rule.slot for rule in site.rules)]
        elif has_only_shared:
            shared.add(node)
            continue
        for slot in slots:
            pooled |= graph.below[inputs[slot]]
    for root in shared.intersection(graph.roots):
        pooled |= graph.below[root]
    return sites, set(members(pooled))


def sole_parameter(graph: Graph, use: Use) -> int | None:
    """The parameter whose entries this weight holds, each once, if that has no other use."""
    node: Node = use.source.node
    may_repeat = False
    while graph.uses[node] == 1 and kind(node) in _PICKING:
        may_repeat |= kind(node) in _LOOKING_UP
        node = graph.inputs[node][0]
    if graph.uses[node] != 1 or node not in graph.parameter_at:
        return None
    if may_repeat:
        ones = node.variable.new_ones(use.shape)
        (counts,) = backward([use.source], [node.variable], [ones])
        if counts is None or (counts.to_dense() == 1).count_nonzero() != ones.numel():
            return None
    return graph.parameter_at[node]


def _site(node: Node, slots: list[int], examples: int, may_be_shared: bool) -> Site | None:
    rules = [rule for slot in slots if (rule := _rule(node, slot)) is not None]
    fitting = [
        (rule, layouts)
        for rule in rules
        if (layouts := list(_layouts(output_shape(node), rule.axes, examples)))
    ]
    if not fitting:
        return None
    layouts = fitting[0][1]
    rules = [rule for rule, own in fitting if set(layouts) <= set(own)]
    return Site(node, rules, layouts, may_be_shared)


def _layouts(shape: tuple[int, ...], axes: Collection[int], examples: int) -> Iterator[Layout]:
    """The places where the examples could be, likeliest first. A backward pass decides."""
    if 0 in axes and shape[0] % examples == 0:
        yield Layout(examples)
        if shape[0] > examples > 1:
            yield Layout(examples, interleaved=True)
    if 1 in axes and len(shape) > 2 and shape[1] == examples:
        yield Layout(examples, axis=1)


# The rule for each operation


def _rule(node: Node, slot: int) -> Rule | None:
    name = kind(node)
    if name == "AddmmBackward0" and saved(node, "alpha") == saved(node, "beta") == 1 and slot != 1:
        return _matrix(node, slot, "mat1") if slot else _broadcast(node, slot)
    if name in ("MmBackward0", "MvBackward0") and slot == 1:
        return _matrix(node, slot, "self")
    if name == "ConvolutionBackward0" and slot == 1:
        return Rule(slot, [0], partial(Kernel, node, slot))
    if name == "ConvolutionBackward0" and slot == 2:
        return _broadcast(node, slot, by_channel=True)
    if name == "EmbeddingBackward0" and not saved(node, "scale_grad_by_freq"):
        return Rule(slot, range(len(output_shape(node)) - 1), partial(Table, node, slot))
    is_norm = name in BATCH_NORMS or name in (
        "NativeLayerNormBackward0",
        "NativeGroupNormBackward0",
    )
    if is_norm and slot:
        find_input = partial(_standardised, node) if slot == 1 else None
        is_training = name in BATCH_NORMS and saved(node, "training")
        return _broadcast(node, slot, find_input, "Layer" not in name, is_training)
    if name in ("AddBackward0", "SubBackward0"):
        sign = -1 if name == "SubBackward0" else 1
        return _broadcast(node, slot, (lambda: sign * saved(node, "alpha")) if slot else None)
    if name == "MulBackward0":
        return _broadcast(node, slot, partial(saved, node, "self" if slot else "other"))
    if name == "ExpandBackward0":
        return _broadcast(node, slot)
    return None


def _matrix(node: Node, slot: int, input_name: str) -> Rule:
    def make(layout: Layout) -> Use:
        input = saved(node, input_name)
        if input.layout != torch.strided and input.numel() > _LARGEST_DENSE_COPY:
            raise NotImplementedError("A large sparse input has no rule.")
        return Matrix(node, slot, layout, input)

    return Rule(slot, [0], make)


def _broadcast(
    node: Node,
    slot: int,
    find_input: Callable[[], Tensor | float] | None = None,
    by_channel: bool = False,
    variant: bool | None = None,
) -> Rule:
    own, output = output_shape(*node.next_functions[slot]), output_shape(node)
    if by_channel:
        own += (1,) * (len(output) - 2)
    aligned = (1,) * (len(output) - len(own)) + own
    axes = [axis for axis, size in enumerate(aligned) if size == 1]
    return Rule(slot, axes, lambda at: Broadcast(node, slot, at, aligned, find_input, variant))


def _standardised(node: Node) -> Tensor:
    """The input of a norm, less its mean and over its deviation."""
    input, name = saved(node, "input"), kind(node)
    if name in BATCH_NORMS and not saved(node, "training"):
        mean = saved(node, "running_mean")
        eps = saved(node, "eps" if name.startswith("Native") else "epsilon")
        inverse = (saved(node, "running_var") + eps).rsqrt()
    else:
        mean, inverse = saved(node, "result1"), saved(node, "result2")
    if name in BATCH_NORMS:
        shape = (-1,) + (1,) * (input.dim() - 2)
        return (input - mean.view(shape)) * inverse.view(shape)
    if name == "NativeLayerNormBackward0":
        return (input - mean) * inverse
    grouped = input.reshape(*mean.shape, -1)
    return ((grouped - mean[..., None]) * inverse[..., None]).view(input.shape)


# The check of the rules, and the fallback


@contextmanager
def falling_back() -> Iterator[None]:
    """Surrounds code that reads the graph. If that fails, the caller goes on to a slower route.

    Three failures are ordinary, and silent: a field that torch lacks, an error of the user's code,
    and ``NotImplementedError`` for a tensor that has no rule. Any other is a bug of ours, or a
    field whose meaning torch has changed, and brings a warning. Running out of memory is raised.
    """
    try:
        with Attempt(UnreadableError, NotImplementedError):
            yield
    except Exception as error:
        raise_if_out_of_memory(error)
        _report(error)


def _report(error: Exception) -> None:
    warnings.warn(
        f"Reading the autograd graph failed with {type(error).__name__}: {error}. The slower route "
        "is taken, and the result is still right. Please report this to labelnoise_torch, with "
        f"your model and your version of torch ({torch.__version__}).",
        stacklevel=1,
    )


def check_rules(uses: Iterable[Use], checks: CheckCache, like: Tensor) -> bool:
    """Whether all agree with autograd. Each variant is checked once, at its smallest site."""
    by_node = defaultdict(list)
    for use in uses:
        by_node[use.node].append(use)
    for own in sorted(by_node.values(), key=_size):
        variant = kind(own[0].node), *((use.slot, use.variant) for use in own)
        if not checks.verdict(_RULE, partial(_agree_with_autograd, own, like), variant):
            return False
    return True


def _size(uses: list[Use]) -> int:
    return sum(map(math.prod, [output_shape(uses[0].node), *(use.shape for use in uses)]))


@torch.no_grad()
def _agree_with_autograd(uses: list[Use], like: Tensor) -> bool:
    """With a gradient at one example alone, autograd gives that example's own."""
    node, passed_back = uses[0].node, list[Tensor]()
    delta = like.new_zeros(output_shape(node))
    first = uses[0].layout.arrange(delta)[0]
    first.copy_(signs(first.shape, like, generator_for(like.device, "rules")))
    # The hook sees what this operation alone passes back, even if a weight has other uses.
    with node.register_hook(lambda gradients, _: passed_back.extend(gradients)):
        backward([GradientEdge(node, 0)], [use.source for use in uses], [delta])
    for use in uses:
        truth = passed_back[use.slot].to_dense().sum_to_size(use.shape)
        own = use.gradients(delta, slice(0, 1))[0]
        miss = own.sub_(truth) if isinstance(use, Weight) else own - truth  # a table is large
        if not miss.norm() <= SAME_DERIVATIVE * truth.norm():
            return False
    return True
