"""The gradient of each example, read from the autograd graph of a whole batch."""

from .directions import for_sampling
from .factors import Factor
from .head import find_head, matrix_products
from .jacobian import ExampleJacobian
from .norms import ExampleNorms
from .operands import Layout, Matrix, Operand, Signs, Table, chunks
from .passes import ExamplePasses
from .recall import scaled
from .rowwise import rowwise_layers
from .separation import Separation, separate, undivided
from .squares import ExampleSquares, Squares

__all__ = [
    "ExampleJacobian",
    "ExampleNorms",
    "ExamplePasses",
    "ExampleSquares",
    "Factor",
    "Layout",
    "Matrix",
    "Operand",
    "Separation",
    "Signs",
    "Squares",
    "Table",
    "chunks",
    "find_head",
    "for_sampling",
    "matrix_products",
    "rowwise_layers",
    "scaled",
    "separate",
    "undivided",
]
