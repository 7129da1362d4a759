"""The running mean and variance of one part of the trace, on one batch."""

import math

import torch
from torch import Tensor

# Fewer samples can agree by chance, so they may not claim less variance than was expected.
TRUSTED_COUNT = 12
# With more independent examples than this in a batch, their scatter shows even in two samples.
FEW_COLUMNS = 8
# Samples whose scatter is this small against their size, in squares, differ by rounding alone.
_IDENTICAL = 1e-10


class Tally:
    """Samples have a row for each parameter, and columns that are independent of each other."""

    # The mean and the summed squared deviations of each parameter's row, and of each column.
    sampled: Tensor
    _row_squares: Tensor
    _means: Tensor
    _squares: Tensor

    def __init__(self, weight: float) -> None:
        self.weight, self.count, self.passes, self.is_exact = weight, 0, 0, False
        self.set_up_passes = 0  # those that no budget counts
        self.expected: Tensor | None = None  # the variance of each column in a sample, roughly
        self.enumerated: Tensor | None = None  # the directions that the samples leave out
        self._zero = torch.zeros((), dtype=torch.float64, device="cpu")
        self._known = self._known_columns = self._zero
        self.void_samples()

    @property
    def by_parameter(self) -> Tensor:
        """What the samples without rows add goes to each parameter as its own rows scatter."""
        if self._with_rows == self.count:
            return self._known + self.sampled
        rest = self._means.sum() - self.sampled.sum()
        scatter = self._row_squares + (not self._row_squares.any())
        return self._known + self.sampled + rest * scatter / scatter.sum()

    def by_column(self) -> tuple[Tensor, Tensor]:
        """The weighted value of each column, and the variance of that."""
        values = self.weight * (self._known_columns + self._means)
        pairs = self.count * (self.count - 1)
        return values, (self._squares * (self.weight**2 / pairs) if pairs else 0.0) + 0 * values

    def know(self, total: Tensor) -> None:
        """Take an exact ``total`` that the samples leave out."""
        total = total.cpu().double()
        self._known = self._known + total.sum(1)
        self._known_columns = self._known_columns + total.sum(0)

    def add(self, samples: list[Tensor]) -> None:
        """A sample with one dimension has only the totals of the columns."""
        pieces = torch.cat([each.flatten() for each in samples]).cpu().double()
        for flat, like in zip(pieces.split([s.numel() for s in samples]), samples, strict=True):
            sample = flat.view(-1, like.shape[-1])
            self.count += 1
            self.passes += 1
            if like.dim() > 1:
                self._with_rows += 1
                change = sample.sum(1) - self.sampled
                self.sampled = self.sampled + change / self._with_rows
                self._row_squares = self._row_squares + change.square() * (1 - 1 / self._with_rows)
            if self.count > 1 and sample.shape[1] != len(self._means):
                raise RuntimeError("The model's graph changed between two passes over one batch.")
            change = sample.sum(0) - self._means
            self._means = self._means + change / self.count
            self._squares = self._squares + change.square() * (1 - 1 / self.count)

    def enumerate(self, directions: Tensor, total: Tensor) -> None:
        """Take the exact ``total`` of some directions. The samples included them, and are void."""
        earlier = [] if self.enumerated is None else [self.enumerated]
        self.enumerated = torch.cat([*earlier, directions], 1)
        self.know(total)
        self.passes += directions.shape[1]
        self.void_samples()

    def void_samples(self) -> None:
        self.count = self._with_rows = 0
        self.sampled = self._row_squares = self._means = self._squares = self._zero

    @property
    def is_trusted(self) -> bool:
        """Whether the samples are enough to show their variance. Many like columns need few."""
        if self.count >= TRUSTED_COUNT or self.expected is None:
            return True
        expected = self.expected
        return bool(
            (self.count - 1) * expected.sum() ** 2 >= TRUSTED_COUNT * expected.square().sum()
        )

    def bound_for_squares(self) -> float:
        """While the samples are few: the most variance that their weighted mean can have.

        This holds for squared norms, whose variance is at most twice their mean squared.
        """
        if self.is_exact or not 0 < self.count < TRUSTED_COUNT or len(self._means) > FEW_COLUMNS:
            return 0.0
        return 2 * self.weight**2 * self._means.square().sum().item() / self.count

    def moments(self) -> tuple[float, float]:
        """The variance of the weighted mean, and its share in Satterthwaite's formula."""
        if self.is_exact or self.count < 2:
            return (0.0 if self.is_exact else math.inf), 0.0
        variances = self._squares * (self.weight**2 / (self.count * (self.count - 1)))
        floor = 0.0 if self.is_trusted or self.expected is None else self.expected.sum().item()
        size = self._means.square().sum().item()
        if self._squares.sum() <= _IDENTICAL * size:
            floor = max(floor, size)  # with few directions, the same signs can be drawn twice
        floor *= self.weight**2 / self.count
        if self.count < TRUSTED_COUNT and variances.sum() < floor:
            return floor, floor**2 / TRUSTED_COUNT
        return variances.sum().item(), variances.square().sum().item() / (self.count - 1)
