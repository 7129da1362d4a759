"""The split of the Hessian into the Gauss-Newton matrix and a remainder.

For a loss ``ℓ(z(x))`` of the model's outputs ``z``, with ``J = ∂z/∂x`` of shape ``(outputs, D)``:

    H = G + R        G = Jᵀ (∇²ℓ) J        R = Σₖ (∂ℓ/∂zₖ) ∇²zₖ

Each loss call gives a *root* ``S`` with ``S Sᵀ = ∇²ℓ``, which ``batch.roots()`` returns. For
cross-entropy with the probabilities ``p``, that is ``S Sᵀ = diag(p) − p pᵀ`` for each example.
Where ``ℓ`` is concave in some outputs, a second root holds what has to be subtracted. Terms outside
the known losses belong to ``R``.
"""

import warnings
from collections.abc import Sequence, Set
from functools import cached_property

import torch
from torch import Tensor

from ..linalg.vectors import Product
from ..losses import KNOWN_LOSSES, LossCall, Root
from ..objective import (
    LEFT_OUT,
    AveragedLoss,
    BatchLoss,
    PointLoss,
    batch_hessian,
    has_second_derivative,
    is_twice_differentiable,
    operator,
)
from ..support.graph import backward, filled, flattened

MATRICES = ("hessian", "gauss_newton")


def can_split(loss: PointLoss, batch: BatchLoss) -> bool:
    """Whether this batch has a known loss, and autograd can be trusted with its remainder."""
    return bool(batch.convex_calls) and has_second_derivative(loss, batch)


def is_network_alone(batch: BatchLoss, roots: Sequence[Root]) -> bool:
    """Whether ``R`` comes from the network alone. It does for a plain cross-entropy, and does not
    if the loss has curvature that the roots lack, such as that of weight decay."""
    return batch.is_plain_sum and all(root.is_whole for root in roots)


def curved_parameters(batch: BatchLoss, roots: Sequence[Root]) -> list[int]:
    """The parameters whose own block of ``R`` is not zero by the very shape of the graph.

    A ReLU network is piecewise linear in each parameter, and so has none. Probing the others too
    would add nothing to the mean, and their coupling would add variance.
    """
    if is_network_alone(batch, roots):
        return sorted(batch.output_graph.curved_parameters(batch.has_batch_statistics))
    return sorted(batch.graph.parameter_at.values())


def concave_roots(batch: BatchLoss, roots: Sequence[Root]) -> list[Root]:
    """The root of what has to be subtracted, for each of the outputs. Empty if that is nothing."""
    if not any(root.concave for root in roots):
        return []
    pairs = zip(roots, batch.convex_calls, strict=True)
    return [
        root.concave or call.root(0 * call.scale, call.outputs.detach()) for root, call in pairs
    ]


def _output_hessian_product(root: Root, change: Tensor, subtracts_concave: bool = True) -> Tensor:
    """``∇²ℓ`` times a ``change`` of the outputs."""
    product = root.apply(root.transpose(change))
    if not subtracts_concave or (concave := root.concave) is None:
        return product
    return product - concave.apply(concave.transpose(change))


def output_gradients(batch: BatchLoss) -> list[Tensor]:
    """``∂ℓ/∂z`` for each of the outputs, as constants."""
    return [call.gradient(call.scale) for call in batch.convex_calls]


def remainder_terms(
    batch: BatchLoss, roots: Sequence[Root], subtracts_concave: bool
) -> tuple[list[Tensor], list[Tensor]]:
    """Tensors and their cotangents, from which a backward pass gives a gradient whose derivative
    is ``H − G``. ``subtracts_concave`` says whether that ``G`` has its concave part taken off,
    which it always has if the network is alone."""
    if is_network_alone(batch, roots):
        return batch.outputs, output_gradients(batch)
    # The loss itself gives H. The other cotangents are zero here, and their derivative gives −G.
    pairs = zip(roots, batch.outputs, strict=True)
    others = [
        -_output_hessian_product(root, z - z.detach(), subtracts_concave) for root, z in pairs
    ]
    return [*batch.outputs, batch.value], [*others, torch.ones_like(batch.value)]


