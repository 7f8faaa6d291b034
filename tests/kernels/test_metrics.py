import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

from knnkit import ForwardSelector, KNNClassifier, nearest, sparse_distances, write_libsvm
from knnkit.cli import main
from knnkit.kernels.jit import inlined
from knnkit.kernels.metrics import METRICS, Metric, get_metric


@inlined
def _compute_damped_terms(a, b):
    return abs(a - b), 0.0, max(abs(a), abs(b))


@inlined
def _finish_damped(sums, column_count):
    return sums[0] / (1 + sums[2])  # It uses the third sum, and is not scale invariant.


@pytest.fixture
def dataset(monkeypatch):
    """Return `(X, y)`, with a custom metric added to `METRICS`."""
    monkeypatch.setitem(METRICS, "damped", Metric("damped", _compute_damped_terms, _finish_damped))
    rng = np.random.default_rng(0)
    X = rng.random((60, 4)) * (rng.random((60, 4)) < 0.8)
    return X, (X[:, 0] + X[:, 1] > 0.8).astype(int)


@pytest.mark.parametrize(
    ("name", "p", "expected_name"),
    [
        ("l1", 2, "manhattan"),
        ("cityblock", 2, "manhattan"),
        ("l2", 1, "euclidean"),
        ("minkowski", 1, "manhattan"),
        ("minkowski", 2.0, "euclidean"),
        ("euclidean", 1, "manhattan"),
        ("euclidean", 3, "minkowski"),
        ("cosine", 3, "cosine"),
    ],
)
def test_get_metric_resolves_aliases_and_p(name, p, expected_name):
    assert get_metric(name, p).name == expected_name


def test_get_metric_rejects_unknown_name():
    with pytest.raises(ValueError, match=r"euclidean.*metric='l3'"):
        get_metric("l3")


@pytest.mark.parametrize("p", [0.5, float("nan"), None, "2", True])
def test_get_metric_rejects_invalid_p(p):
    with pytest.raises(ValueError, match=f"p={p!r}"):
        get_metric("minkowski", p)


def test_custom_metric_works_on_dense_and_sparse_rows(dataset):
    X, _ = dataset
    expected = np.abs(X[:, None] - X).sum(axis=2) / (1 + np.maximum(X[:, None], X).sum(axis=2))

    assert_allclose(sparse_distances(sp.csr_array(X), X, "damped"), expected)
    assert_allclose(nearest(X, X, 3, "damped")[0], np.sort(expected)[:, :3])


def test_custom_metric_scores_selection_as_classifier_does(dataset):
    X, y = dataset
    selector = ForwardSelector(2, metric="damped").fit(X, y)
    y_pred = KNNClassifier(metric="damped").fit(selector.transform(X), y).predict()

    assert selector.history_["score"].iloc[-1] == pytest.approx(np.mean(y_pred == y))


def test_custom_metric_works_in_command(dataset, tmp_path, capsys):
    path = tmp_path / "rows.svm"
    write_libsvm(path, *dataset)

    assert main([str(path), str(path), "3", "damped"]) == 0
    assert "3-NN, damped" in capsys.readouterr().out
