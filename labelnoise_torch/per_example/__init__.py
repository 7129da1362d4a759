"""The gradient of each example, read from the autograd graph of a whole batch.

Start at ``passes.py``. It finds the pair of factors (``factors.py``) of each use of a weight, and
reduces it to norms, squares or Gram blocks (``reductions.py``). The words of these files:

    place       a parameter's index among the trainable ones
    use         one appearance of a weight in one operation, such as a matrix product
    site        such an operation, where a weight meets the data (``sites.py``)
    δ, delta    the gradient at the output of a site
    layout      where a tensor keeps its examples
    pooled      a parameter whose examples cannot be told apart (``separation.py``)
    scale       how much each entry of a weight counts in a trace (``scales.py``)
"""

from .factors import ALL, Kernel, Layout, Matrix, Signs, Table, Use, chunks, dots, squared_norms
from .passes import ExampleJacobian, ExampleNorms, ExamplePasses, ExampleSquares, for_sampling
from .probes import WATCHED_PROBES, Probe, ProbeSites, dealt_out
from .reductions import GramFactor
from .rowwise import rowwise_layers
from .scales import SCALES, Scale, scale_named
from .separation import (
    Outcome,
    Separation,
    form_of,
    lasting_outcome,
    separate,
    separate_alike,
    undivided,
    wiring_of,
)
from .sites import falling_back
