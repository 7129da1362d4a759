"""Backward passes of a whole batch that keep the examples' gradients apart.

For example ``i``, let ``Jᵢ`` be the Jacobian of its outputs, and ``Sᵢ Sᵢᵀ`` the Hessian of its loss
in them. The Gauss-Newton matrix is ``G = Σᵢ Jᵢᵀ Sᵢ Sᵢᵀ Jᵢ``. A backward pass from the cotangents
``Sᵢ εᵢ`` gives every ``gᵢ = Jᵢᵀ Sᵢ εᵢ`` at once, and then

    tr G = E Σᵢ ‖gᵢ‖²        diag G = E Σᵢ gᵢ²

for ``εᵢ`` of random signs. The same holds exactly with a sum over the unit vectors ``εᵢ`` in the
place of the mean. Those are the *directions*: the columns of ``Sᵢ``, about one for each class.

No ``gᵢ`` is formed. The pass stops at the output of each layer, whose gradient ``δ`` has a row for
each example. For a linear layer with the input ``a``, the weight's part of ``gᵢ`` is ``δᵢ aᵢᵀ``, so
its squared norm is ``‖δᵢ‖² ‖aᵢ‖²``. ``separate`` finds those layers, and checks that the examples
do not interact. In an MLP every parameter is then ``direct``: it has one such *use*, which is kept
under its *place*, its index among the trainable parameters.
"""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial, reduce
from itertools import product
from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..losses import Root, SoftmaxRoot, WideSoftmaxRoot
from ..objective import BatchLoss, CheckCache
from ..support.failures import Attempt, our_code
from ..support.graph import REARRANGING, backward, filled, kind, kinds
from ..support.internals import output_shape
from ..support.randomness import signs
from .factors import Kernel, Layout, Matrix, Table, Use, Weight, chunk_size, chunks, squared_norms
from .reductions import GramFactor, TiedUses, gram_flops, squares, tied_squares
from .scales import Scale, as_used
from .separation import Deltas, Outcome, separate, separate_alike

T = TypeVar("T")

# A sequence with more directions than this has no few that hold most of its curvature.
_MOST_TO_SORT = 256
# In a graph of these, one pass under vmap serves all directions, in under half the time.
_BATCHED_KINDS = (
    REARRANGING | kinds("Addmm Mm Add Mul Relu Tanh Sigmoid Gelu LogSoftmax") | {"AccumulateGrad"}
)


def for_sampling(roots: Sequence[Root], examples: int) -> list[Root]:
    """Roots of the same Hessians that are quicker to probe, where enumerating would not pay."""

    def is_large(root: Root) -> bool:
        has_several_terms = root.shape[:-1].numel() > examples
        return has_several_terms and root.shape.numel() > _MOST_TO_SORT * examples

    return [r.wide() if isinstance(r, SoftmaxRoot) and is_large(r) else r for r in roots]


