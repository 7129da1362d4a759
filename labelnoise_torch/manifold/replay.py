"""What a flow needs at each point of a small model, recorded once and then replayed."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..accelerators.tape import OtherPathError, Tape
from ..support.memory import raise_if_out_of_memory
from ..support.validation import validating
from .derivatives import Derivatives
from .gram import factored_gram
from .linearisation import Linearisation
from .precision import HALF_THE_DIGITS, epsilon

_CALLS_BEFORE_TAPE = 2  # a single drift would not repay the recording
_LEAST_PIVOT = 1e-3  # against the largest: the Gram matrix then gives some nine digits

Function = Callable[[Tensor], Sequence[Tensor]]


class Replayed:
    """``results(jacobian, least_norm, rows)`` as a function of some rows, of which the first is the
    point. It gives ``None`` where the caller has to find them its own way.

    It never forms ``A``. That takes more Python, which a replay does not pay for.
    """

    def __init__(
        self,
        derivatives: Derivatives,
        scales: Tensor | None,
        results: Callable[[Linearisation, Callable[[Tensor], Tensor], Tensor], list[Tensor]],
    ) -> None:
        self._derivatives, self._scales, self._results = derivatives, scales, results
        self._calls = 0 if derivatives.is_small else _CALLS_BEFORE_TAPE
        self._tape: Tape | None = None

    def _function(self, rows: Tensor) -> list[Tensor]:
        jacobian = Linearisation(self._derivatives, rows[0])
        with validating():  # the model's own branches are all in its forward pass
            gram = factored_gram(jacobian, self._scales, rows.dtype).matrix
            factor, failure = torch.linalg.cholesky_ex(gram)

            def least_norm(outputs: Tensor) -> Tensor:
                move = jacobian.transpose(torch.cholesky_solve(outputs[:, None], factor)[:, 0])
                return move if self._scales is None else move * self._scales

            return [factor.diagonal(), failure, *self._results(jacobian, least_norm, rows)]

    def _tried_tape(self, rows: Tensor, truth: Function) -> Tape | None:
        """If it agrees with the truth at a point far from its own."""
        far = rows.clone()
        with self._derivatives.objective.alone_at(rows[0]) as loss:
            far[0] = loss.distant_point(0.1)
        try:
            tape, rtol = Tape(self._function, rows), epsilon(rows, HALF_THE_DIGITS)
            pairs = zip(tape(far)[2:], truth(far), strict=True)
            return tape if all((a - b).norm() <= rtol * b.norm() for a, b in pairs) else None
        except Exception as error:  # the model stays right, whatever a replay cannot do
            raise_if_out_of_memory(error)
            return None

    def __call__(self, rows: Tensor, truth: Function | None = None) -> list[Tensor] | None:
        """Only calls that say how to find the ``truth`` count towards a recording."""
        if truth is not None:
            self._calls += 1
            if self._calls == _CALLS_BEFORE_TAPE:
                self._tape = self._tried_tape(rows, truth)
        if self._tape is None:
            return None
        try:
            pivots, failure, *results = self._tape(rows)
            least, most = pivots.aminmax()
            if not failure and least > _LEAST_PIVOT * most:
                return results
        except OtherPathError:
            pass
        self._tape = None  # a path that has come here will stay
        return None


class Replays:
    """``motion`` is ``P S ∇ tr(S H)`` and Newton's step. ``tangent`` projects a second row."""

    def __init__(self, derivatives: Derivatives, scales: Tensor | None) -> None:
        def motion(jacobian: Linearisation, least_norm: Callable, _: Tensor) -> list[Tensor]:
            gradient = jacobian.trace_gradient(scales)
            move = gradient if scales is None else gradient * scales
            return [move - least_norm(jacobian.apply(move)), least_norm(jacobian.residual)]

        def tangent(jacobian: Linearisation, least_norm: Callable, rows: Tensor) -> list[Tensor]:
            return [rows[1] - least_norm(jacobian.apply(rows[1]))]

        self.motion, self.tangent = (Replayed(derivatives, scales, f) for f in (motion, tangent))
