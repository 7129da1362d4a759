"""Find the model's weights among the entries of a checkpoint.

Nested dictionaries are flattened, so a key such as ``state_dict`` and a module that enclosed the
saved model are the same thing: a *prefix* of the names in the file. A module that encloses the
present model is a prefix of its own names. A *candidate* is a pair of prefixes after which the file
has all the weights that the model trains. There has to be just one, and the rest of it has to fit.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..support.nested import leaves
from .errors import CheckpointError, NoWeightsError, some_of
from .hugging_face import adapter_names, pretrained_in
from .pickles import Unread

Name = tuple[str, ...]  # split at its dots
# What DDP, torch.compile, Fabric, FSDP and activation checkpointing put into names.
_WRAPPERS = frozenset(
    [
        "module",
        "_orig_mod",
        "_forward_module",
        "_original_module",
        "_fsdp_wrapped_module",
        "_checkpoint_wrapped_module",
    ]
)
_OF_WEIGHT_NORM = {"original0": "_g", "original1": "_v"}  # as its older form named them
_EXTRA_STATE = "_extra_state"
_BUILD_IT = "Build the model that was saved."
_RENAMED = " transformers renames some weights as it saves, so pass its whole folder."


class _Entry(NamedTuple):
    name: Name
    group: Name  # the dictionary that held it
    value: Any


@dataclass(eq=False)
class _Target:
    """One tensor of the model, or a module's extra state. A tied one has several ``names``, and one
    of an adapter has a further one under which PEFT saves it."""

    key: str  # in the model's state dict
    names: list[Name]
    value: Any
    is_trained: bool
    is_in_adapter: bool = False

    @property
    def is_parameter(self) -> bool:
        return isinstance(self.value, nn.Parameter)


@dataclass(frozen=True)
class _Candidate:
    prefix: Name
    own_prefix: Name
    entries: dict[Name, _Entry]  # under the prefix, by the name that the model would give each
    found: dict[_Target, list[_Entry]]

    @property
    def label(self) -> str:
        """What ``key=`` has to be to choose it."""
        return ".".join(self.prefix)

    @property
    def misshapen(self) -> list[_Target]:
        shapes = ((t, getattr(own[0].value, "shape", None)) for t, own in self.found.items())
        return [
            t for t, shape in shapes if t.names[0][-1] != _EXTRA_STATE and shape != t.value.shape
        ]

    def equals(self, other: "_Candidate") -> bool:
        return self.found.keys() == other.found.keys() and all(
            _are_equal(own[0].value, other.found[target][0].value)
            for target, own in self.found.items()
        )


def matched(saved: Any, model: nn.Module, measured: Sequence[Tensor], key: str | None) -> dict:
    """The values for the model's ``load_state_dict``. Raises unless they fit."""
    targets, entries = _targets(model, measured), list(_flattened(saved, ()))
    trained = [target for target in targets if target.is_trained]
    if not (candidates := _candidates(entries, targets, trained)):
        raise _error_without_weights(saved, entries, trained[0].key)
    chosen = _chosen(candidates, trained, key)
    rivals = (each for each in candidates if each is not chosen and not each.misshapen)
    others = {id(entry) for rival in rivals for own in rival.found.values() for entry in own}
    _refuse_misfits(chosen, targets, hint=_RENAMED if pretrained_in(model) else "")
    _refuse_surplus(chosen, model, targets, [e for e in entries if id(e) not in others])
    return {target.key: _checked(target, own) for target, own in chosen.found.items()}


def _error_without_weights(saved: Any, entries: list[_Entry], example: str) -> CheckpointError:
    for leaf in leaves(saved, whole=(Tensor, Unread)):
        if isinstance(leaf, Unread) and leaf.is_model:
            return CheckpointError(
                f"holds a pickled {type(leaf).__name__}, whose code is never run. If you trust it, "
                "read it with torch.load(path, weights_only=False), and save its state_dict()."
            )
    names = some_of([".".join(entry.name) for entry in entries]) or "no tensors"
    return NoWeightsError(
        f"holds none of the model's weights, such as {example}. It has {names}. Save "
        "model.state_dict(), or build the model that was saved."
    )


def _plain(name: Name) -> Name:
    return tuple(part for part in name if part not in _WRAPPERS)


def _split(name: Any) -> Name:
    return tuple(str(name).split("."))


