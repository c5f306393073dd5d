"""What SciPy's and CuPy's iterative solvers ask of a matrix."""

import numbers
from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator

from .. import _dtypes
from .._runtime import fetch_to_host, view


def _is_number(x: Any) -> bool:
    return isinstance(x, numbers.Number | np.generic) or (isinstance(x, np.ndarray) and x.ndim == 0)


def _beside(x: Any, result: Any) -> Any:
    """SciPy goes on with NumPy's operations, also where the matrix is on a GPU."""
    if isinstance(x, np.ndarray) and not isinstance(result, np.ndarray):
        return fetch_to_host(view("the result", result))
    return result


class Operator(LinearOperator):
    """Some solvers, such as `expm_multiply`, take only a `LinearOperator`.

    That class's own methods would turn every array into NumPy's, so those that take arrays are replaced. A
    subclass has `_times`, `_adjoint_times`, `_from_the_left` and `_scaled`.
    """

    ndim = 2
    # SciPy 1.18 sets this in its constructor, which would also assign to `shape` and `dtype`.
    _xp = getattr(LinearOperator((1, 1), abs, dtype=float), "_xp", None)

    def matvec(self, x: Any) -> Any:
        """`self @ x`. A NumPy array gives a NumPy array, wherever the matrix is."""
        return _beside(x, self._times(x))

    def rmatvec(self, x: Any) -> Any:
        """The conjugate transpose times `x`, as in SciPy. It reads the values where they are."""
        return _beside(x, self._adjoint_times(x))

    def matmat(self, x: Any) -> Any:
        """`matvec`, for a matrix."""
        return self.matvec(x)

    def rmatmat(self, x: Any) -> Any:
        """`rmatvec`, for a matrix."""
        return self.rmatvec(x)

    _matvec, _rmatvec, _matmat, _rmatmat = matvec, rmatvec, matmat, rmatmat

    def dot(self, x: Any) -> Any:
        """A multiple for a number, SciPy's product of operators for an operator, and else `matvec`."""
        if _is_number(x):
            return self._scaled(_dtypes.number("the factor", x))
        return super().dot(x) if isinstance(x, LinearOperator) else self.matvec(x)

    def __call__(self, x: Any) -> Any:
        return self.matvec(x)

    def __matmul__(self, b: Any) -> Any:
        return super().dot(b) if isinstance(b, LinearOperator) else self._times(b)

    def __rmatmul__(self, x: Any) -> Any:
        return self._from_the_left(x)

    def __mul__(self, x: Any) -> Any:
        # With an array, SciPy's operators mean the matrix product and its sparse arrays the element-wise one.
        return self.dot(x) if _is_number(x) or isinstance(x, LinearOperator) else NotImplemented

    def __rmul__(self, x: Any) -> Any:
        return self.dot(x) if _is_number(x) else NotImplemented

    def __truediv__(self, x: Any) -> Any:
        return self.dot(1 / _dtypes.number("the divisor", x)) if _is_number(x) else NotImplemented

    def __neg__(self) -> Any:
        return self._scaled(-1)
