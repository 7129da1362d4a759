from ..curvature.conftest import no_unexpected_fallback  # noqa: F401