class ExamplePasses(ABC, Generic[T]):
    """Passes over one batch, each of which ends in some reduction of the ``gᵢ``.

    The directions of all ``roots`` are numbered in one run, and a set of them is a tensor of such
    numbers with a row for each example. ``width`` is the number that each example has. With
    the ``outcome`` of a graph of the same form, the examples are not checked again.
    """

    _may_change_roots = True  # whether any root of the same Hessian will do

    def __init__(
        self,
        batch: BatchLoss,
        roots: Sequence[Root],
        checks: CheckCache,
        generator: torch.Generator,
        outcome: Outcome | None = None,
    ) -> None:
        self._outputs, self._leaves, self._generator = batch.outputs, batch.leaves, generator
        self._graph = batch.output_graph
        self._roots = [root.concentrated() for root in roots] if self._may_change_roots else roots
        self._sizes = [root.shape.numel() for root in self._roots]
        if outcome is None:
            self.separation, deltas = separate(batch, self._random(), checks, generator)
        else:
            self.separation, deltas = separate_alike(batch, outcome, checks), Deltas()
        # The check has made a pass with random signs, which serves as the first probe.
        self._spare_deltas: Deltas | None = deltas
        # For passes that build no graph. An accelerator may put a quicker one here.
        self.backward: Callable[..., list[Tensor | None]] = backward

    @property
    def layout(self) -> Layout:
        """Pooled parameters tie the examples' estimates together, so the batch counts as one."""
        return Layout(1) if self.separation.pooled else self.separation.layout

    @property
    def width(self) -> int:
        return sum(self._sizes) // self.layout.examples

    def sample(self, without: Tensor | None = None) -> T:
        """The result for random signs on all directions, or on all but those left out."""
        deltas, self._spare_deltas = self._spare_deltas, None
        if not deltas or without is not None or self.separation.pooled:
            return self._pass(self._random(without))
        with torch.no_grad():
            return self._reduce(deltas, {})

    def enumerated(self, chosen: Tensor | None = None, create_graph: bool = False) -> Iterator[T]:
        """The result for each chosen direction, by default for all. Their sum is exact."""
        self._spare_deltas = None
        for column in (self._directions() if chosen is None else chosen).T:
            unit = self._leaves[0].new_zeros(sum(self._sizes)).index_fill_(0, column, 1)
            yield self._pass(self._cotangents(unit), create_graph)

    @abstractmethod
    def _reduce(self, deltas: Deltas, pooled: dict[int, Tensor]) -> T:
        """From ``δ`` at each layer, and ``_of_pooled`` of each pooled parameter."""

    def _pass(self, cotangents: list[Tensor], create_graph: bool = False) -> T:
        """One backward pass from the ``cotangents`` of the outputs, and its reduction."""
        places, nodes = self.separation.pooled, self.separation.nodes
        edges = [GradientEdge(node, 0) for node in nodes]
        run = partial(backward, create_graph=True) if create_graph else self.backward
        pooled, leaves = dict[int, Tensor](), [self._leaves[place] for place in places]

        @our_code
        def reduce_at_once(place: int, gradient: Tensor | None) -> Tensor | None:
            if gradient is None:
                return None
            pooled[place] = self._of_pooled(place, gradient.to_dense())
            # Or autograd would keep it, and all of them are as large as the model.
            return None if gradient.is_sparse else gradient.new_zeros(()).expand_as(gradient)

        with ExitStack() as hooks:
            for place, leaf in zip(places, leaves, strict=True):
                hooks.enter_context(leaf.register_hook(partial(reduce_at_once, place)))
            found = run(self._outputs, [*edges, *leaves], cotangents)
        with torch.set_grad_enabled(create_graph):
            return self._reduce(dict(zip(nodes, found, strict=False)), pooled)

    def _of_pooled(self, place: int, gradient: Tensor) -> Tensor:
        """What ``_reduce`` needs of the whole batch's gradient of a pooled parameter."""
        return gradient.square()

    def _cotangents(self, vector: Tensor) -> list[Tensor]:
        """``S ε`` for each of the outputs, where ``vector`` holds the ``ε`` of all examples."""
        pieces = zip(self._roots, vector.split(self._sizes), strict=True)
        return [root.apply(piece.view(root.shape)) for root, piece in pieces]

    def _random(self, without: Tensor | None = None) -> list[Tensor]:
        vector = signs((sum(self._sizes),), self._leaves[0], self._generator)
        if without is not None:
            vector[without] = 0
        return self._cotangents(vector)

    def _directions(self) -> Tensor:
        """All of them: ``(examples, width)``."""
        numbers = torch.arange(sum(self._sizes), device=self._leaves[0].device)
        if self.layout.examples == 1:
            return numbers[None]
        pieces = zip(self._roots, numbers.split(self._sizes), strict=True)
        return torch.cat([self.layout.arrange(n.view(r.shape)).flatten(1) for r, n in pieces], 1)

    def _written_out(self, deltas: Deltas, places: Sequence[int]) -> Iterator[list[Tensor]]:
        """Each example's gradient of these parameters, for a chunk of the examples at a time.

        Autograd carries it from the uses back to the parameters, so they may be transformed.
        """
        by_source: dict[GradientEdge, list[tuple[Use, Tensor]]] = defaultdict(list)
        for use, delta in _with_deltas(self.separation.uses_of(places), deltas):
            by_source[use.source].append((use, delta))
        if not by_source:
            return
        leaves, create_graph = [self._leaves[place] for place in places], torch.is_grad_enabled()

        def carry_back(*gradients: Tensor) -> list[Tensor]:
            return filled(backward(list(by_source), leaves, gradients, create_graph), leaves)

        # A weight can be far larger than its parameters, as a product of thin matrices is.
        size = sum(leaf.numel() for leaf in leaves)
        size += sum(math.prod(own[0][0].shape) for own in by_source.values())
        for examples in chunks(self.separation.layout.examples, size, leaves[0].device):
            gradients = [
                reduce(torch.add, (use.gradients(delta, examples) for use, delta in own))
                for own in by_source.values()
            ]
            yield torch.func.vmap(carry_back)(*gradients)


