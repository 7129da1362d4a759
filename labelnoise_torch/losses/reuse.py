"""Find code that uses a target outside the loss call in which it is perturbed.

There the labels would stay clean. A focal loss, say, would weigh each noisy term by the confidence
in the clean label, which all but removes the noise.

``TargetUses`` lists the torch calls of one forward pass, and knows tensors by their memory.
It then marks the targets and what they were copied from, carries those marks forward through the
list, and returns the autograd nodes that have read a marked tensor. Only if the backward pass
reaches one of those does the use matter, so a metric is harmless.
"""

from dataclasses import dataclass
from itertools import combinations
from typing import Any, Literal

import torch
from torch import Tensor

from ..support.graph import Graph
from ..support.internals import Node
from ..support.nested import METADATA, tensors_in, value_sources
from ..support.regions import Marked, Region, regions_of
from .call import LossCall
from .laws import COMPARISONS, Classes, Law, Signs

REUSED = (
    "The loss uses its target outside {} too, where it would stay clean, as in a focal or a Dice "
    "loss. Draw the labels yourself, with target = optimizer.perturb(target, num_classes=...), and "
    "use them wherever they are to be noisy. Or write the whole loss as a CustomLoss."
)
UNCHECKED = (
    "The loss is computed inside torch.compile, where other uses of its target cannot be seen. If "
    "there are any, as in a focal or a Dice loss, they stay clean: use optimizer.perturb(target)."
)
# What these return is the same labels as their one source, in another form.
_CARRYING_NAMES = (
    "to type type_as long int float double half bfloat16 bool cpu cuda clone contiguous reshape "
    "reshape_as flatten pad roll repeat repeat_interleave getitem index_select masked_select "
    "masked_fill one_hot argmax add radd sub rsub mul rmul div truediv clamp"
)
_CARRYING = frozenset(_CARRYING_NAMES.split())
# Likewise for these, of the sources at the given places.
_CARRYING_SOME = {
    **dict.fromkeys(["getitem", "index_select", "masked_select", "masked_fill"], slice(1)),
    **dict.fromkeys(["cat", "stack"], slice(None)),
    "where": slice(1, None),
    "scatter": slice(1, 2),
}
_MULTIPLYING = frozenset(["mul", "rmul", "imul", "div", "truediv", "pow", "matmul", "dot"])
_SHIFTING = _MULTIPLYING | {"add", "radd", "iadd", "sub", "isub", "where", "scatter", "setitem"}
# Where outputs meet their targets in a loss that is written by hand, with the level that suits it.
_MEETING = {
    **dict.fromkeys(["sub", "rsub", "dist", "pairwise_distance"], "std"),
    **dict.fromkeys(["gather", "getitem", "mul", "rmul"], "flip"),
}
_LEAVING_OUT = frozenset(["masked_fill", "invert", "logical_not"])
_VALIDITY = frozenset(["isnan", "isinf", "isfinite", "isin"])
# A target that goes through a layer is a model's input, as for a teacher or an autoencoder.
_LAYERS = ("embedding", "linear", "conv")


@dataclass(frozen=True)
class _Operation:
    """One torch call."""

    name: str
    sources: list[Region]
    results: list[Region]
    nodes: list[Node]
    constant: float | None  # that a comparison is made with
    meets_data: bool = False  # its sources are data, and what the model has computed


@dataclass(frozen=True, eq=False)
class _Perturbed:
    """One loss call that got noise."""

    name: str
    target: list[Region]
    law: Law
    inputs: list[Node]
    outputs: list[Region]  # of the model
    has_terms: bool  # its result is not reduced
    operation: _Operation


# What a marked tensor holds: the "labels" in some form, a "mask" that leaves some classes out, as
# y != 0 does, one that picks a "class", as y == 0 does, or anything else "derived" from them.
Role = Literal["labels", "derived", "mask", "class"]
_Mark = tuple[Law, Role]


