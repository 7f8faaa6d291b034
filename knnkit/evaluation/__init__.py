"""Scores recipes on rows that they were not fitted on."""

from knnkit.evaluation.comparing import compare
from knnkit.evaluation.cross_validator import CrossValidator, Predictions
from knnkit.evaluation.neighbors import CrossValidatedNeighbors, FoldNeighbors, Vote
from knnkit.evaluation.sweeping import sweep

__all__ = [
    "CrossValidatedNeighbors",
    "CrossValidator",
    "FoldNeighbors",
    "Predictions",
    "Vote",
    "compare",
    "sweep",
]
