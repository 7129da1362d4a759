"""The data of the classification demos."""

import contextlib
import io
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..support.commands import CommandError
from ..support.randomness import generator_for

_TRAINING_EXAMPLES = 300


@dataclass(frozen=True)
class Images:
    train: tuple[Tensor, Tensor]
    test: tuple[Tensor, Tensor]


def load(name: str, data_dir: Path, seed: int) -> Images:
    x, y = _digits() if name == "digits" else _fashion_mnist(data_dir)
    order = torch.randperm(len(x), generator=generator_for(torch.device("cpu"), seed, "split"))
    train, test = order[:_TRAINING_EXAMPLES], order[_TRAINING_EXAMPLES:5000]
    return Images((x[train], y[train]), (x[test], y[test]))


def _digits() -> tuple[Tensor, Tensor]:
    try:
        from sklearn.datasets import load_digits
    except ImportError as error:
        raise CommandError(
            "the digits come with scikit-learn, the `demo` extra. Run: pip install scikit-learn"
        ) from error
    x, y = load_digits(return_X_y=True)
    return torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y)


def _fashion_mnist(data_dir: Path) -> tuple[Tensor, Tensor]:
    from torchvision.datasets import FashionMNIST

    try:
        # torchvision's download bar is of use on a terminal only.
        with contextlib.redirect_stderr(sys.stderr if sys.stderr.isatty() else io.StringIO()):
            data = FashionMNIST(data_dir, download=True)
    except Exception as error:
        cause, folder = " ".join(str(error).split())[:80], data_dir / "FashionMNIST" / "raw"
        raise CommandError(
            f"Fashion-MNIST could not be downloaded or read ({cause}). "
            f"Put its four gunzipped files in {folder}, or set --data-dir."
        ) from error
    # Centred, which takes out one very steep direction.
    x = data.data[:5000].flatten(1) / 255
    return x - x.mean(0), data.targets[:5000]
