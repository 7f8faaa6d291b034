"""The table of `Recipe`'s optional steps. `Recipe`, `knn`, the workbench and `save` all read it.

The step classes load on first use, so that `knn --help` stays fast.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Integral

lazy import numpy as np
lazy from sklearn.base import BaseEstimator, clone

lazy from knnkit.metric_learning import MetricLearner
lazy from knnkit.preprocessing.hashing import HashReducer
lazy from knnkit.resampling.bootstrap import Bootstrapper
lazy from knnkit.resampling.pruning import OutlierPruner
lazy from knnkit.selection import ForwardSelector

type StepArgument = int | str | BaseEstimator | None
# Aliases are evaluated lazily, where a dataclass field's annotation would import scikit-learn.
type ClassGetter = Callable[[], type[BaseEstimator]]
type MetricChooser = Callable[[BaseEstimator, str, list[str]], str]
type StepPredicate = Callable[[BaseEstimator], bool]
type Choices = list[tuple[str, StepArgument]]

MAX_SELECT_CHOICE = 30
MAX_BOOTSTRAP_CHOICE = 20


@dataclass(frozen=True, kw_only=True)
class StepDefinition:
    """One optional step of `Recipe`.

    Attributes
    ----------
    name : str
        The parameter of `Recipe`, the key in `steps_`, and the flag of `knn`.
    class_name : str
        The name of the step's class in a model file and in messages.
    get_class : callable
        Imports and returns that class.
    uses_labels : bool
        Whether fitting reads the labels, which would bias leave-one-out prediction.
    required_method : str
        The method that an estimator given as the argument must have.
    default : None or False
        The parameter's default, which turns the step off.
    count_parameter : str or None
        The constructor parameter that an integer argument sets. None if integers are not accepted.
    shorthands : dict
        Maps each other accepted argument, such as "auto" or True, to constructor parameters.
    settings_flag : str or None
        For a step whose flag is a switch: a second flag, which takes its settings.
    title, description : str
        The label and the help text in `knn --help` and the workbench.
    make_choices : callable
        Takes the number of input columns, and returns the (label, argument) pairs that a control offers
        besides "off".
    choose_metric : callable
        Takes the fitted step, the metric so far and the names of the recipe's steps. Returns what
        `metric="auto"` means from this step on.
    mixes_columns : callable
        Takes the fitted step. Returns whether an output column can depend on several input columns, which
        by default holds for any transformer.
    """

    name: str
    class_name: str
    get_class: ClassGetter
    uses_labels: bool
    required_method: str
    default: bool | None = None
    count_parameter: str | None = None
    shorthands: Mapping[str | bool, Mapping[str, object]] = field(default_factory=dict)
    settings_flag: str | None = None
    title: str
    description: str
    make_choices: Callable[[int], Choices]
    choose_metric: MetricChooser = lambda step, metric, step_names: metric
    mixes_columns: StepPredicate = lambda step: hasattr(step, "transform")

    def check_argument(self, argument: StepArgument) -> None:
        """Raise ValueError unless `argument` is a count, a shorthand or an estimator that this step takes."""
        if isinstance(argument, bool | np.bool_ | str):
            is_valid = argument in self.shorthands
        elif isinstance(argument, Integral):
            is_valid = self.count_parameter is not None and int(argument) > 0
        else:
            is_valid = hasattr(argument, self.required_method) and not isinstance(argument, type)
        if not is_valid:
            forms = ["None", *map(repr, self.shorthands)]
            if self.count_parameter is not None:
                forms.append("a positive integer")
            raise ValueError(
                f"{self.name} must be {', '.join(forms)} or an instance of {self.class_name}, "
                f"got {self.name}={argument!r}."
            )

    def make_estimator(self, argument: StepArgument, **shared_params: object) -> BaseEstimator:
        """Return the unfitted estimator for a valid `argument`.

        An estimator is cloned, and takes only `metric` from `shared_params`, if its own is "auto".
        """
        if hasattr(argument, "get_params"):
            estimator = clone(argument)
            if getattr(estimator, "metric", None) == "auto":
                estimator.set_params(metric=shared_params["metric"])
            return estimator
        estimator = self.make_default_estimator(**shared_params)
        if self.count_parameter is not None and isinstance(argument, Integral):
            return estimator.set_params(**{self.count_parameter: argument})
        return estimator.set_params(**self.shorthands[argument])  # type: ignore[index]

    def make_default_estimator(self, **shared_params: object) -> BaseEstimator:
        """Return the step's class with its defaults, and those of `shared_params` that it takes."""
        estimator = self.get_class()()
        accepted_names = shared_params.keys() & estimator.get_params().keys()
        return estimator.set_params(**{name: shared_params[name] for name in accepted_names})

    def may_use_labels(self, estimator: BaseEstimator) -> bool:
        """Return whether `estimator` may have read the labels. Another library's estimator may have."""
        return self.uses_labels or type(estimator) is not self.get_class()


