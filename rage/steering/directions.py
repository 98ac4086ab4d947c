"""Estimators of the direction that separates positive from negative activations at one layer."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import scipy.sparse.linalg

from rage.steering.cost_head import CostHead

LOGISTIC_RIDGE = 1e-3  # For activations that are centered and scaled to a mean squared norm of 1.


def fit_direction(positive: np.ndarray, negative: np.ndarray, method: str) -> np.ndarray:
    """Return the difference of the class means, projected on the axis that `method` estimates: [hidden_size].

    `positive` and `negative` are [num_examples, hidden_size]. The projection fixes the axis's sign, and gives a
    steering strength the same unit under all methods.
    """
    positive, negative = positive.astype(np.float64), negative.astype(np.float64)
    mean_difference = positive.mean(0) - negative.mean(0)
    if method == "mean" or not mean_difference.any():
        return mean_difference
    axis = AXIS_ESTIMATORS[method](positive, negative)
    return axis * (axis @ mean_difference) / (axis @ axis)


def _fit_principal_axis(positive: np.ndarray, negative: np.ndarray) -> np.ndarray:
    """Return the first principal component of the activations after centering each pair on its own mean."""
    differences = positive - negative
    if len(differences) == 1:  # ARPACK requires k < min(shape).
        return differences[0]
    _, _, right_vectors = scipy.sparse.linalg.svds(differences, k=1, random_state=0)
    return right_vectors[0]


def _fit_logistic_axis(positive: np.ndarray, negative: np.ndarray) -> np.ndarray:
    """Return the weights of a class-balanced, L2-regularized logistic regression with an intercept."""
    features = np.concatenate([positive, negative])
    features -= features.mean(0)
    features /= np.sqrt(np.square(features).sum(1).mean())
    # The optimal weights lie in the span of the examples, which is often far smaller than the hidden size.
    basis, coordinates = np.linalg.qr(features.T)
    positive_coordinates, negative_coordinates = map(jnp.asarray, np.split(coordinates.T, [len(positive)]))
    probe = CostHead.fit(positive_coordinates, negative_coordinates, LOGISTIC_RIDGE)
    return basis @ np.asarray(probe.weights)


AXIS_ESTIMATORS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "pca": _fit_principal_axis,
    "logistic": _fit_logistic_axis,
}
