"""The trace, the diagonal and the spectrum of the Hessian. Start at ``trace.py``."""

from .data_errors import ExampleTraces, sample_stderr
from .diagonal import Diagonal, hessian_diagonal
from .estimate import TRACE_NAMES, Estimate, by_layer
from .gauss_newton import MATRICES, WhitenedJacobian, gauss_newton
from .root_diagonal import UnavailableError, root_diagonal
from .spectrum import SpectralDensity, spectral_density, top_eigenpairs, top_eigenvalues
from .survey import Population, Surveyed, TraceSurvey
from .tally import TRUSTED_COUNT
from .trace import checked_scale, hessian_trace
from .trace_methods import Measured, Request, traces_within
from .trace_parts import NORMS, PARTS
