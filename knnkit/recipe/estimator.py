"""`Recipe`: the encoder, the scaler, the optional steps and the classifier, as one estimator."""

import copy
import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.utils.validation import check_is_fitted

from knnkit.base import Estimator
from knnkit.classifier import KNNClassifier
from knnkit.io import FileSchema, get_schema
from knnkit.kernels.metrics import get_metric, get_metric_names
from knnkit.neighbors import ALGORITHM_NAMES, RandomSeed
from knnkit.preprocessing import SCALING_METHODS, TableEncoder, choose_metric, make_scaler
from knnkit.recipe.column_names import ColumnNames
from knnkit.recipe.fitting import FittedStep, apply_transformer, fit_step, is_transformer
from knnkit.recipe.formatting import format_settings, join_lines
from knnkit.recipe.steps import STEPS, StepArgument, is_enabled
from knnkit.utils.arrays import Array, Floats, Ints, Matrix
from knnkit.validation import check_choice, check_count, convert_to_pandas, encode_labels, record_columns
from knnkit.voting import ClassWeight, check_weights

# The parameters that take effect without refitting.
QUERY_PARAMS = ("n_neighbors", "weights", "temperature", "class_weight", "n_jobs")


def _declare_step_params[Init: Callable[..., None]](init: Init) -> Init:
    """Replace `**steps` in the signature by a keyword per step: `get_params`, `repr` and `help` read it."""
    signature = inspect.signature(init)
    self_param, normalize_param, *classifier_params, _ = signature.parameters.values()
    step_params = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=step.default, annotation=StepArgument)
        for name, step in STEPS.items()
    ]
    params = [self_param, normalize_param, *step_params, *classifier_params]
    init.__signature__ = signature.replace(parameters=params)  # type: ignore[attr-defined]
    return init


