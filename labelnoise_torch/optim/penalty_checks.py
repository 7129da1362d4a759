"""Where autograd's second derivative is not the one that the penalty needs.

- It is missing, or wrong: ``refuse_unreliable`` and ``refusing_missing_derivatives`` raise.
- A gradient reversal lies before the loss: ``Reversals`` finds it, and that call gets no penalty.
- It is ``0 / 0`` or ``0 · ∞``: ``drop_undefined_slopes`` makes it zero.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from ..losses import widened
from ..support.failures import Attempt, our_code, users_code
from ..support.graph import BATCH_NORMS, BILINEAR, KINKED, LINEAR, Graph, backward, kind, kinds
from ..support.internals import Node, function_of, unit_gradients
from ..support.nested import METADATA, tensors_in
from ..support.rounding import SAME_VALUE, epsilon

_INSIDE = "Run the model inside `with optimizer.noisy():`, and not only the loss"
_UNRELIABLE = {
    "CheckpointFunctionBackward": "Reentrant checkpointing allows none. Pass use_reentrant=False.",
    "CompiledFunctionBackward": f"Compiled code has none. {_INSIDE}, and compile no code that "
    "enters that context.",
    "WeightNormInterfaceBackward0": f"That of the fused weight norm is wrong. {_INSIDE}, and keep "
    "those layers out of checkpointing.",
}
# A check scales a saved tensor by this. A mask that is cut from it, such as x > 1, hardly changes.
_GROWTH = 1 + 2**-5
_SHARE_AT_EDGES = 0.1  # of the result's entries, which may change as they cross such a threshold

_DETACHING = (Tensor.detach, Tensor.data.__get__)  # type: ignore[attr-defined]
_SUMS = frozenset([Tensor.add, Tensor.add_, Tensor.sub, Tensor.sub_, torch.add, torch.sub])
_ARITHMETIC = frozenset([*_DETACHING, *_SUMS, Tensor.mul, Tensor.neg, torch.mul, torch.neg])
_COPYING = METADATA | {"view_as", "view", "clone", "contiguous", "detach", "new_tensor"}
_LONGEST_TRICK = 6  # arithmetic operations, in a reversal that is written with detach

# These give finite results from finite numbers. Every other node is watched.
_COMMON = kinds(
    "Sigmoid Tanh ThresholdBackward TanhBackward SigmoidBackward GeluBackward SoftmaxBackwardData "
    "NativeLayerNormBackward NativeBatchNormBackward ConvolutionBackward NativeDropoutBackward "
    "MaxPool2DWithIndicesBackward AvgPool2DBackward SliceBackward SelectBackward "
    "EmbeddingDenseBackward"
)
_SAFE = LINEAR | KINKED | frozenset(BILINEAR) | {"AccumulateGrad"}
_MASKING = kinds("NanToNum Where MaskedFill IndexPut")
_PIECEWISE_LINEAR = _SAFE - _MASKING - BATCH_NORMS  # whose backward passes only multiply and add
_PRODUCTS = kinds("Mul")
_PASSING_ON = _PRODUCTS | kinds("Add Sub Rsub Neg")


def _refusal(reason: str) -> RuntimeError:
    return RuntimeError(
        f"TracePenalty needs a second derivative, so no weight was changed. {reason}"
    )


def refuse_unreliable(graph: Graph) -> None:
    """Raise if a node's second derivative is missing, or would be wrong without an error."""
    for name, node in {kind(node): node for node in graph.inputs}.items():
        if name in _UNRELIABLE:
            raise _refusal(_UNRELIABLE[name])
        if _is_custom(node) and not _is_differentiable(node):
            raise _refusal(
                f"The backward of {name.removesuffix('Backward')} cannot be differentiated. Write "
                "that function in torch operations, or its backward from its saved inputs and "
                'outputs alone. With transformers, pass attn_implementation="sdpa". LabelNoise '
                "needs no second derivative."
            )


