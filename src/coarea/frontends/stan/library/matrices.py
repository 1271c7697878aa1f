"""Linear algebra, and the kernels of Gaussian processes."""

from functools import partial
from typing import Any

import jax.scipy.linalg
import numpy as np

from coarea.frontends.stan.library.containers import as_matrix, reshaped
from coarea.frontends.stan.library.eigen import eigenvectors
from coarea.frontends.stan.library.operators import INFIX, multiply, power, solve, transpose
from coarea.frontends.stan.library.scalars import sqrt
from coarea.frontends.stan.values import (
    Function,
    StanError,
    Value,
    apply,
    by_lane,
    elementwise,
    flat,
    mismatch,
    padded,
    xp,
)


def _square(function: Function, axes: str = "rc") -> Function:
    def of_square(x: Value) -> Value:
        _require_square(x)
        return apply(function, axes, x)

    return of_square


def _require_square(x: Any) -> None:
    if x.shape[-2] != x.shape[-1]:
        raise StanError(f"the matrix must be square, but its size is {list(x.shape[-2:])}.")


def is_symmetric(x: Any) -> Any:
    _require_square(x)
    return (abs(x - xp.swapaxes(x, -1, -2)) <= 1e-8).all(axis=(-1, -2))


def symmetric(x: Any) -> Any:
    """NaN unless it is symmetric to Stan's tolerance."""
    return x + xp.where(is_symmetric(x), 0.0, np.nan)[..., None, None]


def cholesky(x: Any) -> Any:
    return xp.linalg("cholesky", symmetric(x))


def diagonal(x: Any) -> Any:
    """As a slice, through which `with_exact_logs` can follow each element."""
    *leading, rows, columns = x.shape
    stride = columns + 1
    return x.reshape(*leading, rows * columns)[..., : min(rows, columns) * stride : stride]


def solve_lower(factor: Any, y: Any) -> Any:
    _require_square(factor)
    return by_lane(partial(jax.scipy.linalg.solve_triangular, lower=True))(factor, y)


def _divide_lower(factor: Value, y: Value) -> Value:
    return apply(solve_lower, y.axes, factor, y)


def _dot(axis: int | None, axes: str, x: Value, y: Value | None = None) -> Value:
    products = elementwise(lambda x, y: x * y, x.real(), y or x)
    if axis is None:
        return apply(lambda x: flat(x).sum(axis=1), "", products)
    return apply(lambda x: x.sum(axis=axis), axes, as_matrix(products))


def _scaled(axis: int, matrix: Value, scales: Value) -> Value:
    if matrix.shape[axis - 1] != scales.shape[0]:
        raise mismatch(matrix, scales)
    return apply(lambda x, d: x * xp.expand_dims(d, 3 - axis), "rc", matrix, scales)


def _diag_matrix(x: Value) -> Value:
    return apply(lambda x: xp.where(np.eye(x.shape[1], dtype=bool), x[:, None], 0.0), "rc", x)


def _add_diag(matrix: Value, added: Value) -> Value:
    rows, columns = matrix.shape
    if added.shape not in ((), (min(rows, columns),)):
        raise mismatch(matrix, added)
    positions = np.minimum(np.arange(rows), min(rows, columns) - 1)
    on_diagonal = np.eye(rows, columns, dtype=bool)

    def add(matrix: Any, added: Any) -> Any:
        added = added[:, positions] if added.ndim == 2 else added
        return matrix + xp.where(on_diagonal, padded(added, 3), 0.0)

    return apply(add, "rc", matrix, added.real())


def _quad_form(a: Value, b: Value) -> Value:
    return multiply(transpose(b), multiply(a, b))


def _trace(x: Value) -> Value:
    return apply(lambda x: diagonal(x).sum(axis=1), "", x) if x.axes else x


def _tcrossprod(x: Value) -> Value:
    return multiply(x, transpose(x))


def _lower(x: Value) -> Value:
    return apply(xp.tril, "rc", x)


def _squared_distance(x: Value, y: Value) -> Value:
    return _dot(None, "", INFIX["-"](x, y))


def _chol2inv(factor: Value) -> Value:
    inverse = apply(lambda x: solve_lower(x, np.eye(x.shape[1])[None]), "rc", factor)
    return _tcrossprod(transpose(inverse))


def _matrix_exp(x: Value) -> Value:
    return _square(by_lane(jax.scipy.linalg.expm))(x)


def _sparse_product(m: Value, n: Value, w: Value, v: Value, u: Value, b: Value) -> Value:
    columns, starts = v.known("an index")[0] - 1, u.known("an index")[0]
    if b.shape != (n.size(),) or ((columns < 0) | (columns >= n.size())).any():
        raise StanError("a column of the sparse matrix is out of range.")
    rows, size = np.repeat(np.arange(m.size()), np.diff(starts)), m.size()
    product = by_lane(lambda w, b: jax.ops.segment_sum(w * b[columns], rows, size))
    return apply(product, "r", w, b)


