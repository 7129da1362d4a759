"""Which weights are measured, and what they are called."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

_EXAMPLE = 'such as ["head.*"] or model.head.parameters()'


def modules_of(*roots: nn.Module) -> list[nn.Module]:
    return list(dict.fromkeys(module for root in roots for module in root.modules()))


def _named(model: nn.Module, criteria: Sequence[nn.Module]) -> list[tuple[str, Tensor]]:
    """A tied parameter comes under each of its names."""
    roots = [("", model), *(("criterion", each) for each in criteria)]
    return [
        (name.replace("_orig_mod.", ""), parameter)
        for prefix, root in roots
        for name, parameter in root.named_parameters(prefix, remove_duplicate=False)
    ]


def chosen_weights(model: nn.Module, criteria: Sequence[nn.Module], choice: Any) -> list[Tensor]:
    """For the argument ``parameters`` of an ``Objective``."""
    if choice is None:
        return [p for p in model.parameters() if p.requires_grad]
    is_one = isinstance(choice, str | Tensor) or not isinstance(choice, Iterable)
    trainable = [(name, p) for name, p in _named(model, criteria) if p.requires_grad]
    weights = []
    for item in [choice] if is_one else choice:
        if isinstance(item, str):
            patterns = item, f"{item}.*"
            found = [p for name, p in trainable if any(fnmatchcase(name, e) for e in patterns)]
            if not found:
                names = ", ".join(name for name, _ in trainable[:3])
                raise ValueError(
                    f"parameters has {item!r}, which matches no trainable parameter. Their names "
                    f"are those of named_parameters(): {names}, ... To measure a frozen one, pass "
                    "the parameter itself."
                )
            weights += found
        elif isinstance(item, nn.Parameter) or (isinstance(item, Tensor) and _is_trained(item)):
            weights.append(item)
        else:
            raise TypeError(
                f"parameters must hold parameters or patterns of their names, {_EXAMPLE}, and "
                f"holds a {type(item).__name__}."
            )
    if not weights:
        raise ValueError(f"parameters is empty. Pass some, {_EXAMPLE}.")
    return weights


def _is_trained(tensor: Tensor) -> bool:
    return tensor.is_leaf and tensor.requires_grad


def named_weights(
    model: nn.Module, criteria: Sequence[nn.Module], weights: Sequence[Tensor]
) -> dict[str, Tensor]:
    """Each once: in the order of the model, then of the criteria, then as they are given."""
    if not weights:
        raise ValueError("model has no trainable parameters. Set requires_grad on some.")
    left = {id(weight): weight for weight in weights}
    named = {name: left.pop(id(p)) for name, p in _named(model, criteria) if id(p) in left}
    return named | {f"other_{place}": weight for place, weight in enumerate(left.values())}
