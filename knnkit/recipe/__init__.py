"""`Recipe`, which chains the steps into one classifier, and the table of its optional steps."""

# `knn --help` reads `knnkit.recipe.steps`, and must not wait for scikit-learn.
lazy from knnkit.recipe.estimator import Recipe

__all__ = ["Recipe"]
