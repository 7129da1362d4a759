"""The trace, the diagonal and the spectrum of the Hessian. Start at ``trace.py``."""

from .diagonal import Diagonal, hessian_diagonal
from .gauss_newton import WhitenedJacobian, gauss_newton
from .root_diagonal import UnavailableError, root_diagonal
from .spectrum import SpectralDensity, spectral_density, top_eigenpairs, top_eigenvalues
from .survey import Population, Surveyed, TraceSurvey
from .tally import TRUSTED_COUNT
from .trace import Estimate, Request, hessian_trace, trace_within
from .trace_parts import NORMS, PARTS