def _with_deltas(uses: Iterable[Use], deltas: Deltas) -> TiedUses:
    """The uses that a gradient has reached."""
    return [(use, delta) for use in uses if (delta := deltas[use.node]) is not None]


class ExampleNorms(ExamplePasses[Tensor]):
    """Results are ``‖gᵢ‖²`` in each of the ``scales``, split by parameter:
    ``(scales, parameters, examples)``."""

    scales: Sequence[Scale] = (Scale(),)
    known_uses: frozenset[Use] = frozenset()  # whose own norms the results leave out
    _known: Sequence[tuple[int, Use, Tensor]] = ()

    def leave_out(self, known: Sequence[tuple[int, Use, Tensor]]) -> None:
        """Stop sampling some uses, each with its place and its ``(scales, examples)`` norms."""
        self._known, self.known_uses = known, frozenset(use for _, use, _ in known)

    def hand_over(self, places: Collection[int], uses: dict[int, Use]) -> None:
        """Pool nothing: the parameters at ``places`` are left to other probes, and the other pooled
        ones get these ``uses``, at nodes that it has already."""
        own = self.separation
        gathered = [place for place in own.gathered if place not in places]
        self.separation = replace(
            own,
            direct={place: use for place, use in own.direct.items() if place not in places} | uses,
            tied={place: each for place, each in own.tied.items() if place not in places},
            gathered=gathered,
            gathered_uses=own.gathered_uses if gathered else [],
            pooled=[],
        )
        if self.is_all_known:
            self._spare_deltas = None

    @property
    def known(self) -> Tensor:
        """What the results leave out, in their shape."""
        return self._stacked(
            [{place: own[row] for place, _, own in self._known} for row in range(len(self.scales))]
        )

    @property
    def is_all_known(self) -> bool:
        return not self.separation.pooled and self.known_uses >= set(self.separation.uses)

    @property
    def is_wide(self) -> bool:
        """Whether the roots are made for sampling, so that enumerating a few would not help."""
        return any(isinstance(root, WideSoftmaxRoot) for root in self._roots)

    def left_after(self, done: Tensor | None) -> int:
        """The directions of each example that are not among those ``done``."""
        return self.width - (0 if done is None else done.shape[1])

    def weights(self, done: Tensor | None, of_done: float = 0.0) -> Tensor:
        """Those of the directions, with another for those ``done``: ``(examples, width)``."""
        weights = torch.cat([root.weights.reshape(-1) for root in self._roots])
        if done is not None:
            weights[done] = of_done
        return weights[self._directions()]

    def heaviest(self, done: Tensor | None, count: int) -> tuple[Tensor, Tensor]:
        """The ``count`` heaviest directions of each example after those ``done``. Then, for what is
        left without the first 0 to ``count`` of them, ``Σ wₖ wₗ`` over each two different ones.

        The variance of a probe goes with that sum. So in a trained classifier, each direction that
        is left out takes most of the variance along.
        """
        numbers, weights = self._directions(), self.weights(done, of_done=-1)
        first, places = weights.topk(count)
        others = weights.scatter_(1, places, 0).clamp_min_(0)
        rest, squares = (
            torch.stack([others.sum(1), others.square().sum(1)]).cpu().double()[..., None]
        )
        first = first.cpu().double().flip(1)  # from the lightest, so that no sum cancels
        lighter = torch.cat([rest, first], 1).cumsum(1)[:, :-1]
        pairs = torch.cat([(rest.square() - squares).clamp_min(0), 2 * first * lighter], 1)
        return numbers.gather(1, places), pairs.cumsum(1).flip(1)

    def _reduce(self, deltas: Deltas, pooled: dict[int, Tensor]) -> Tensor:
        found = [self._of_uses(scale, deltas) for scale in self.scales]
        places, pieces = self.separation.gathered, defaultdict(list)
        for gradients in self._written_out(deltas, places):
            for (row, scale), (place, each) in product(
                enumerate(self.scales), zip(places, gradients, strict=True)
            ):
                pieces[row, place].append(squared_norms(scale.times(place, each)))
        for (row, place), own in pieces.items():
            found[row][place] = torch.cat(own)
        for row, rows in enumerate(found):
            rows |= {place: each[row] for place, each in pooled.items()}
        return self._stacked(found)

    def _of_pooled(self, place: int, gradient: Tensor) -> Tensor:
        return torch.stack([squared_norms(s.times(place, gradient)[None]) for s in self.scales])

    def _of_uses(self, scale: Scale, deltas: Deltas) -> dict[int, Tensor]:
        """The norms of the parameters whose gradients need not be written out."""
        rows = {
            place: scale.norms(place, use, delta)
            for place, use in self.separation.direct.items()
            if (delta := deltas[use.node]) is not None and use not in self.known_uses
        }
        for place, uses in self.separation.tied.items():
            if reached := _with_deltas(uses, deltas):
                rows[place] = scale.tied_norms(place, reached, self.known_uses)
        return rows

    def _stacked(self, found: Sequence[dict[int, Tensor]]) -> Tensor:
        if self.separation.pooled:
            found = [{p: row.sum(0, keepdim=True) for p, row in rows.items()} for rows in found]
        zero, places = self._leaves[0].new_zeros(self.layout.examples), range(len(self._leaves))
        flat = torch.stack([rows.get(place, zero) for rows in found for place in places])
        return flat.unflatten(0, (len(found), -1))