def _is_custom(node: Any) -> bool:
    """Those of torch, as in DDP and FSDP2, hand the gradient on and must not be run by a check."""
    return isinstance(node, BackwardCFunction) and not function_of(node).__module__.startswith(
        "torch."
    )


def _run_backward(node: Node, gradients: list[Tensor]) -> list[Tensor]:
    copies = [each.clone() for each in gradients]
    with users_code:
        return tensors_in(node.apply(*copies))


def _is_differentiable(node: Any) -> bool:
    """Whether autograd sees all that this custom backward computes its result from. The saved
    tensors that it does not see are scaled, and the result must not follow them."""
    held = [*node.saved_tensors, *tensors_in([*vars(node).values()])]
    held = [each for each in held if isinstance(each, Tensor) and each.is_floating_point()]
    given = [ones.requires_grad_(ones.is_floating_point()) for ones in unit_gradients(node)]

    def results() -> list[Tensor]:
        return _run_backward(node, given)

    with Attempt() as attempt:
        first = results()
    if attempt.error is not None:  # as from .numpy() on a tensor that has a graph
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


def _is_close(one: Tensor, other: Tensor, rtol: float) -> bool:
    one, other = (widened(each.detach().to_dense()) for each in (one, other))
    return one.shape == other.shape and bool((one - other).norm() <= rtol * other.norm())


def _rtol(like: Tensor) -> float:
    """A few roundings: in half precision ``support.rounding`` would take 0.5 for 1."""
    return max(4 * epsilon(like), SAME_VALUE)


def _is_rescaled(given: Any, found: Any) -> bool:
    """Whether ``found`` is ``given`` times one number other than 1."""
    if not (isinstance(found, Tensor) and isinstance(given, Tensor) and found.shape == given.shape):
        return False
    wide, rtol = widened(given.detach().to_dense()), _rtol(given)
    factor = (found.detach().to_dense() * wide).sum() / wide.square().sum()
    return _is_close(factor * wide, found, rtol) and abs(factor.item() - 1) > rtol


def _ramp(like: Tensor) -> Tensor:
    """A gradient to test with, whose entries all differ."""
    return torch.linspace(1, 2, like.numel(), device=like.device).to(like).view(like.shape)


def _has_history(value: Any) -> bool:
    return isinstance(value, Tensor) and value.grad_fn is not None and value.is_floating_point()


class Reversals:
    """Finds the places that leave a value as it is, and reverse or rescale its gradient.

    The penalty's gradient crosses such a place in part once and in part twice, so before it the sum
    is the gradient of nothing. One is written as an ``autograd.Function``, as a hook, or as a trick
    with ``detach``. Every torch call of a penalised step goes through ``call``.
    """

    def __init__(self) -> None:
        self._tricks: set[Node] = set()
        self._rescalings = [0]  # by hooks, which hold this: holding nodes would make a cycle
        self._recent: deque[tuple[Any, Tensor]] = deque(maxlen=_LONGEST_TRICK)
        self._changed: set[Node] = set()  # whose results a custom forward has computed with

    def call(self, func: Any, args: tuple, options: dict) -> Any:
        """Run a torch call, and note what it shows of a reversal."""
        if func is Tensor.register_hook and _has_history(args[0]):
            return func(args[0], partial(_counting, self._rescalings, args[1]))
        result = func(*args, **options)
        if not torch.is_grad_enabled():
            is_copy = func is Tensor.mul and isinstance(args[1], int | float) and args[1] == 1
            if not is_copy and getattr(func, "__name__", "") not in _COPYING:
                self._changed.update(each.grad_fn for each in tensors_in(args))
        elif func in _ARITHMETIC:
            if func in _SUMS and any(earlier in _DETACHING for earlier, _ in self._recent):
                self._look_for_a_trick(result, args)
            self._recent.extend((func, each) for each in filter(_has_history, args))
        return result

    def _look_for_a_trick(self, result: Tensor, terms: tuple) -> None:
        """A sum of a trained term and a detached one, with the value of an earlier tensor."""
        if not _has_history(result) or all(each.requires_grad for each in tensors_in(terms)):
            return
        for _, earlier in self._recent:
            if earlier is not result and _is_close(result, earlier, _rtol(result)):
                given = _ramp(result)
                (found,) = backward([result], [earlier], [given])
                if _is_rescaled(given, found):
                    self._tricks.add(result.grad_fn)

    @contextmanager
    def watching(self, graph: Graph) -> Iterator[None]:
        """Around a backward pass that creates a graph, which shows what the hooks do."""
        self._rescalings[0] = 0

        @our_code
        def compare(found: tuple, given: tuple) -> None:
            if any(map(_is_rescaled, given, found)):
                self._rescalings[0] += 1

        with ExitStack() as hooks:
            for node in graph.inputs:
                if kind(node) == "BackwardHookFunctionBackward":  # of a module's hook
                    hooks.enter_context(node.register_hook(compare))
            yield

    def lie_in(self, graph: Graph, remembered: Callable[[Hashable, Any], bool]) -> bool:
        """Whether this graph has a reversal. It is known once the watched pass is over."""

        @torch.no_grad()
        def reverses(node: Node) -> bool:
            if not self._changed.isdisjoint(filter(None, graph.inputs[node])):
                return False
            given = list(map(_ramp, unit_gradients(node)))
            found = _run_backward(node, given)
            return any(map(_is_rescaled, given, found))

        if self._rescalings[0] or not self._tricks.isdisjoint(graph.inputs):
            return True
        customs = filter(_is_custom, graph.inputs)
        return any(remembered(function_of(node), partial(reverses, node)) for node in customs)