def _flattened(saved: Any, group: Name) -> Iterator[_Entry]:
    items = enumerate(saved) if isinstance(saved, list | tuple) else ()
    for key, value in saved.items() if isinstance(saved, Mapping) else items:
        if isinstance(value, Tensor) or str(key).endswith(_EXTRA_STATE):
            yield _Entry(group + _split(key), group, value)
        elif isinstance(value, Mapping | list | tuple):
            yield from _flattened(value, group + _split(key))


def _targets(model: nn.Module, measured: Sequence[Tensor]) -> list[_Target]:
    targets, wanted = dict[object, _Target](), set(map(id, measured))
    for key, value in model.state_dict(keep_vars=True).items():
        is_trained = id(value) in wanted or (
            isinstance(value, nn.Parameter) and value.requires_grad
        )
        identity = id(value) if isinstance(value, Tensor) else key
        target = targets.setdefault(identity, _Target(key, [], value, is_trained))
        target.names.append(name := _plain(_split(key)))
        if name[-3:-2] == ("parametrizations",) and name[-1] in _OF_WEIGHT_NORM:
            target.names.append((*name[:-3], name[-2] + _OF_WEIGHT_NORM[name[-1]]))
    if not wanted <= targets.keys():
        raise CheckpointError(
            "cannot hold the measured weights that lie outside the model, as in its criterion. "
            "Make that a submodule of the model, or leave it out of parameters=."
        )
    for key, value in adapter_names(model).items():
        if id(value) in targets and (name := _plain(_split(key))) not in targets[id(value)].names:
            targets[id(value)].names.append(name)
            targets[id(value)].is_in_adapter = True
    return list(targets.values())


def _candidates(
    entries: list[_Entry], targets: list[_Target], trained: list[_Target]
) -> list[_Candidate]:
    """Those for the shortest prefix of the model's names that has any. Failing that, the pairs of
    prefixes that match some of its weights, from which an error is made."""
    modules = [name[:-1] for target in trained for name in target.names]
    enclosing = tuple(parts[0] for parts in takewhile(_are_all_one, zip(*modules, strict=False)))
    by_last_part, near_misses = defaultdict(list), []
    for entry in entries:
        by_last_part[entry.name[-1]].append(entry.name)
    for depth in range(len(enclosing) + 1):
        anchors = {name[depth:] for target in (trained[0], trained[-1]) for name in target.names}
        prefixes = {
            name[:cut]: None
            for anchor in sorted(anchors)
            for name in by_last_part[anchor[-1]]
            for cut in reversed(range(len(name)))
            if _plain(name[cut:]) == anchor
        }
        found = [_candidate(prefix, enclosing[:depth], entries, targets) for prefix in prefixes]
        if whole := [each for each in found if all(target in each.found for target in trained)]:
            return whole
        near_misses += found
    return near_misses


def _are_all_one(parts: Name) -> bool:
    return len(set(parts)) == 1


def _candidate(
    prefix: Name, own_prefix: Name, entries: list[_Entry], targets: list[_Target]
) -> _Candidate:
    inside = [entry for entry in entries if entry.name[: len(prefix)] == prefix]
    # Of two names that differ only by a wrapper, the shorter is written last and stays.
    inside.sort(key=lambda entry: -len(entry.name))
    named = {own_prefix + _plain(entry.name[len(prefix) :]): entry for entry in inside}
    found = {target: [named[n] for n in target.names if n in named] for target in targets}
    return _Candidate(prefix, own_prefix, named, {t: own for t, own in found.items() if own})


def _chosen(candidates: list[_Candidate], trained: list[_Target], key: str | None) -> _Candidate:
    """The one that fits, or the one that comes nearest."""
    if key is not None:
        labels = list(dict.fromkeys(each.label for each in candidates))
        exact = [each for each in candidates if each.label == key]
        candidates = exact or [each for each in candidates if f".{key}." in f".{each.label}."]
        if not candidates:
            raise CheckpointError(f"has no weights under key={key!r}. It has some under {labels}.")
    distinct: list[_Candidate] = []
    for each in candidates:
        fits = not each.misshapen and all(target in each.found for target in trained)
        if fits and not any(map(each.equals, distinct)):
            distinct.append(each)
    if len(distinct) > 1:
        choices = " or ".join(f"key={each.label!r}" for each in distinct)
        raise CheckpointError(
            f"holds {len(distinct)} sets of weights that fit, such as a model and its average. "
            f"Choose with {choices}."
        )
    return max(distinct or candidates, key=lambda each: len(each.found) - len(each.misshapen) / 2)