class TargetUses:
    """Is told of every torch call, and of the loss calls that are perturbed."""

    def __init__(self) -> None:
        self._operations: list[_Operation] = []
        self._calls: list[_Perturbed] = []

    @property
    def names(self) -> str:
        return " and ".join(sorted({call.name for call in self._calls}))

    def follow(self, function: Any, args: tuple, options: dict, result: Any) -> None:
        """Note a torch call."""
        name = getattr(function, "__name__", "")
        if name not in METADATA:
            written = args[0] if name == "__setitem__" else result
            sources, name = value_sources(name, args, options), name.strip("_")
            self._add(name, sources, written, _constant(name, args))

    def perturbed(self, call: LossCall, law: Law, result: Tensor) -> None:
        """Note a loss call whose labels have this law."""
        options, results = regions_of([*call.options.values()]), regions_of(result)
        operation = _Operation("loss", options, results, [result.grad_fn], None)
        inputs, outputs = [source.grad_fn for source in call.sources], regions_of(call.sources[0])
        target, has_terms = regions_of(call.target), result.numel() > 1
        self._calls.append(
            _Perturbed(call.name, target, law, inputs, outputs, has_terms, operation)
        )
        self._operations.append(operation)

    def withdraw(self, name: str) -> None:
        """Calls of this loss have stayed clean after all, so they use their targets as any code."""
        for call in self._calls:
            if call.name == name:
                call.operation.sources.extend(call.target)
        self._calls = [call for call in self._calls if call.name != name]

    def _add(self, name: str, sources: list, result: Any, constant: float | None) -> None:
        nodes = [each.grad_fn for each in tensors_in(result) if each.grad_fn is not None]
        before, after = regions_of(sources), regions_of(result)
        storages = {region.storage for region in before}
        is_view = len(before) == 1 and all(region.storage in storages for region in after)
        if before and after and not is_view:
            is_data = (
                not s.requires_grad and s.numel() > 1 and s.dtype != torch.bool for s in sources
            )
            meets_data = any(is_data) and any(each.grad_fn is not None for each in sources)
            self._operations.append(_Operation(name, before, after, nodes, constant, meets_data))

    def outside(self) -> list[Node]:
        """The nodes that have read a clean target, or have multiplied two draws of it."""
        marked, upstream, found = self._labels(), self._upstream(), []
        origins, outputs = Marked[frozenset[_Perturbed]](), Marked[bool]()
        for call in self._calls:
            origins.add(call.operation.results, frozenset([call]))
            outputs.add(call.outputs, True)
        for operation in self._operations:
            if behind := origins.among(operation.sources):
                if _multiplies_draws(operation, behind):
                    found += operation.nodes
                origins.add(operation.results, frozenset().union(*behind))
            is_on_outputs = bool(operation.nodes and outputs.among(operation.sources))
            if is_on_outputs:
                outputs.add(operation.results, True)
            marks = marked.among(operation.sources)
            role = _role_of_result(operation, marks, is_on_outputs) if marks else None
            if role is None:
                continue
            if not upstream.isdisjoint(operation.nodes) and not self._is_margin(operation, marks):
                continue  # the labels are an input of the model
            if operation.nodes or not marked.among(operation.results):
                marked.add(operation.results, (marks[0][0], role))
            found += operation.nodes
        return found

    def other_terms(self) -> list[tuple[str, Node]]:
        """The nodes at which outputs meet data, as in a loss that is written by hand, and that
        neither lead into a perturbed call nor follow from one."""
        upstream, following, found = self._upstream(), Marked[bool](), []
        perturbed = {id(call.operation) for call in self._calls}
        for operation in self._operations:
            if id(operation) in perturbed or following.among(operation.sources):
                following.add(operation.results, True)
            elif operation.meets_data and (level := _MEETING.get(operation.name)):
                found += [(level, node) for node in operation.nodes if node not in upstream]
        return found

    def _is_margin(self, operation: _Operation, marks: list[_Mark]) -> bool:
        """Whether class labels go straight into the logits, as in ArcFace, and not into a model."""
        sizes = {region.size for call in self._calls for region in call.outputs}
        are_classes = any(isinstance(law, Classes) and role != "mask" for law, role in marks)
        return are_classes and operation.name in _SHIFTING and operation.results[0].size in sizes

    def _labels(self) -> Marked[_Mark]:
        """The targets, and the tensors from which they were copied."""
        marked = Marked[_Mark]()
        for call in self._calls:
            marked.add(call.target, (call.law, "labels"))
        for operation in reversed(self._operations):
            if operation.nodes or not (marks := marked.among(operation.results)):
                continue
            is_copy = len(operation.sources) == 1 and operation.name in _CARRYING
            places = _CARRYING_SOME.get(operation.name, slice(1 if is_copy else 0))
            marked.add(operation.sources[places], marks[0])
        return marked

    def _upstream(self) -> set[Node]:
        """The nodes that lead into a perturbed call: those of the model."""
        return set(Graph([node for call in self._calls for node in call.inputs], []).inputs)


def _constant(name: str, args: tuple) -> float | None:
    other = args[1] if name in COMPARISONS and len(args) > 1 else None
    if isinstance(other, Tensor) and not other.dim() and not other.is_floating_point():
        return int(other)
    return other if isinstance(other, int | float) else None


def _multiplies_draws(operation: _Operation, behind: list[frozenset[_Perturbed]]) -> bool:
    """As a focal loss does that calls cross_entropy twice. Each call has its own draw."""
    if operation.name not in _MULTIPLYING:
        return False
    pairs = ((a, b) for one, other in combinations(behind, 2) for a in one for b in other - one)
    return any(a.has_terms and b.has_terms and a.target == b.target for a, b in pairs)


def _role_of_result(operation: _Operation, marks: list[_Mark], is_on_outputs: bool) -> Role | None:
    """``None`` for a harmless use. ``is_on_outputs``: it reads what a noisy call was given."""
    name, constant, roles = operation.name, operation.constant, {role for _, role in marks}
    if name in _VALIDITY or name.startswith(_LAYERS):
        return None
    are_classes = roles == {"labels"} and all(isinstance(law, Classes) for law, _ in marks)
    if are_classes and name in ("bool", "count_nonzero"):
        name, constant = "ne", 0
    if name in COMPARISONS and constant is not None:
        is_known = roles == {"labels"} or all(isinstance(law, Signs) for law, _ in marks)
        if is_known and all(law.keeps(name, constant) for law, _ in marks):
            return None
        if are_classes:
            return "class" if name == "eq" else "mask"
    if roles == {"mask"} or (roles <= {"mask", "class"} and name in _LEAVING_OUT):
        if not operation.nodes:
            return "mask"
        weighs_outputs = is_on_outputs and name not in _CARRYING_SOME
        return "derived" if weighs_outputs else None
    return "derived"
