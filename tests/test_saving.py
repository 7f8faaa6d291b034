import datetime
import io
import json
import subprocess
import sys
import uuid
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.model_selection import GroupKFold, RepeatedStratifiedKFold, ShuffleSplit, TimeSeriesSplit

from knnkit import AutoKNN, ForwardSelector, HashReducer, KNNClassifier, Recipe, load, read, save
from knnkit.datasets import make_word_counts
from knnkit.io import FileError
from tests.samples import make_blobs, make_people

pytestmark = pytest.mark.filterwarnings("ignore::knnkit.preprocessing.UnknownCategoryWarning")

MODELS = Path(__file__).parent / "models"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.knn"


def save_and_load(model, path):
    save(model, path)
    return load(path)


def rewrite_member(path, name, change):
    with zipfile.ZipFile(path) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    members[name] = change(members[name])
    with zipfile.ZipFile(path, "w") as archive:
        for member, content in members.items():
            archive.writestr(member, content)


@pytest.mark.parametrize(
    "recipe",
    [
        Recipe(normalize="minmax", weights="distance", class_weight={"a": 2.5}),
        Recipe(select=ForwardSelector(3, fixed=(1,)), prune=True, bootstrap=3, metric="cosine"),
        Recipe(reduce=40),
        Recipe(learn_metric="diagonal", p=3),
        Recipe(learn_metric="full", weights="softmax", temperature=0.5),
        Recipe(reduce=HashReducer(3, output="projections"), normalize="none"),
        Recipe(algorithm="spill_tree"),
    ],
    ids=str,
)
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array, pd.DataFrame])
def test_load_restores_predictions_and_description(recipe, container, path):
    X, y, queries, _ = make_blobs()
    model = clone(recipe).fit(container(X), y)
    loaded = save_and_load(model, path)
    assert_array_equal(loaded.predict_proba(container(queries)), model.predict_proba(container(queries)))
    assert (str(loaded), repr(loaded), loaded.selected_columns_) == (
        str(model),
        repr(model),
        model.selected_columns_,
    )
    assert_array_equal(
        save_and_load(loaded, path).predict(container(queries)), model.predict(container(queries))
    )


@pytest.mark.parametrize("algorithm", ["spill_tree", "lsh"])
def test_load_rebuilds_unseeded_approximate_index(algorithm, path):
    rng = np.random.default_rng(0)
    X, y, queries = rng.normal(size=(3000, 20)), rng.integers(3, size=3000), rng.normal(size=(200, 20))
    model = Recipe(algorithm=algorithm, target_recall=0.6, random_state=None).fit(X, y)
    assert_array_equal(save_and_load(model, path).predict_proba(queries), model.predict_proba(queries))