class ExampleSquares(ExamplePasses[dict[int, Tensor]]):
    """Results are ``Σᵢ gᵢ²``, by the place of each parameter that has any, and in its shape."""

    def _reduce(self, deltas: Deltas, pooled: dict[int, Tensor]) -> dict[int, Tensor]:
        found = self._of_direct_uses(deltas)
        for gradients in self._written_out(deltas, self.separation.gathered):
            for place, each in zip(self.separation.gathered, gradients, strict=True):
                found[place] = each.square().sum(0) + found.get(place, 0)
        found |= pooled
        for place, uses in self.separation.tied.items():
            if reached := _with_deltas(uses, deltas):
                found[place] = tied_squares(reached)
        return found

    def _of_direct_uses(self, deltas: Deltas) -> dict[int, Tensor]:
        """Their weights only pick entries of the parameters, so autograd can put squares back."""
        places, sources, values = [], [], []
        for place, use in self.separation.direct.items():
            if (delta := deltas[use.node]) is not None:
                places.append(place)
                sources.append(use.source)
                values.append(squares(use, delta))
        leaves = [self._leaves[place] for place in places]
        placed = backward(sources, leaves, values, create_graph=torch.is_grad_enabled())
        return dict(zip(places, filled(placed, leaves), strict=True))


class ExampleJacobian(ExamplePasses[Deltas]):
    """The matrix ``A`` with the ``gᵢ`` of all directions as rows, in factors for ``A Aᵀ``.

    Only for a batch that ``is_separable``. Rows go by example, and ``order`` has the number of each
    row's direction.
    """

    _may_change_roots = False

    @property
    def is_separable(self) -> bool:
        return not self.separation.pooled

    @property
    def order(self) -> Tensor:
        return self._directions().flatten()

    @property
    def forward_flops(self) -> int:
        """Those of the products with its weight matrices, in one forward pass."""
        weights = (use for use in self.separation.uses if isinstance(use, Matrix | Kernel))
        each = sum(use.groups * use.positions * use.fan_in * use.fan_out for use in weights)
        return 2 * self.layout.examples * each

    def gram_flops(self, columns: int) -> int:
        """About what its rows cost in a Gram matrix that has so many ``columns``."""
        entries = sum(self._sizes) * columns
        by_weights = entries * sum(map(gram_flops, self._weights_and_rest()[0].values()))
        return by_weights + columns * self.numbers_in_rows()

    def numbers_in_rows(self) -> int:
        """The size of the factor that writes its gradients out."""
        rest = self._weights_and_rest()[1]
        return sum(self._sizes) * sum(self._leaves[place].numel() for place in rest)

    def numbers_in_factors(self) -> int:
        """The size of all its factors."""
        numbers = self.numbers_in_rows()
        for weight in self._weights_and_rest()[0].values():
            inputs = 1 if isinstance(weight, Table) else weight.fan_in
            places = self.layout.examples * weight.groups * weight.positions
            numbers += places * (self.width * weight.fan_out + inputs)
        return numbers

    def factors(self, scales: Sequence[Tensor] | None, dtype: torch.dtype) -> dict[int, GramFactor]:
        """Those of ``A diag(scales) Aᵀ``: one for each weight matrix, by its place, and one at −1
        for all other parameters. ``scales`` has a piece for each parameter."""
        weights, rest = self._weights_and_rest()
        biases = self._biases(weights, rest) if scales is None else {}
        rest = [place for place in rest if place not in biases.values()]
        with torch.no_grad():
            columns = self._columns(list(weights.values()), rest)
        found = {}
        for place, weight in weights.items():
            own = None
            if scales is not None:
                own = weight.as_matrices(as_used(weight, self._leaves[place], scales[place]))
                own = own.to(dtype)
            found[place] = GramFactor(columns.pop(0).to(dtype), weight, own, place in biases)
        if rest:
            others = columns.pop().to(dtype)
            if scales is not None:
                others *= torch.cat([scales[place].flatten() for place in rest]).sqrt().to(dtype)
            found[-1] = GramFactor(others)
        return found

    def _columns(self, weights: list[Weight], rest: list[int]) -> list[Tensor]:
        """``δ`` for each of the ``weights``, and then any gradients of the ``rest``. Each has the
        examples first and the directions second."""

        def reduced(deltas: Deltas) -> list[Tensor]:
            found = []
            for weight in weights:
                if (delta := deltas[weight.node]) is None:
                    delta = self._leaves[0].new_zeros(output_shape(weight.node))
                found.append(weight.deltas(delta))
            return [*found, self._flat_gradients(deltas, rest)] if rest else found

        def of_unit(unit: Tensor) -> list[Tensor]:
            return reduced(self._pass(self._cotangents(unit)))

        self._spare_deltas, size, like = None, sum(self._sizes), self._leaves[0]
        is_small = self.width * size <= chunk_size(like.device)
        if is_small and not rest and self._graph.kinds <= _BATCHED_KINDS:
            units = like.new_zeros(self.width, size).scatter_(1, self._directions().T, 1)
            with Attempt():  # a user's hook may not run under vmap
                return [each.contiguous() for each in torch.func.vmap(of_unit, out_dims=1)(units)]
        columns = [list(each) for each in zip(*map(reduced, self.enumerated()), strict=True)]
        return [torch.stack(columns.pop(0), 1) for _ in range(len(columns))]

    def _biases(self, weights: dict[int, Weight], rest: list[int]) -> dict[int, int]:
        """From the place of a linear layer's weight to that of its bias, if it has its own."""
        direct = self.separation.direct
        others = {direct[place].node: place for place in rest if place in direct}
        return {
            place: others[weight.node]
            for place, weight in weights.items()
            if kind(weight.node) == "AddmmBackward0"
            and weight.node in others
            and direct[others[weight.node]].shape == (weight.fan_out,)
        }

    def _reduce(self, deltas: Deltas, pooled: dict[int, Tensor]) -> Deltas:
        return deltas

    def _weights_and_rest(self) -> tuple[dict[int, Weight], list[int]]:
        """The parameters that are used once as a matrix, and the places of all others."""
        weights = {p: use for p, use in self.separation.direct.items() if isinstance(use, Weight)}
        return weights, [place for place in range(len(self._leaves)) if place not in weights]

    def _flat_gradients(self, deltas: Deltas, places: Sequence[int]) -> Tensor:
        """Of shape ``(examples, entries of those parameters)``."""
        rows = [
            torch.cat([each.reshape(len(each), -1) for each in gradients], 1)
            for gradients in self._written_out(deltas, places)
        ]
        if not rows:
            size = sum(self._leaves[place].numel() for place in places)
            return self._leaves[0].new_zeros(self.layout.examples, size)
        return torch.cat(rows)
