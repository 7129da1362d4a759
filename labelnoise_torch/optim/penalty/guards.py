"""Refuse a graph whose second derivative is missing, or would be wrong without a word."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from ...support.graph import Graph, kind
from ...support.internals import function_of, unit_gradients
from ...support.nested import tensors_in

_INSIDE = "Run the model inside `with optimizer.noisy():`, and not only the loss"
_UNRELIABLE = {
    "CheckpointFunctionBackward": "Reentrant checkpointing allows none. Pass use_reentrant=False.",
    "CompiledFunctionBackward": f"Compiled code has none. {_INSIDE}, and compile no code that "
    "enters that context.",
    "WeightNormInterfaceBackward0": f"That of the fused weight norm is wrong. {_INSIDE}, and keep "
    "those layers out of checkpointing.",
}
# A saved tensor grows by this factor in a trial. A mask that is cut from it then hardly changes.
_GROWTH, _SHARE_AT_EDGES = 1 + 2**-5, 0.1


def _refusal(reason: str) -> RuntimeError:
    return RuntimeError(
        f"TracePenalty needs a second derivative, so no weight was changed. {reason}"
    )


def refuse_unreliable(graph: Graph) -> None:
    for name, node in {kind(node): node for node in graph.inputs}.items():
        if name in _UNRELIABLE:
            raise _refusal(_UNRELIABLE[name])
        if is_custom(node) and not _is_differentiable(node):
            raise _refusal(
                f"The backward of {name.removesuffix('Backward')} cannot be differentiated. Write "
                "that function in torch operations, or its backward from its saved inputs and "
                'outputs alone. With transformers, pass attn_implementation="sdpa". LabelNoise '
                "needs no second derivative."
            )


def is_custom(node: Any) -> bool:
    """Those of torch, as in DDP and FSDP2, hand the gradient on and must not be run on trial."""
    return isinstance(node, BackwardCFunction) and not function_of(node).__module__.startswith(
        "torch."
    )


def _is_differentiable(node: Any) -> bool:
    """Whether autograd sees all that this custom backward computes its result from."""
    held = [*node.saved_tensors, *tensors_in([*vars(node).values()])]
    held = [each for each in held if isinstance(each, Tensor) and each.is_floating_point()]
    given = [ones.requires_grad_(ones.is_floating_point()) for ones in unit_gradients(node)]

    def results() -> list[Tensor]:
        return list(tensors_in(node.apply(*(each.clone() for each in given))))

    try:
        first = results()
    except RuntimeError:  # as from .numpy() on a tensor that has a graph
        return False
    reached = Graph([each.grad_fn for each in first], []).inputs

    def is_seen(tensor: Tensor) -> bool:
        return tensor.requires_grad and get_gradient_edge(tensor).node in reached

    if not any(map(is_seen, given)):
        return False
    is_constant = (t.numel() == 1 or isinstance(t, nn.Parameter) for t in held)
    unseen = [
        tensor
        for tensor, constant in zip(held, is_constant, strict=True)
        if not is_seen(tensor) and (tensor.requires_grad or not constant)
    ]
    before = [each.detach().clone() for each in unseen]
    try:
        for tensor, copy in zip(unseen, before, strict=True):
            tensor.data.copy_(copy * _GROWTH)
        pairs = zip(first, results(), strict=True)
        return all((a != b).sum() <= _SHARE_AT_EDGES * a.count_nonzero() for a, b in pairs)
    finally:
        for tensor, copy in zip(unseen, before, strict=True):
            tensor.data.copy_(copy)


@contextmanager
def refusing_missing_derivatives() -> Iterator[None]:
    """torch's own error names neither the penalty nor a fix."""
    try:
        yield
    except RuntimeError as error:
        if "not implemented" not in str(error):
            raise
        raise _refusal(
            f"torch says: {str(error).rstrip('.')}. {_INSIDE}, which gives attention a plain "
            "kernel. Any other such layer or loss has to be replaced, as EmbeddingBag by Embedding "
            "and a mean. LabelNoise needs no second derivative."
        ) from error