def _kernel(of_distance: Function, is_squared: bool, *values: Value) -> Value:
    *inputs, magnitude, length = values
    first, second = (
        x if len(x.axes) == 2 else reshaped(x, "ar", *x.shape, 1) for x in (inputs * 2)[:2]
    )

    def covariance(x: Any, y: Any, magnitude: Any, length: Any) -> Any:
        squares = (x[:, :, None] - y[:, None]) ** 2
        if length.ndim == 2:
            squares, length = squares / length[:, None, None] ** 2, np.ones(1)
        total, length = squares.sum(axis=3), padded(length, 3)
        distance = total / length**2 if is_squared else sqrt(total) / length
        scale = padded(magnitude, 3)
        return xp.where((scale > 0) & (length > 0), scale**2, np.nan) * of_distance(distance)

    return apply(covariance, "rc", first, second, magnitude.real(), length.real())


def _matern52(r: Any) -> Any:
    return (1 + 5**0.5 * r + 5 / 3 * r**2) * xp.exp(-(5**0.5) * r)


FUNCTIONS: dict[str, Function] = {
    "add_diag": _add_diag,
    "chol2inv": _chol2inv,
    "cholesky_decompose": _square(cholesky),
    "columns_dot_product": partial(_dot, 1, "c"),
    "columns_dot_self": partial(_dot, 1, "c"),
    "crossprod": lambda x: _tcrossprod(transpose(x)),
    "csr_matrix_times_vector": _sparse_product,
    "determinant": _square(partial(xp.linalg, "det"), ""),
    "diag_matrix": _diag_matrix,
    "diag_post_multiply": lambda matrix, scales: _scaled(2, matrix, scales),
    "diag_pre_multiply": lambda scales, matrix: _scaled(1, matrix, scales),
    "diagonal": lambda x: apply(diagonal, "r", x),
    "distance": lambda x, y: elementwise(sqrt, _squared_distance(x, y)),
    "dot_product": partial(_dot, None, ""),
    "dot_self": partial(_dot, None, ""),
    "eigenvalues_sym": _square(lambda x: xp.linalg("eigh", symmetric(x))[0], "r"),
    "eigenvectors_sym": _square(eigenvectors),
    "gp_exp_quad_cov": partial(_kernel, lambda square: xp.exp(-0.5 * square), True),
    "gp_exponential_cov": partial(_kernel, lambda r: xp.exp(-r), False),
    "gp_matern32_cov": partial(_kernel, lambda r: (1 + 3**0.5 * r) * xp.exp(-(3**0.5) * r), False),
    "gp_matern52_cov": partial(_kernel, _matern52, False),
    "inverse": _square(partial(xp.linalg, "inv")),
    "inverse_spd": lambda x: _chol2inv(_square(cholesky)(x)),
    "log_determinant": _square(lambda x: xp.linalg("slogdet", x)[1], ""),
    "log_determinant_spd": _square(lambda x: 2 * xp.log(diagonal(cholesky(x))).sum(axis=1), ""),
    "matrix_exp": _matrix_exp,
    "matrix_exp_multiply": lambda a, b: multiply(_matrix_exp(a), b),
    "matrix_power": lambda x, n: _square(lambda x: xp.linalg("matrix_power", x, n=n.size()))(x),
    "mdivide_left": solve,
    "mdivide_left_spd": solve,
    "mdivide_left_tri_low": _divide_lower,
    "mdivide_right": INFIX["/"],
    "mdivide_right_spd": INFIX["/"],
    "mdivide_right_tri_low": lambda y, factor: INFIX["/"](y, _lower(factor)),
    "multiply_lower_tri_self_transpose": lambda x: _tcrossprod(_lower(x)),
    "pow": power,
    "quad_form": _quad_form,
    "quad_form_diag": lambda matrix, scales: _scaled(1, _scaled(2, matrix, scales), scales),
    "quad_form_sym": _quad_form,
    "rows_dot_product": partial(_dot, 2, "r"),
    "rows_dot_self": partial(_dot, 2, "r"),
    "scale_matrix_exp_multiply": lambda t, a, b: multiply(_matrix_exp(multiply(t, a)), b),
    "squared_distance": _squared_distance,
    "symmetrize_from_lower_tri": _square(lambda x: xp.tril(x) + xp.swapaxes(xp.tril(x, -1), 1, 2)),
    "tcrossprod": _tcrossprod,
    "trace": _trace,
    "trace_quad_form": lambda a, b: _trace(_quad_form(a, b)),
    "transpose": transpose,
}
