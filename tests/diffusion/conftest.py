from ..manifold.conftest import as_if_large

__all__ = ["as_if_large"]
