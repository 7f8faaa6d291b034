"""Fast k-nearest-neighbor classification whose answers do not depend on row order."""

# Names load on first use, so that `import knnkit` and `knn --help` stay quick.
from knnkit.utils.version import __version__
lazy import knnkit.datasets as datasets
lazy import knnkit.distributed as distributed
lazy import knnkit.plots as plots
lazy import knnkit.widgets as widgets
lazy from knnkit.auto import AutoKNN
lazy from knnkit.bagging import BaggedKNNClassifier
lazy from knnkit.classifier import KNNClassifier
lazy from knnkit.evaluation import compare, sweep
lazy from knnkit.graph import KNNTransformer
lazy from knnkit.io import Dataset, read, read_split, write_libsvm
lazy from knnkit.metric_learning import MetricLearner
lazy from knnkit.preprocessing import FeatureScaler
lazy from knnkit.preprocessing.hashing import HashReducer
lazy from knnkit.recipe import Recipe
lazy from knnkit.regressor import KNNRegressor
lazy from knnkit.resampling.bootstrap import Bootstrapper
lazy from knnkit.resampling.pruning import OutlierPruner
lazy from knnkit.saving import load, save
lazy from knnkit.search import nearest, sparse_distances
lazy from knnkit.selection import ForwardSelector

__all__ = [
    "AutoKNN",
    "BaggedKNNClassifier",
    "Bootstrapper",
    "Dataset",
    "FeatureScaler",
    "ForwardSelector",
    "HashReducer",
    "KNNClassifier",
    "KNNRegressor",
    "KNNTransformer",
    "MetricLearner",
    "OutlierPruner",
    "Recipe",
    "compare",
    "load",
    "nearest",
    "read",
    "read_split",
    "save",
    "sparse_distances",
    "sweep",
    "write_libsvm",
]


def __dir__() -> list[str]:
    # `help` loads every name listed, and `distributed` cannot load without Dask.
    return [name for name in globals() if name != "distributed"]