def route_of(done: Set[str], matrix: str) -> str:
    """The ``route`` of a trace or a diagonal, from the notes of what was ``done`` on any batch."""
    words = []
    if done & {"norms", "squares"}:
        reduction = "norms" if "norms" in done else "squares"
        how = "sampled" if done & {"sampled", "shared"} else "exact"
        source = " from the remainder's probes" if "shared" in done else ""
        words.append(f"{how} per-example Gauss-Newton {reduction}{source}")
        if "last layer" in done and how == "sampled":
            words.append("the last layer in closed form")
        if "pooled" in done:
            words.append(f"whole-batch {reduction} where examples interact or cannot be told apart")
        if done >= {"remainder", "closed"}:
            words.append("the remainder in closed form")
        elif "remainder" in done:
            kind = "deflated, " if "deflated" in done else ""
            kind += "stratified " if "hard" in done else ""
            words.append(f"{kind}Hutchinson on the remainder")
        elif matrix == "hessian":
            words.append("no remainder")
    if "whole" in done:
        words.append("Hutchinson")
    return " + ".join(words)


# Products with G


class WhitenedJacobian:
    """``A = Sᵀ J`` for one batch, so that ``G = Aᵀ A``. It maps ``(D,)`` to ``(sum(sizes),)``."""

    def __init__(self, loss: PointLoss, batch: BatchLoss, roots: Sequence[Root]) -> None:
        self._split, self._leaves, self._roots = loss.state.split, loss.leaves, roots
        self._outputs = batch.outputs
        self.sizes = [root.shape.numel() for root in roots]

    @cached_property
    def _transposed(self) -> tuple[list[Tensor], list[Tensor | None]]:
        """``Jᵀ c`` is linear in ``c``, so its derivative is ``J``: no forward mode is needed."""
        handles = [torch.zeros_like(output).requires_grad_() for output in self._outputs]
        return handles, backward(self._outputs, self._leaves, handles, create_graph=True)

    def _changes(self, v: Tensor) -> list[Tensor]:
        handles, gradients = self._transposed
        pairs = [(g, p) for g, p in zip(gradients, self._split(v), strict=True) if g is not None]
        return filled(backward([g for g, _ in pairs], handles, [p for _, p in pairs]), handles)

    def _pulled_back(self, cotangents: list[Tensor]) -> Tensor:
        return flattened(backward(self._outputs, self._leaves, cotangents), self._leaves)

    def apply(self, v: Tensor) -> Tensor:
        pairs = zip(self._roots, self._changes(v), strict=True)
        return torch.cat([root.transpose(change).reshape(-1) for root, change in pairs])

    def transpose(self, c: Tensor) -> Tensor:
        pieces = zip(self._roots, c.split(self.sizes), strict=True)
        return self._pulled_back([root.apply(piece.view(root.shape)) for root, piece in pieces])

    def signed_product(self, v: Tensor) -> Tensor:
        """``Aᵀ A v``, less the same for the concave parts."""
        pairs = zip(self._roots, self._changes(v), strict=True)
        return self._pulled_back([_output_hessian_product(root, change) for root, change in pairs])


def gauss_newton(loss: PointLoss) -> Product:
    """``Aᵀ A``, unchecked. It leaves out the concave parts, as conjugate gradients need."""

    def build(batch: BatchLoss) -> Product:
        jacobian = WhitenedJacobian(loss, batch, batch.roots())
        return lambda v: jacobian.transpose(jacobian.apply(v))

    return operator(loss, build)


def batch_product(loss: PointLoss, batch: BatchLoss, matrix: str) -> Product:
    """One of the ``MATRICES`` on one batch, acting on a vector."""
    if matrix == "hessian":
        return batch_hessian(loss, batch)
    return WhitenedJacobian(loss, batch, gauss_newton_roots(loss, batch)).signed_product


def product_with(loss: PointLoss, matrix: str) -> Product:
    """One of the ``MATRICES``, acting on a vector or on each row of a matrix."""
    return operator(loss, lambda batch: batch_product(loss, batch, matrix))


# Where G is asked for by itself: the losses that have none


