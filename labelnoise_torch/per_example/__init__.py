"""The gradient of each example, read from the autograd graph of a whole batch.

Start at ``passes.py``. It finds the pair of factors (``factors.py``) of each use of a weight, and
reduces it to norms, squares or Gram blocks (``reductions.py``).
"""

from .factors import Layout, Matrix, Signs, Table, Use, chunks, dots, squared_norms
from .passes import ExampleJacobian, ExampleNorms, ExamplePasses, ExampleSquares, for_sampling
from .probes import WATCHED_PROBES, Probe, ProbeSites
from .reductions import GramFactor
from .rowwise import rowwise_layers
from .separation import Separation, separate, undivided
from .sites import CHANGED_FIELD_ERRORS
