"""The error for a loss or a point that the theory does not cover."""

NO_MINIMISER = (
    "The loss has no finite minimiser: cross-entropy on hard labels falls for ever as the logits "
    "grow, so there is no manifold. Use objective.under(LabelNoise(flip=...)) or label smoothing."
)


class AssumptionError(ValueError):
    """An assumption of the theory does not hold here. The message says which, and what to do."""


class NoGapError(AssumptionError):
    def __init__(self, message: str = "") -> None:
        super().__init__(
            message
            or "The Hessian has no spectral gap: its eigenvalues fade into rounding error, so its "
            "rank and the tangent space are not defined. Examples may be nearly equal, or the "
            "minimum flat."
        )


def saddle(eigenvalue: float) -> AssumptionError:
    return AssumptionError(
        f"The point is a saddle, not a minimiser: the Hessian has the eigenvalue {eigenvalue:.3g}. "
        "Move the start a little, for example away from all-zero weights."
    )
