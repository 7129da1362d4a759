"""Running means of samples, and variances that hold even when the samples are few.

    variance of the mean of n samples = Σ (sample − mean)² / (n (n − 1))

A sample of a part of the trace has the shape ``(parameters, columns)``. Its columns are
independent, so their variances add up, and many columns show a variance in few samples.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from tqdm import tqdm

from ..support.rounding import SAME_VALUE

# Fewer samples can agree by chance, so they may not claim less variance than was expected.
TRUSTED_COUNT = 12
# With more independent examples than this in a batch, their scatter shows even in two samples.
FEW_COLUMNS = 8
_PROBES_AT_ONCE = 8  # so that a GPU is not made to wait after each


class Tally:
    """The running ``mean`` of some samples and their summed squared deviations, entry by entry."""

    def __init__(self) -> None:
        self.count = 0
        self.mean = self.squares = torch.zeros((), dtype=torch.float64, device="cpu")

    def add(self, sample: Tensor) -> None:
        """Welford's update. It takes ``sample`` over, which may be as large as the model."""
        self.count += 1
        if self.count == 1:
            self.mean, self.squares = sample, torch.zeros_like(sample)
            return
        change = sample.sub_(self.mean)
        self.mean.add_(change, alpha=1 / self.count)
        self.squares.addcmul_(change, change, value=1 - 1 / self.count)

    def variance(self) -> Tensor:
        """That of the mean. One sample shows none."""
        return self.squares / max(self.count * (self.count - 1), 1)


class RowScatter:
    """The variance of each row of a sample, from its columns. A row's own sums, of which there may
    be only two, would show it far less well. No sample is kept."""

    def __init__(self) -> None:
        self._squares = self._fourths = torch.zeros((), dtype=torch.float64, device="cpu")
        self._count = 0

    def add(self, samples: Sequence[Tensor]) -> None:
        """The differences of neighbours stand for the deviations."""
        for first, second in zip(samples[::2], samples[1::2], strict=False):
            squares = (first - second).square_().div_(2)
            self._squares = self._squares + squares.sum(1)
            self._fourths = self._fourths + squares.square_().sum(1)
            self._count += 1

    def variance(self, rows: Tally) -> Tensor:
        """That of the mean of each of the ``rows``, over its degrees of freedom: ``(2, rows)``."""
        own = torch.full_like(rows.mean, rows.count - 1)
        if not self._count:
            return torch.stack([rows.variance(), own])
        freedom = (self._squares.square() / self._fourths).nan_to_num()
        by_columns = self._squares / (self._count * rows.count)
        return torch.stack([by_columns.where(freedom > own, rows.variance()), freedom.maximum(own)])