class NoGaussNewtonError(ValueError):
    """``reason`` has the cause and its fix, without the advice that only suits ``matrix=``."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return (
            f"The Gauss-Newton matrix of this loss cannot be measured. {self.reason} "
            'Or use matrix="hessian".'
        )


def gauss_newton_roots(loss: PointLoss, batch: BatchLoss) -> list[Root]:
    """``batch.roots()``, if they give ``G`` once their ``concave`` parts are subtracted.

    Raises where they do not, and warns once for each ``loss`` where ``G`` leaves terms out.
    """
    has_warned = LEFT_OUT in loss.caveats
    roots = checked_roots(loss, batch, needs_products=True)
    if LEFT_OUT in loss.caveats and not has_warned:
        warnings.warn(
            "This loss has terms outside its known losses, such as weight decay. The Gauss-Newton "
            'matrix leaves them out. Use matrix="hessian" to include them.',
            stacklevel=1,
        )
    return roots


def checked_roots(loss: PointLoss, batch: BatchLoss, needs_products: bool) -> list[Root]:
    """As ``gauss_newton_roots``, without the warning. Products with ``G`` differentiate the
    backward pass, so they need it checked. Squares need that only for a custom backward."""
    if reason := _flaw_of_the_loss(loss, batch):
        raise NoGaussNewtonError(reason)
    needs_check = needs_products or batch.graph.has_custom_backward
    if needs_check and not is_twice_differentiable(loss, batch):
        raise NoGaussNewtonError(
            f"One of {sorted(batch.graph.unvouched_kinds)} has no usable second derivative. Write "
            "that operation in plain torch operations, and checkpoint with use_reentrant=False."
        )
    roots = batch.roots()
    for call, root in zip(batch.convex_calls, roots, strict=True):
        if not root.is_whole:
            raise NoGaussNewtonError(
                f"The second derivative of {call.name} in its outputs is not symmetric or not "
                "finite. Write it without a custom backward, and keep its roots off zero."
            )
    if not batch.has_known_form:
        loss.caveats.add(LEFT_OUT)
    return roots


def _flaw_of_the_loss(loss: PointLoss, batch: BatchLoss) -> str | None:
    """Why ``G`` is not defined, with the fix, or ``None`` if it is."""
    if loss.is_opaque:
        return (
            "Objective.from_function does not tell the model from its loss. "
            "Use Objective(model, data, criterion=...)."
        )
    if isinstance(batch, AveragedLoss):
        return (
            "Its mean over the label noise is no weighted sum of known losses. Write it for one "
            "example at a time as a CustomLoss, or measure it without the noise."
        )
    pairs = zip(batch.calls, batch.sensitivities, strict=True)
    used = [(call, slope) for call, slope in pairs if slope is not None and call.input.numel()]
    if not used:
        return (
            f"It calls no known loss ({KNOWN_LOSSES}) with the model's output as the first "
            "argument. Wrap your own in CustomLoss."
        )
    if len(used) > 1 and any(call.result.node in batch.output_graph.inputs for call, _ in used):
        return "The result of one known loss goes into another. Detach it there."
    return next(filter(None, (_flaw_of_a_call(batch, call, slope) for call, slope in used)), None)


def _flaw_of_a_call(batch: BatchLoss, call: LossCall, slope: Tensor) -> str | None:
    if slope.requires_grad:
        return (
            f"It is a curved function of {call.name}, such as a root, or weighs it by something "
            "that is trained. Measure a fixed weighted sum, or write it as a CustomLoss."
        )
    if not call.is_intact:
        return f"The input of {call.name} is changed in place after the call. Change a clone."
    if call not in batch.convex_calls:
        if not call.has_other_inputs:
            return f"It subtracts {call.name}. Leave that term out, or write it as a CustomLoss."
        return call.lack_of_root or (
            f"{call.name} has weights that are trained, or no second derivative, or it mixes too "
            "many outputs. Detach the weights, or use one of torch's losses."
        )
    if not call.is_canonical:
        return call.lack_of_root or (
            f"The logits cannot be recovered from the input of {call.name}, which is saturated or "
            "not normalised. Use log_softmax, or give logits to a loss that takes them."
        )
    return None
