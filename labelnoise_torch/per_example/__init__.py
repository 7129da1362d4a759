"""The gradient of each example, read from the autograd graph of a whole batch.

Start at ``passes.py``. It finds the pair of factors (``factors.py``) of each use of a weight, and
reduces it to norms, squares or Gram blocks (``reductions.py``).
"""

from .factors import Layout, Matrix, Signs, Table, Use, chunks, dots, squared_norms
from .passes import ExampleJacobian, ExampleNorms, ExamplePasses, ExampleSquares, for_sampling
from .probes import WATCHED_PROBES, Probe, ProbeSites
from .reductions import Factor
from .rowwise import rowwise_layers
from .separation import Separation, separate, undivided
from .sites import CHANGED_FIELD_ERRORS

__all__ = [
    "CHANGED_FIELD_ERRORS",
    "WATCHED_PROBES",
    "ExampleJacobian",
    "ExampleNorms",
    "ExamplePasses",
    "ExampleSquares",
    "Factor",
    "Layout",
    "Matrix",
    "Probe",
    "ProbeSites",
    "Separation",
    "Signs",
    "Table",
    "Use",
    "chunks",
    "dots",
    "for_sampling",
    "rowwise_layers",
    "separate",
    "squared_norms",
    "undivided",
]