class Recipe(ClassifierMixin, Estimator):
    """Encode, normalize, select, learn a metric, reduce, prune, bootstrap and classify, in that order.

    It accepts arrays, sparse arrays and data frames with categories, dates, free text and missing values.
    A step that it builds gets its `metric`, `random_state` and `n_jobs`. A step given as an estimator is
    cloned and keeps its own parameters, unless its metric is "auto". `str` describes the model in one line.

    After `fit`, `set_params` applies `n_neighbors`, `weights`, `temperature`, `class_weight` and `n_jobs` at
    once. Other parameters wait for the next `fit`: until then `str` and `save` use the fitted values.

    Parameters
    ----------
    normalize : str, default="auto"
        A method of `FeatureScaler`.
    select : int, "auto" or ForwardSelector, optional
        The number of features to keep. With "auto" the selection stops by itself.
    learn_metric : {"diagonal", "full"} or MetricLearner, optional
        Learn a weight per feature, or a linear map.
    reduce : int or HashReducer, optional
        The number of hash bits per row.
    prune : bool or OutlierPruner, default=False
    bootstrap : int or Bootstrapper, optional
        The number of same-class rows that are averaged into each new row.
    metric : str, default="auto"
        "auto" is cosine for text-like or unit-length rows, Hamming for hash bits, and otherwise Euclidean.
    p : float, default=2
        The Minkowski exponent. Under "auto", a value other than 2 selects Minkowski distance, except for
        hash bits. The optional steps use Manhattan distance for 1, and Euclidean distance for other values.
    n_neighbors, weights, temperature, class_weight, algorithm, target_recall, n_jobs
        As for `KNNClassifier`.
    random_state : int, RandomState or None, default=0
        Seeds metric learning, hashing and approximate search.

    Attributes
    ----------
    normalize_, metric_ : str
        The scaling method and the classifier's metric, with "auto" resolved.
    steps_ : dict
        The fitted steps in order: "encode", "normalize", each optional step under its parameter's name, and
        "classify", which is also `classifier_`.
    selected_columns_ : list or None
        In order of selection: names such as "age", "town=Oslo" or a LIBSVM index's "17". Unnamed columns
        give their integer positions, from 0.
    feature_importances_ : Series
        With `learn_metric`: each input column's fraction of the learned distance, by name.
    suspects_ : DataFrame or None
        The pruner's `suspects_`, under the index of `X`.
    class_sizes_ : array of shape (n_classes,)
        The number of training rows in each class, before resampling.
    majority_class_ : label
        The most frequent training label.
    schema_ : FileSchema or None
        How the file behind `X` was read, for `read(path, like=model)`. `layout_` is the same as a dict.

    Examples
    --------
    >>> table = pd.DataFrame({"age": [20, None, 60, 70], "town": ["Oslo", "Oslo", "Bern", "Bern"]})
    >>> model = Recipe(n_neighbors=1).fit(table, ["no", "no", "yes", "yes"])
    >>> print(model)
    normalize std (auto), 1-NN, euclidean (auto), uniform votes
    >>> model.predict(pd.DataFrame({"town": ["Bern"], "age": [65]})).tolist()
    ['yes']
    """

    _allows_missing = True
    _stored_fields: ClassVar[dict[str, str]] = {
        "steps": "steps_",
        "largest_class": "majority_class_",
        "selected": "selected_columns_",
        "suspects": "suspects_",
        "class_sizes": "class_sizes_",
        "row_index": "_row_index",
    }

    @_declare_step_params
    def __init__(
        self,
        *,
        normalize: str = "auto",
        n_neighbors: int = 5,
        metric: str = "auto",
        p: float = 2,
        weights: str = "uniform",
        temperature: float = 1.0,
        class_weight: ClassWeight = None,
        algorithm: str = "exact",
        target_recall: float = 0.95,
        random_state: RandomSeed = 0,
        n_jobs: int | None = -1,
        **steps: StepArgument,
    ) -> None:
        if unknown_names := steps.keys() - STEPS.keys():
            raise TypeError(f"Recipe() got an unexpected keyword argument {min(unknown_names)!r}.")
        self.normalize = normalize
        for name, step in STEPS.items():
            setattr(self, name, steps.get(name, step.default))
        self.n_neighbors = n_neighbors
        self.metric = metric
        self.p = p
        self.weights = weights
        self.temperature = temperature
        self.class_weight = class_weight
        self.algorithm = algorithm
        self.target_recall = target_recall
        self.random_state = random_state
        self.n_jobs = n_jobs

    def fit(self, X: Matrix, y: ArrayLike) -> Self:
        """Fit the steps in order to `X`, of shape (n_samples, n_features), and `y`, of shape (n_samples,)."""
        return self.fit_with(fit_step, FittedStep(convert_to_pandas(X), y))

    def fit_with(self, run: Callable[[FittedStep, BaseEstimator], FittedStep], source: FittedStep) -> Self:
        """Fit to the rows of `source` by calling `run(previous, step)` for each step, which may cache it."""
        self.__dict__.pop("steps_", None)  # A failed fit must leave the model unfitted.
        self.__dict__.pop("suspects_", None)
        self.validate_params()
        encoded = run(source, TableEncoder())
        classes, codes = encode_labels(source.labels, encoded.rows.shape[0])
        fitted = run(encoded, make_scaler(self.normalize, encoded.step))
        steps = {"encode": encoded.step, "normalize": fitted.step}
        schema = get_schema(source.rows)
        column_names = ColumnNames(encoded.step, schema)

        metric = self.metric
        if metric == "auto":
            metric = choose_metric(encoded.rows, encoded.step, fitted.step) if self.p == 2 else "minkowski"
        check_weights(self.weights, get_metric(metric, self.p).name, self.temperature)

        step_names = [name for name in STEPS if is_enabled(getattr(self, name))]
        for name in step_names:
            estimator = STEPS[name].make_estimator(
                getattr(self, name),
                metric=self._get_step_metric(metric),
                random_state=self.random_state,
                n_jobs=self.n_jobs,
            )
            if hasattr(estimator, "fixed"):
                estimator.fixed = column_names.find_outputs(estimator.fixed)
            fitted = run(fitted, estimator)
            steps[name] = fitted.step
            if self.metric == "auto":
                metric = STEPS[name].choose_metric(fitted.step, metric, step_names)
        steps["classify"] = run(fitted, self._make_classifier(metric)).step

        record_columns(self, source.rows, encoded.step.n_features_in_)
        self.schema_ = schema
        self.class_sizes_ = np.bincount(codes)
        self.majority_class_ = classes[self.class_sizes_.argmax()]
        self.selected_columns_ = None
        if "select" in steps:
            self.selected_columns_ = column_names.name_outputs(_get_selection_order(steps["select"]))
        self._row_index = _get_row_index(source.rows)
        self._record_params()
        self.steps_ = steps
        return self

    def validate_params(self) -> None:
        """Raise ValueError for an invalid parameter, before any slow step runs."""
        check_choice("normalize", self.normalize, SCALING_METHODS)
        check_choice("metric", self.metric, (*get_metric_names(), "auto"))
        check_count("n_neighbors", self.n_neighbors)
        check_choice("algorithm", self.algorithm, ALGORITHM_NAMES)
        for name, step in STEPS.items():
            if is_enabled(getattr(self, name)):
                step.check_argument(getattr(self, name))

    def set_params(self, **params: object) -> Self:
        """Set parameters. On a fitted model, those of the vote take effect at once."""
        super().set_params(**params)
        query_params = {name: params[name] for name in QUERY_PARAMS if name in params}
        if query_params and hasattr(self, "steps_"):
            # Copies of this model, and the fold cache, share the classifier.
            classifier = copy.copy(self.classifier_).set_params(**query_params)
            self.steps_ = {**self.steps_, "classify": classifier}
        return self

    def get_effective_params(self) -> dict[str, Any]:
        """Return the parameters that the model predicts with. Before `fit`, they equal `get_params`."""
        if not hasattr(self, "steps_"):
            return self.get_params(deep=False)
        return self._fitted_params | {name: getattr(self.classifier_, name) for name in QUERY_PARAMS}

    def predict(self, X: Matrix | None = None) -> Array:
        """Return the classes, of shape (n_queries,). `X=None` is leave-one-out, if no step used labels."""
        queries = self.transform_queries(X)
        return self.classifier_.predict(queries)

    def predict_proba(self, X: Matrix | None = None) -> Floats:
        """Return the fractions of the vote, of shape (n_queries, n_classes), in the order of `classes_`."""
        queries = self.transform_queries(X)
        return self.classifier_.predict_proba(queries)

    def kneighbors(self, X: Matrix | None = None, n_neighbors: int | None = None) -> tuple[Floats, Ints]:
        """Return the distances to the nearest training rows, and their positions in the `X` given to `fit`.

        Both have shape (n_queries, n_neighbors). A bootstrapped row has the position of its center.
        """
        queries = self.transform_queries(X)
        distances, row_indices = self.classifier_.kneighbors(queries, n_neighbors)
        return distances, self.find_source_rows(row_indices)

    def explain_predictions(self, X: Matrix | None = None) -> pd.DataFrame:
        """Return a row for each neighbor that votes, ordered by query and then by distance.

        Returns
        -------
        DataFrame
            `query` is the position in `X`. `train_row` is the training table's index label, or the position
            in a training array. `label`, `distance` and `vote` describe the neighbor. The votes of a query
            add up, by label, to its `predict_proba`. A tie of over 100 rows gives one row per class, with
            no `train_row`.
        """
        queries = self.transform_queries(X)
        voters = self.classifier_.explain_predictions(queries)
        listed_rows = voters["train_row"].dropna()
        row_labels = self._label_rows(self.find_source_rows(listed_rows.to_numpy(np.int64)))
        train_rows = pd.Series(row_labels.to_flat_index(), listed_rows.index)
        if train_rows.dtype.kind in "iu":  # A nullable type, so that a tie's missing label leaves integers.
            train_rows = train_rows.convert_dtypes()
        return voters.assign(train_row=train_rows)

    def transform_queries(self, X: Matrix | None) -> Matrix | None:
        """Return `X` as `classifier_` takes it. None, for leave-one-out, stays None."""
        if not hasattr(self, "steps_"):
            check_is_fitted(self)
        if X is None:
            self._check_leave_one_out()
            return None
        for step in filter(is_transformer, self.steps_.values()):
            X = apply_transformer(step, X)
        return X

    def find_source_rows(self, row_indices: Ints) -> Ints:
        """Map indices of the classifier's training rows, of any shape, to positions in the `X` of `fit`."""
        for name, step in reversed(self.steps_.items()):
            if hasattr(step, "fit_resample"):
                if not hasattr(step, "sample_indices_"):
                    raise ValueError(
                        f"{name} must record sample_indices_ for its rows to be traced to the training rows, "
                        f"got {name}={step!r}."
                    )
                row_indices = step.sample_indices_[row_indices]
        return row_indices

    def get_source_columns(self, indices: ArrayLike | None = None) -> list[Hashable] | None:
        """Return the input column's name for these columns (default: all) of the classifier's rows.

        Returns None if a step mixes the columns, as hashing and a full metric do.
        """
        if any(step.mixes_columns(self.steps_[name]) for name, step in STEPS.items() if name in self.steps_):
            return None
        return self._name_input_columns(self._find_selected_sources(indices))

    def describe(self, fitted: BaseEstimator) -> str:
        """Return the steps in one line, with the "auto" choices of `fitted`, which may run on a cluster."""
        resolved = {name: getattr(fitted, f"{name}_", None) for name in ("normalize", "metric")}
        return format_settings(self.get_effective_params(), resolved)

    @property
    def classifier_(self) -> KNNClassifier:
        return self.steps_["classify"]

    @property
    def classes_(self) -> Array:
        return self.classifier_.classes_

    @property
    def normalize_(self) -> str:
        return self.steps_["normalize"].method_

    @property
    def metric_(self) -> str:
        return self.classifier_.metric

    @property
    def text_columns_(self) -> list[Hashable]:
        return self.steps_["encode"].text_columns_

    @property
    def free_text_columns_(self) -> list[Hashable]:
        return self.steps_["encode"].free_text_columns_

    @property
    def layout_(self) -> dict[str, object] | None:
        return None if self.schema_ is None else self.schema_.to_dict()

    @functools.cached_property
    def suspects_(self) -> pd.DataFrame | None:
        suspects = getattr(self.steps_.get("prune"), "suspects_", None)
        return None if suspects is None else suspects.set_axis(self._label_rows(suspects.index.to_numpy()))

    @property
    def feature_importances_(self) -> pd.Series:
        if "learn_metric" not in self.steps_:
            raise AttributeError("feature_importances_ needs learn_metric, got learn_metric=None.")
        importances = self.steps_["learn_metric"].feature_importances_
        totals = np.bincount(self._find_selected_sources(), importances, self.n_features_in_)
        return pd.Series(totals, self._name_input_columns(np.arange(len(totals))), name="importance")

    def __str__(self) -> str:
        return self.describe(self)

    def __repr__(self, N_CHAR_MAX: int = 10_000) -> str:
        return join_lines(super().__repr__(N_CHAR_MAX))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "steps_")

    def _make_classifier(self, metric: str) -> KNNClassifier:
        """Return the last step, unfitted, with `metric` and the parameters that it shares with the recipe."""
        names = vars(KNNClassifier()).keys() & vars(self).keys() - {"metric"}
        return KNNClassifier(metric=metric, **{name: getattr(self, name) for name in names})

    def _get_step_metric(self, metric: str) -> str:
        """Return the metric for the optional steps, which take no `p`."""
        name = get_metric(metric, self.p).name
        return "euclidean" if name == "minkowski" else name

    def _check_leave_one_out(self) -> None:
        for name, step in STEPS.items():
            if name in self.steps_ and step.may_use_labels(self.steps_[name]):
                raise ValueError(
                    f"X=None (leave-one-out) would be optimistically biased, because the {name} step was "
                    "fitted with every row's label. Pass other rows, or use knnkit.compare, which refits "
                    "each step in each fold."
                )

    def _find_selected_sources(self, indices: ArrayLike | None = None) -> Ints:
        """Return the input position behind these columns (default: all) of the selection's output."""
        encoded_indices = None if indices is None else np.asarray(indices, np.int64)
        if "select" in self.steps_:
            selected = np.sort(_get_selection_order(self.steps_["select"]))
            encoded_indices = selected if encoded_indices is None else selected[encoded_indices]
        return self.steps_["encode"].get_source_columns(encoded_indices)

    def _name_input_columns(self, input_indices: Ints) -> list[Hashable]:
        return ColumnNames(self.steps_["encode"], self.schema_).name_inputs(input_indices)

    def _label_rows(self, positions: Ints) -> pd.Index:
        return pd.Index(positions) if self._row_index is None else self._row_index[positions]

    def _record_params(self) -> None:
        params = self.get_params(deep=False)
        # `set_params(select__n_features=...)` edits a step in place.
        self._fitted_params = params | {name: clone(params[name], safe=False) for name in STEPS}

    def _export_params(self) -> dict[str, object]:
        return self.get_effective_params()

    def _export_fields(self) -> dict[str, Any]:
        return super()._export_fields() | {"layout": self.layout_}

    def _import_fields(self, fields: dict[str, Any]) -> None:
        super()._import_fields(fields)
        self.schema_ = None if fields["layout"] is None else FileSchema.from_dict(fields["layout"])
        self._record_params()


def _get_selection_order(selector: BaseEstimator) -> Ints:
    return selector.order_ if hasattr(selector, "order_") else selector.get_support(indices=True)


def _get_row_index(X: Matrix) -> pd.Index | None:
    """Return the index of `X`, or None if it has none or holds the positions."""
    if isinstance(X, pd.DataFrame | pd.Series) and not X.index.identical(pd.RangeIndex(len(X))):
        return X.index
    return None