def is_enabled(argument: StepArgument) -> bool:
    """Return whether a step's argument turns it on. None, False and 0 turn it off."""
    if isinstance(argument, Integral | np.bool_):
        return bool(argument)
    return argument is not None


def _label_choices(arguments: Iterable[StepArgument]) -> Choices:
    return [(str(argument), argument) for argument in arguments]


def _make_pruning_choices(column_count: int) -> Choices:
    choices: Choices = [("to 90% accuracy", True)]
    for accuracy in (0.95, 1.0):
        choices.append(
            (f"to {accuracy:.0%} accuracy", OutlierPruner(target_accuracy=accuracy, metric="auto"))
        )
    return choices


def _choose_metric_after_hashing(reducer: BaseEstimator, metric: str, step_names: list[str]) -> str:
    if getattr(reducer, "output", None) != "bits":
        return metric
    # Manhattan distance also counts differing bits, and stays meaningful for averages of bits.
    return "manhattan" if "bootstrap" in step_names else "hamming"


def _choose_metric_after_learning(learner: BaseEstimator, metric: str, step_names: list[str]) -> str:
    # A full map is trained for Euclidean distance, and its output has no meaningful origin.
    return "euclidean" if getattr(learner, "kind", None) == "full" else metric


# In the order in which they run, after "encode" and "normalize" and before "classify".
_STEP_LIST = (
    StepDefinition(
        name="select",
        class_name="ForwardSelector",
        get_class=lambda: ForwardSelector,
        uses_labels=True,
        required_method="get_support",
        count_parameter="n_features",
        shorthands={"auto": {}},
        title="Select",
        description="keep N features, by forward selection",
        make_choices=lambda column_count: _label_choices(
            [*range(1, min(column_count, MAX_SELECT_CHOICE) + 1), "auto"]
        ),
        mixes_columns=lambda selector: False,
    ),
    StepDefinition(
        name="learn_metric",
        class_name="MetricLearner",
        get_class=lambda: MetricLearner,
        uses_labels=True,
        required_method="transform",
        shorthands={"diagonal": {"kind": "diagonal"}, "full": {"kind": "full"}},
        title="Learn metric",
        description="learn a weight per feature (diagonal) or a linear map (full)",
        make_choices=lambda column_count: _label_choices(["diagonal", "full"]),
        choose_metric=_choose_metric_after_learning,
        mixes_columns=lambda learner: getattr(learner, "kind", None) != "diagonal",
    ),
    StepDefinition(
        name="reduce",
        class_name="HashReducer",
        get_class=lambda: HashReducer,
        uses_labels=False,
        required_method="transform",
        count_parameter="n_components",
        title="Reduce",
        description="hash each row to N bits",
        make_choices=lambda column_count: _label_choices(2**power for power in range(3, 11)),
        choose_metric=_choose_metric_after_hashing,
    ),
    StepDefinition(
        name="prune",
        class_name="OutlierPruner",
        get_class=lambda: OutlierPruner,
        uses_labels=True,
        required_method="fit_resample",
        default=False,
        shorthands={True: {}},
        settings_flag="--pruner",
        title="Prune",
        description="remove the training rows that the other rows misclassify",
        make_choices=_make_pruning_choices,
    ),
    StepDefinition(
        name="bootstrap",
        class_name="Bootstrapper",
        get_class=lambda: Bootstrapper,
        uses_labels=True,
        required_method="fit_resample",
        count_parameter="n_neighbors",
        title="Bootstrap",
        description="replace each training row by the mean of the N nearest rows of its class",
        make_choices=lambda column_count: _label_choices(range(2, MAX_BOOTSTRAP_CHOICE + 1)),
    ),
)
STEPS: dict[str, StepDefinition] = {step.name: step for step in _STEP_LIST}