class BatchTally:
    """The samples of one part on one batch, and what is known of it exactly.

    Attributes:
        weight: That of the batch.
        is_exact: Whether nothing is left to sample.
        rows: The tally of each parameter's sum over the columns.
        columns: The tally of each column's sum over the parameters.
        passes: Those that count against the budget. ``set_up_passes`` do not.
        expected: A forecast of each column's variance in one sample, where there is one.
        least: If not 0, a sample has at least this variance and the ``expected``, at any count.
        enumerated: The directions that are known exactly, and that the samples leave out.
    """

    def __init__(self, weight: float, keeps_cells: bool = False) -> None:
        self.weight, self.is_exact, self._keeps_cells = weight, False, keeps_cells
        self.passes = self.set_up_passes = 0
        self.expected: Tensor | None = None
        self.least = 0.0
        self.enumerated: Tensor | None = None
        self._known_rows = self._known_columns = torch.zeros((), dtype=torch.float64, device="cpu")
        self._known_cells = self._known_rows
        self.discard_samples()

    def discard_samples(self) -> None:
        self.rows, self.columns, self._scatter = Tally(), Tally(), RowScatter()
        self._cell_sums: Tensor | float = 0.0

    def add_exact(self, total: Tensor) -> None:
        """Take a ``(parameters, columns)`` total that the samples leave out."""
        total = total.cpu().double()
        self._known_rows = self._known_rows + total.sum(1)
        self._known_columns = self._known_columns + total.sum(0)
        if self._keeps_cells:
            self._known_cells = self._known_cells + total

    def add(self, samples: list[Tensor]) -> None:
        """A sample with one dimension has only the totals of the columns."""
        pieces = torch.cat([each.flatten() for each in samples]).cpu().double()
        with_rows = []
        for flat, like in zip(pieces.split([s.numel() for s in samples]), samples, strict=True):
            sample = flat.view(-1, like.shape[-1])
            if self.columns.count and sample.shape[1] != len(self.columns.mean):
                raise RuntimeError("The model's graph changed between two passes over one batch.")
            if like.dim() > 1:
                self.rows.add(sample.sum(1))
                with_rows.append(sample)
            self.columns.add(sample.sum(0))
            self.passes += 1
        self._scatter.add(with_rows)
        if self._keeps_cells:
            self._cell_sums = sum(with_rows, self._cell_sums)

    def cells(self) -> Tensor:
        """If it ``keeps_cells``, the weighted value of each parameter in each column."""
        return self.weight * (self._known_cells + self._cell_sums / max(self.rows.count, 1))

    def by_parameter(self) -> Tensor:
        """The share of each parameter. Samples that have only totals move the mean of the sum, and
        that change is spread over the parameters in proportion to their variances."""
        shares = self._known_rows + self.rows.mean
        if self.rows.count == self.columns.count:
            return shares
        return shares + (self.columns.mean.sum() - self.rows.mean.sum()) * self._proportions()

    def _proportions(self) -> Tensor:
        variances = self._scatter.variance(self.rows)[0]
        variances = variances if variances.any() else torch.ones_like(variances)
        return variances / variances.sum()

    def row_variances(self) -> Tensor | float:
        """Those of the weighted shares, over their terms in Satterthwaite's degrees of freedom:
        ``(2, parameters)``."""
        if self.is_exact or not self.rows.count:
            return 0.0
        variances, freedom = self._scatter.variance(self.rows)
        if self.rows.count < self.columns.count:
            variances = variances + variances.sum() * self._proportions().square()
        variances = self.weight**2 * variances + (math.inf if self.rows.count < 2 else 0)
        total, seen = self.variance()[0], self.weight**2 * self.columns.variance().sum()
        if (1 + SAME_VALUE) * seen < total < math.inf:
            # The samples agree more than was expected, so each row gets its part of that floor.
            floors = (total * (self.rows.mean / self.rows.mean.abs().sum()) ** 2).nan_to_num()
            freedom = freedom.where(variances >= floors, TRUSTED_COUNT)
            variances = variances.maximum(floors)
        return torch.stack([variances, variances.square() / freedom])

    def by_column(self) -> tuple[Tensor, Tensor]:
        """The weighted value of each column, and the variance of that."""
        values = self.weight * (self._known_columns + self.columns.mean)
        return values, (self.weight**2 * self.columns.variance()).expand_as(values)

    @property
    def is_trusted(self) -> bool:
        """Whether the samples are enough to show their variance. Many like columns need few."""
        count, expected = self.columns.count, self.expected
        if count >= TRUSTED_COUNT or expected is None:
            return True
        return bool((count - 1) * expected.sum() ** 2 >= TRUSTED_COUNT * expected.square().sum())

    def variance(self) -> tuple[float, float]:
        """That of the weighted mean, and its term in Satterthwaite's degrees of freedom."""
        columns = self.columns
        if self.is_exact or columns.count < 2:
            return (0.0 if self.is_exact else math.inf), 0.0
        variances = self.weight**2 * columns.variance()
        variance = variances.sum().item()
        floor, size = self.least, columns.mean.square().sum().item()
        if self.expected is not None and (self.least or not self.is_trusted):
            floor = max(floor, self.expected.sum().item())
        if columns.count < TRUSTED_COUNT and columns.squares.sum() <= SAME_VALUE**2 * size:
            floor = max(floor, size)  # with few directions, the same signs can be drawn twice
        floor *= self.weight**2 / columns.count
        if variance < floor:
            return floor, floor**2 / max(columns.count, TRUSTED_COUNT)
        return variance, variances.square().sum().item() / (columns.count - 1)

    def bound_for_squares(self) -> float:
        """While samples and columns are few, the most variance that the weighted mean can have.

        This holds for squared norms, whose variance is at most twice their mean squared.
        """
        columns = self.columns
        if (
            self.is_exact
            or not 0 < columns.count < TRUSTED_COUNT
            or len(columns.mean) > FEW_COLUMNS
        ):
            return 0.0
        return 2 * self.weight**2 * columns.mean.square().sum().item() / columns.count


def fill(
    tallies: Sequence[BatchTally], sample: Callable[[int], Sequence[Tensor]], passes: int, bar: tqdm
) -> None:
    """Add samples until the first tally has had so many passes. ``sample`` gives one for each
    tally, and is told how many came before."""
    first = tallies[0]
    while (more := min(passes - first.passes, _PROBES_AT_ONCE)) > 0:
        drawn = [sample(first.columns.count + number) for number in range(more)]
        for tally, own in zip(tallies, zip(*drawn, strict=True), strict=True):
            tally.add(list(own))
        bar.update(more)
