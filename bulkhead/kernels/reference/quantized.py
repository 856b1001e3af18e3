"""Products with a matrix that is kept in fewer bits."""

from torch import Tensor

from bulkhead.kernels.matrices import Matrix, dequantize
from bulkhead.kernels.reference.layers import linear


def product(hidden: Tensor, matrix: Matrix) -> Tensor:
    """[tokens, inputs] times the transpose of a matrix in any format, plus its bias."""
    weight = dequantize(matrix, hidden.dtype)[:, : hidden.shape[1]]
    return linear(hidden, weight, matrix.bias)
