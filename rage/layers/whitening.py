"""Cholesky whitening."""

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular
from jaxtyping import Float


def compute_whitening_matrix(covariance: Float[Array, "size size"]) -> Float[Array, "size size"]:
    """Return the inverse transposed Cholesky factor W of a positive-definite `covariance`.

    If row vectors `x` have that covariance, `x @ W` has the identity as its covariance.
    """
    cholesky_factor = jnp.linalg.cholesky(covariance)
    return solve_triangular(cholesky_factor, jnp.eye(len(covariance)), lower=True).T