@pytest.mark.parametrize("normalize", ["auto", "minmax", "none"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_save_stores_rows_exactly_in_their_own_width(dtype, normalize, path):
    X = (np.random.default_rng(0).normal(size=(500, 64)) * np.arange(64)).astype(dtype)
    model = Recipe(normalize=normalize).fit(X, np.arange(500) % 2)

    loaded = save_and_load(model, path)

    assert X.nbytes < path.stat().st_size < 1.25 * X.nbytes
    assert_array_equal(loaded.classifier_.index_.matrix, model.classifier_.index_.matrix)


def test_load_keeps_column_count_of_hashed_features(path):
    X, y = make_word_counts(60, 2000, random_state=0)
    X = sparse.csr_array((X.data, X.indices.astype(np.int64) * 2_000_000, X.indptr), (60, 4_000_000_000))
    model = Recipe().fit(X, y)
    assert_array_equal(save_and_load(model, path).predict_proba(X), model.predict_proba(X))


@pytest.mark.parametrize(
    "classes",
    [
        np.array([2**53, 2**53 + 1]),
        np.array([False, True]),
        np.array([1.0, 2.0], np.float32),
        np.array(["=1+1", "$array"], object),
        np.array(["a", "b"], np.dtypes.StringDType()),
        np.array([b"a", b"b"], object),
        np.array([datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)]),
        np.array(["2020-01-01", "2021-01-01"], "datetime64[ns]"),
    ],
    ids=lambda classes: type(classes[0]).__name__,
)
def test_load_keeps_label_type(classes, path):
    model = Recipe(n_neighbors=1).fit([[0], [9]], classes)

    loaded = save_and_load(model, path)

    assert_array_equal(loaded.predict([[1], [8]]), classes)
    assert loaded.classes_.dtype == (object if classes.dtype.kind == "T" else classes.dtype)
    assert loaded.majority_class_ == min(classes)


@pytest.mark.parametrize(
    "index",
    [
        make_people()[0].index,
        pd.date_range("2020-01-01", periods=60),
        pd.date_range("2020-03-01", periods=60, tz="Europe/Oslo"),
        pd.period_range("2020-01", periods=60, freq="M"),
        pd.interval_range(0, 60),
        pd.Index([f"p{number // 2}" for number in range(60)], "string"),
        pd.Index([uuid.UUID(int=number) for number in range(60)]),
        pd.Index([datetime.time(9, minute) for minute in range(60)]),
        pd.MultiIndex.from_product([["x", "y"], range(30)], names=["site", "visit"]),
    ],
    ids=lambda index: f"{index.dtype}-{index.inferred_type}",
)
def test_load_keeps_suspects_history_and_training_index(index, path):
    X, y = make_people()
    y.iloc[::9] = "no"
    model = Recipe(select=2, prune=True).fit(X.set_axis(index), y.to_numpy())
    loaded = save_and_load(model, path)
    assert len(model.suspects_)
    pd.testing.assert_frame_equal(loaded.suspects_, model.suspects_, check_freq=False)
    pd.testing.assert_frame_equal(loaded.steps_["select"].history_, model.steps_["select"].history_)
    pd.testing.assert_frame_equal(loaded.explain_predictions(X), model.explain_predictions(X))


def test_load_keeps_autoknn_results_and_report(path):
    X, y = make_people()
    model = AutoKNN(cv=3).fit(X, y)
    loaded = save_and_load(model, path)
    assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))
    assert (loaded.cv, str(loaded.report())) == (3, str(model.report()))
    assert loaded.results_.to_string() == model.results_.to_string()


def test_load_in_new_process_predicts_raw_row(tmp_path, path):
    pd.concat(make_people(), axis=1).to_csv(tmp_path / "train.csv", index=False)
    (tmp_path / "new.csv").write_text("town,height,age\nOslo,170,\n")
    data = read(tmp_path / "train.csv")
    save(Recipe().fit(data.X, data.y), path)
    code = "import knnkit as k; m = k.load('model.knn'); print(*m.predict(k.read('new.csv', like=m).X))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).strip() == "yes"


def test_save_stores_only_name_of_callable(path):
    def compute_deviation(X, y):
        return X.std()

    X, y, queries, _ = make_blobs()
    model = Recipe(select=ForwardSelector(2, objective=compute_deviation)).fit(X, y)
    loaded = save_and_load(model, path)
    assert loaded.select.objective == "compute_deviation"
    assert_array_equal(loaded.predict(queries), model.predict(queries))


@pytest.mark.parametrize(
    ("make_model", "message"),
    [
        (lambda X, y: Recipe(), "not fitted"),
        (lambda X, y: KNNClassifier().fit(X, y), "Recipe or AutoKNN, got KNNClassifier"),
        (lambda X, y: Recipe(reduce=PCA(2)).fit(X, y), "got PCA"),
    ],
)
def test_save_rejects_unsupported_model_and_keeps_existing_file(make_model, message, path):
    path.write_text("old")

    with pytest.raises(ValueError, match=message):
        save(make_model(*make_blobs()[:2]), path)

    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


def test_load_names_missing_file(path):
    with pytest.raises(FileError, match=r"model\.knn: cannot be opened"):
        load(path)


def test_load_rejects_data_file(path):
    path.write_text("1 1:2\n")

    with pytest.raises(FileError, match="not a knnkit model"):
        load(path)


def test_load_rejects_newer_format(path):
    save(Recipe().fit(*make_blobs()[:2]), path)
    rewrite_member(path, "knnkit-model.json", lambda text: json.dumps({**json.loads(text), "format": 3}))

    with pytest.raises(FileError, match=r"format 3.*Upgrade"):
        load(path)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_load_rejects_oversized_document_before_parsing(compression, path, monkeypatch):
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr("knnkit-model.json", "[" + "[]," * 1_000_000 + "[]]")
    if compression == zipfile.ZIP_STORED:
        monkeypatch.setattr("knnkit.utils.memory.get_memory_limit", lambda: 100_000_000)
    monkeypatch.delattr(json, "loads")

    with pytest.raises(FileError, match="memory"):
        load(path)


