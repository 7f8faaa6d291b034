"""The one definition of a tie, for distances, votes and scores."""

from knnkit.kernels.jit import kernel

RELATIVE_TOLERANCE = 1e-10


@kernel
def is_tied(a: float, b: float, absolute_tolerance: float) -> bool:
    """Return whether two finite values agree within `RELATIVE_TOLERANCE` or `absolute_tolerance`."""
    return abs(a - b) <= max(RELATIVE_TOLERANCE * max(abs(a), abs(b)), absolute_tolerance)
