import joblib
from distributed import get_task_stream
from pandas.testing import assert_frame_equal

import knnkit
from knnkit.datasets import load_sample

FOLD_COUNT = 3


def run_on_workers(function):
    """Return the function's result under joblib's Dask backend, and the number of tasks that workers ran."""
    with joblib.parallel_config(backend="dask"), get_task_stream() as task_stream:
        result = function()
    return result, len(task_stream.data)


def test_compare_runs_folds_on_workers(client):
    def compare_recipes():
        recipes = [knnkit.Recipe(normalize="none"), knnkit.Recipe()]
        table = knnkit.compare(recipes, *load_sample("wine"), cv=FOLD_COUNT)
        return table.drop(columns=["fit_seconds", "predict_seconds"])

    table, task_count = run_on_workers(compare_recipes)

    assert task_count >= FOLD_COUNT
    assert_frame_equal(table, compare_recipes())


def test_auto_knn_runs_folds_on_workers(client):
    def fit_auto_knn():
        model = knnkit.AutoKNN(cv=FOLD_COUNT).fit(*load_sample("iris"))
        return str(model.best_recipe_), model.results_["score"].tolist()

    result, task_count = run_on_workers(fit_auto_knn)

    assert task_count >= FOLD_COUNT
    assert result == fit_auto_knn()