def _refuse_misfits(chosen: _Candidate, targets: list[_Target], hint: str) -> None:
    """A file may leave out the whole frozen base, as an adapter does. But a layer that it has must
    come with its buffers, or its weights would meet another model's statistics."""
    if target := next(iter(chosen.misshapen), None):
        shape = tuple(chosen.found[target][0].value.shape)
        raise CheckpointError(
            f"has {target.key} in the shape {shape}, and the model in {tuple(target.value.shape)}. "
            f"{_BUILD_IT}"
        )
    depth = len(chosen.own_prefix)
    inside = [target for target in targets if target.names[0][:depth] == chosen.own_prefix]
    frozen = [target for target in inside if target.is_parameter and not target.is_trained]
    has_base = not frozen or any(target in chosen.found for target in frozen)
    if any(t.is_in_adapter and t.names[-1] in chosen.entries for t in inside):
        has_base = False  # PEFT may add the embeddings to an adapter
    layers = {name[:-1] for target in chosen.found for name in target.names}
    missing = [
        target
        for target in inside
        if target not in chosen.found
        and (
            has_base
            or target.is_trained
            or (not target.is_parameter and target.names[0][:-1] in layers)
        )
        and target.names[0][-1] != "num_batches_tracked"
    ]
    if weights := [target.key for target in missing if target.is_parameter]:
        raise CheckpointError(f"lacks {some_of(weights)}. {_BUILD_IT}{hint}")
    if missing:
        raise CheckpointError(
            f"lacks the buffers {some_of([target.key for target in missing])}, so its weights "
            "would meet those of another model. Save model.state_dict(), which has them."
        )


def _refuse_surplus(
    chosen: _Candidate, model: nn.Module, targets: list[_Target], entries: list[_Entry]
) -> None:
    """Weights for which the model has no place belong to a larger one. Those outside the prefix
    belong to an enclosing module, unless the model too has some outside its own."""
    used = [entry for own in chosen.found.values() for entry in own]
    unsaved = (chosen.entries.get(_plain(_split(name))) for name, _ in model.named_buffers())
    groups, known = {entry.group for entry in used}, {*map(id, used), *map(id, unsaved)}
    depth = len(chosen.own_prefix)
    is_enclosed = all(t.names[0][:depth] == chosen.own_prefix for t in targets if t.is_parameter)
    prefix = chosen.prefix if is_enclosed else ()
    surplus = [
        ".".join(entry.name)
        for entry in entries
        if entry.group in groups and entry.name[: len(prefix)] == prefix and id(entry) not in known
        if isinstance(entry.value, Tensor) and entry.value.is_floating_point()
    ]
    if surplus:
        raise CheckpointError(
            f"has {some_of(surplus)}, which the model lacks. {_BUILD_IT} If they do not belong to "
            "it, pass a state dict without them."
        )


def _checked(target: _Target, entries: list[_Entry]) -> Any:
    value, *others = (entry.value for entry in entries)
    if not all(_are_equal(value, other) for other in others):
        names = [".".join(entry.name) for entry in entries]
        raise CheckpointError(
            f"has different values for {some_of(names)}, which the model ties. {_BUILD_IT}"
        )
    if any(isinstance(leaf, Unread) for leaf in leaves(value, whole=(Tensor, Unread))):
        raise CheckpointError(
            f"has a pickled object in {target.key}, whose code is never run. If you trust the "
            "file, pass torch.load(path, weights_only=False)."
        )
    if not target.is_parameter or not target.value.is_floating_point():
        return value
    if not value.is_floating_point():
        raise CheckpointError(f"has {target.key} as {value.dtype}. Dequantise it first.")
    value = value.detach().to(target.value.dtype)
    if not value.isfinite().all():
        raise CheckpointError(
            f"has entries of {target.key} that are NaN or infinite in {value.dtype}. Check whether "
            "training had diverged."
        )
    return value


def _are_equal(first: Any, second: Any) -> bool:
    if first is second or not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return True
    return first.dtype == second.dtype and torch.equal(first.cpu(), second.cpu())
