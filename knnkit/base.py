"""The base class of knnkit's estimators."""

from typing import Any, ClassVar

from sklearn.base import BaseEstimator
from sklearn.utils import Tags


class Estimator(BaseEstimator):
    """A scikit-learn estimator that accepts sparse input. Subclasses declare their other tags as flags."""

    _allows_missing: ClassVar[bool] = False
    _requires_labels: ClassVar[bool] = False
    # Maps a field of the model file to the fitted attribute that it holds. The keys are the file format.
    _stored_fields: ClassVar[dict[str, str]] = {}

    def _export_params(self) -> dict[str, object]:
        """Return the constructor parameters that `save` writes."""
        return self.get_params(deep=False)

    def _export_fields(self) -> dict[str, Any]:
        """Return the fitted state that `save` writes: arrays, DataFrames, estimators and plain values."""
        return {field: getattr(self, attribute) for field, attribute in self._stored_fields.items()}

    def _import_fields(self, fields: dict[str, Any]) -> None:
        """Restore the fitted state that `_export_fields` returned."""
        for field, attribute in self._stored_fields.items():
            setattr(self, attribute, fields[field])

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self._allows_missing
        tags.target_tags.required = self._requires_labels
        return tags
