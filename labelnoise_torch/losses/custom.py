"""A user's own loss, made known to the noise and to the measurements."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function, has_torch_function

from ..support.validation import one_of

LEVEL_NAMES = {"classes": "flip", "binary": "flip", "real": "std"}


class CustomLoss(nn.Module):
    """Your own loss, which then gets label noise and measurements as torch's losses do.

    Calling it with ``(output, target)`` gives the mean over the examples.

    Args:
        fn: ``fn(output, target)`` returns one loss for each example, of shape ``(N,)``.
        labels: ``"classes"`` for class indices or rows of probabilities, ``"binary"`` for zeros
            and ones, or ``"real"`` for regression. The first two take ``flip``, the last ``std``.

    >>> log_cosh = CustomLoss(lambda z, y: (z - y).cosh().log().mean(1), labels="real")
    >>> log_cosh(torch.zeros(4, 2), torch.ones(4, 2))
    tensor(0.4338)
    """

    def __init__(self, fn: Callable[[Tensor, Tensor], Tensor], *, labels: str) -> None:
        super().__init__()
        if not callable(fn):
            raise TypeError(f"fn must be a function of (output, target), got {type(fn).__name__}.")
        self.fn, self.labels = fn, one_of("labels", labels, LEVEL_NAMES)

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        """The mean of ``fn``.

        Args:
            output: The model's output, with the examples along its first axis.
            target: The clean labels, likewise.
        """
        if not all(isinstance(each, Tensor) and each.dim() for each in (output, target)):
            raise TypeError(
                "A CustomLoss takes two tensors, each with the examples along its first axis. "
                "Join several outputs with torch.cat, or use optimizer.perturb(target)."
            )
        # Compiled code would inline the function, and no mode would see the call.
        call = torch.compiler.disable(custom_loss) if is_dynamo_compiling() else custom_loss
        return call(output, target, loss=self)

    def extra_repr(self) -> str:
        """What ``print(model)`` shows of it."""
        return f"labels={self.labels!r}"


def losses_by_example(loss: CustomLoss, output: Tensor, target: Tensor) -> Tensor:
    terms, count = loss.fn(output, target), len(output)
    if not isinstance(terms, Tensor) or terms.shape[:1] != (count,) or terms.numel() != count:
        found = f"shape {tuple(terms.shape)}" if isinstance(terms, Tensor) else type(terms).__name__
        raise ValueError(
            f"The function of a CustomLoss must return one value for each example, of shape "
            f'({count},), but returned {found}. Use reduction="none", and average each example\'s '
            "terms with .flatten(1).mean(1). For a loss that only gives the mean of a batch, use "
            "optimizer.perturb(target) instead."
        )
    return terms.reshape(count)


def custom_loss(output: Tensor, target: Tensor, loss: CustomLoss) -> Tensor:
    """Shows itself to a mode, as torch's own loss functions do."""
    if has_torch_function((output, target)):
        return handle_torch_function(custom_loss, (output, target), output, target, loss=loss)
    return losses_by_example(loss, output, target).mean()
