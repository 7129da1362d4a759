"""The families that are recognised. A new loss is one new file, listed here."""

from .binary_cross_entropy import BinaryCrossEntropy
from .cross_entropy import CrossEntropy
from .family import LossCall
from .squared_error import SquaredError

_FAMILIES: list[type[LossCall]] = [SquaredError, CrossEntropy, BinaryCrossEntropy]

FAMILY_OF = {function: family for family in _FAMILIES for function in family.functions}
KNOWN_LOSSES = ", ".join(function.__name__ for function in FAMILY_OF)