def _counting(count: list[int], hook: Callable[[Tensor], Any], gradient: Tensor) -> Any:
    """The user's tensor hook, counted if it rescales the gradient in a pass of ours."""
    found = hook(gradient)
    if torch.is_grad_enabled() and found is not gradient and _is_rescaled(gradient, found):
        count[0] += 1
    return found


def drop_undefined_slopes(parts: Sequence[Tensor], forward: Graph) -> None:
    """Keep autograd's ``0 / 0`` and ``0 · ∞`` out of the nodes that a backward pass over
    ``forward`` has made for these ``parts``.

    They arise in the second derivative of a norm of a row that is always zero, as in Swin V2's
    padded windows, and of a saturated ``logaddexp`` or Mish. Such an entry cannot move the loss, so
    its part of the gradient is zero.
    """
    if forward.kinds <= _PIECEWISE_LINEAR:
        return
    made = Graph([part.grad_fn for part in parts], [], stop=forward.inputs)
    unsafe: set[Node] = set()
    # A forward pass with masks may hold a NaN itself, as the softmax of a masked row does.
    safe = _SAFE if forward.kinds & _MASKING else _SAFE | _COMMON
    for node, inputs in made.inputs.items():
        name = kind(node)
        # A product may have kept a NaN that a mask removes further on.
        if name not in safe or (name in _PASSING_ON and not unsafe.isdisjoint(inputs)):
            unsafe.add(node)
            if name not in safe or name in _PRODUCTS:
                node.register_hook(_defined)


def _defined(results: tuple[Tensor | None, ...], given: tuple[Tensor | None, ...]) -> tuple:
    """What arrives infinite stays so, as does an overflow of float16: ``GradScaler`` needs both."""
    if all(r is None or (r.is_cpu and r.sum().isfinite()) for r in results):
        return results  # on an accelerator, asking that would wait for it
    sums = [each.sum(dtype=torch.float32) for each in given if each is not None]
    if not sums:
        return results
    is_sound = torch.stack(sums).isfinite().all()

    def defined(result: Tensor) -> Tensor:
        infinities = (torch.inf, -torch.inf) if result.dtype == torch.float16 else (0.0, 0.0)
        return torch.where(is_sound, result.nan_to_num(0.0, *infinities), result)

    return tuple(r if r is None or r.layout != torch.strided else defined(r) for r in results)
