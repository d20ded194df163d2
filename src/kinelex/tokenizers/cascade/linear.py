"""The linear algebra that both forms of cascade share."""

import numpy as np

from kinelex.base.arrays import Array


def on_grid(values: Array, bits: int) -> Array:
    """Round to multiples of 2**-bits. Sums of products of such numbers are exact, whatever their order."""
    return np.asarray(np.rint(values * 2.0**bits) / 2.0**bits)


def principal_directions(values: Array, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """The leading directions (count, N) of `values` (B, N) and their mean squares, by subspace iteration."""
    basis = rng.normal(size=(values.shape[1], min(count, values.shape[1])))
    for _ in range(3):
        basis = np.linalg.qr(values.T @ (values @ basis))[0]
    projected = values @ basis
    variances, turn = np.linalg.eigh(projected.T @ projected / len(values))
    return (basis @ turn).T[::-1], np.maximum(variances[::-1], 0)