def test_load_accepts_long_string_index_that_fits_in_memory(path, monkeypatch):
    index = pd.Index([f"{number:040}" for number in range(20_000)])
    save(Recipe().fit(pd.DataFrame({"x": np.arange(20_000.0)}, index), np.arange(20_000) % 2), path)
    monkeypatch.setattr("knnkit.utils.memory.get_memory_limit", lambda: 40_000_000)

    assert load(path).explain_predictions([[7.0]])["train_row"][0] == index[7]


def test_save_stores_parameters_that_the_model_predicts_with(path):
    X, y, queries, _ = make_blobs()
    model = Recipe(n_neighbors=1).fit(X, y).set_params(n_neighbors=80, metric="cosine")

    loaded = save_and_load(model, path)

    assert (loaded.n_neighbors, loaded.metric) == (80, "auto")
    assert_array_equal(loaded.predict_proba(queries), Recipe(n_neighbors=80).fit(X, y).predict_proba(queries))


@pytest.mark.parametrize(
    "cv",
    [GroupKFold(3), TimeSeriesSplit(2), RepeatedStratifiedKFold(n_splits=2, n_repeats=2), ShuffleSplit(2)],
    ids=str,
)
def test_load_restores_splitter_of_autoknn(cv, path):
    groups = np.arange(60) % 6 if isinstance(cv, GroupKFold) else None
    model = AutoKNN(cv=cv).fit(*make_people(), groups=groups)

    assert repr(save_and_load(model, path).cv) == repr(cv)


def test_load_keeps_class_weights_of_labels_named_like_format_keys(path):
    class_weight = {"estimator": 2.0, "splitter": 1.0}
    model = Recipe(n_neighbors=1, class_weight=class_weight).fit([[0], [9]], list(class_weight))

    assert save_and_load(model, path).class_weight == class_weight


def test_load_of_corrupt_file_raises_or_predicts_the_same(path):
    X, y, queries, _ = make_blobs()
    model = Recipe().fit(X, y)
    save(model, path)
    content_bytes = path.read_bytes()
    for offset in range(0, len(content_bytes), 61):
        path.write_bytes(content_bytes[:offset])
        with pytest.raises(FileError):
            load(path)
        path.write_bytes(
            content_bytes[:offset] + bytes([content_bytes[offset] ^ 0x55]) + content_bytes[offset + 1 :]
        )
        try:
            loaded = load(path)
        except FileError:
            continue
        assert_array_equal(loaded.predict_proba(queries), model.predict_proba(queries))


def test_load_rejects_pickled_array(path):
    save(Recipe().fit(*make_blobs()[:2]), path)
    np.save(pickled := io.BytesIO(), np.array([{}]))
    rewrite_member(path, "0.npy", lambda _: pickled.getvalue())
    with pytest.raises(FileError, match="damaged"):
        load(path)


@pytest.mark.parametrize(
    "model_path", sorted(MODELS.rglob("*.knn")), ids=lambda path: str(path.relative_to(MODELS))
)
def test_load_of_released_format_predicts_as_its_release_did(model_path):
    """These files are never written again. Format 1 is in tests/models, and format 2 in its subdirectory."""
    model = load(model_path)

    queries = read(model_path.with_suffix(".new.txt"), like=model)

    # A learned map is applied in float32, whose last bits depend on the processor.
    tolerance = 1e-8 if model_path.parent == MODELS else 1e-5
    expected = np.loadtxt(model_path.with_suffix(".expected.txt"))
    assert_allclose(model.predict_proba(queries.X), expected, atol=tolerance)


@pytest.mark.parametrize("model_path", sorted(MODELS.glob("*.knn")), ids=lambda path: path.stem)
def test_format_1_model_predicts_the_same_after_saving_again(model_path, path):
    model = save_and_load(load(model_path), path)

    queries = read(model_path.with_suffix(".new.txt"), like=model)

    assert_allclose(
        model.predict_proba(queries.X), np.loadtxt(model_path.with_suffix(".expected.txt")), atol=1e-8
    )
