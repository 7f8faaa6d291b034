"""The Adam optimizer with decoupled weight decay (Loshchilov and Hutter, 2019)."""

from typing import NamedTuple

import numpy as np

from knnkit.kernels.jit import kernel
from knnkit.metric_learning.loss import Floats32

_MEAN_DECAY = np.float32(0.9)
_SQUARE_DECAY = np.float32(0.99)
_AVERAGE_DECAY = np.float32(0.8)
_EPSILON = np.float32(1e-8)
_MIN_SLOPE = np.float32(1e-15)  # Added to the gradient, so that no moment decays to a slow subnormal.


class AdamState(NamedTuple):
    """Arrays of one 2-D shape. `averages` is a moving average of `params`, which has less batch noise."""

    params: Floats32
    averages: Floats32
    gradient: Floats32
    means: Floats32
    squares: Floats32


def make_adam_state(initial_params: np.ndarray) -> AdamState:
    """Return the state before the first step."""
    params = np.array(initial_params, np.float32, order="C")
    return AdamState(params, params.copy(), *np.zeros((3, *params.shape), np.float32))


@kernel
def apply_gradient(state: AdamState, step: int, learning_rate: float, weight_decay: float) -> None:
    """Move `state.params` against `state.gradient`. `step` counts from 0."""
    mean_correction = 1 - _MEAN_DECAY ** (step + 1.0)
    square_correction = 1 - _SQUARE_DECAY ** (step + 1.0)
    step_size = np.float32(learning_rate * np.sqrt(square_correction) / mean_correction)
    retained_fraction = np.float32(1 - weight_decay)
    for index in range(state.params.size):
        slope = state.gradient.flat[index] + _MIN_SLOPE
        mean = slope + _MEAN_DECAY * (state.means.flat[index] - slope)
        square = slope * slope + _SQUARE_DECAY * (state.squares.flat[index] - slope * slope)
        param = retained_fraction * state.params.flat[index] - step_size * mean / (np.sqrt(square) + _EPSILON)
        state.means.flat[index] = mean
        state.squares.flat[index] = square
        state.params.flat[index] = param
        state.averages.flat[index] = param + _AVERAGE_DECAY * (state.averages.flat[index] - param)
