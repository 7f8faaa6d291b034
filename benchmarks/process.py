"""Reading files, whole processes from start to exit, `Recipe` on DataFrames, and peak memory."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.datasets import load_svmlight_files

from benchmarks.harness import (
    Case,
    Comparison,
    Measurement,
    format_seconds,
    get_dataset_paths,
    load_dataset,
    measure_best_time,
)
from benchmarks.tables import (
    PIPELINE_SCRIPT,
    get_temporary_path,
    load_mixed_table,
    make_peer_pipeline,
    write_mixed_table,
    write_pixel_table,
)
from knnkit import Recipe, read, read_split, save

MILLION = 1_000_000
KNN_COMMAND = ("-m", "knnkit")

TEXT_SCRIPT = """
import sys
from sklearn.datasets import load_svmlight_files
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
X, y, X_test, y_test = load_svmlight_files(sys.argv[1:])
model = make_pipeline(TfidfTransformer(), KNeighborsClassifier(metric="cosine", n_jobs=-1))
print(model.fit(X, y).score(X_test, y_test))
"""
SPLIT_SCRIPT = f"""{PIPELINE_SCRIPT}
import sys
train, test = map(pd.read_csv, sys.argv[1:3])
model.fit(train.drop(columns="label"), train["label"])
print(model.score(test.drop(columns="label"), test["label"]))
"""
PROBABILITIES_SCRIPT = f"""{PIPELINE_SCRIPT}
import sys
train, test = map(pd.read_csv, sys.argv[1:3])
model.fit(train.drop(columns="label"), train["label"])
table = pd.DataFrame(model.predict_proba(test.drop(columns="label")), columns=model.classes_)
table.insert(0, "prediction", table.idxmax(axis=1))
table.to_csv(sys.argv[3], index=False)
print((table["prediction"] == test["label"]).mean())
"""
CROSS_VALIDATION_SCRIPT = f"""{PIPELINE_SCRIPT}
import sys
from sklearn.model_selection import cross_val_score
table = pd.read_csv(sys.argv[1])
print(cross_val_score(model, table, table.pop("label")).mean())
"""
SAVED_MODEL_SCRIPT = """
import sys, joblib, pandas as pd
row = pd.read_csv(sys.argv[2])
print(joblib.load(sys.argv[1]).score(row, row.pop("label")))
"""
# A thread samples the memory, because the operating system's peak would include the setup.
PEAK_MEMORY_SCRIPT = """
import sys, threading, time, psutil
{setup}
process = psutil.Process()
initial = peak = process.memory_info().rss
def sample_memory():
    global peak
    while True:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.001)
threading.Thread(target=sample_memory, daemon=True).start()
result = {job}
print(max(peak, process.memory_info().rss) - initial)
"""
LOAD_ROWS_SCRIPT = """
import pickle
from knnkit import KNNClassifier
with open(sys.argv[1], "rb") as file:
    X, y, queries = pickle.load(file)
"""


def generate_cases(data_directory: Path) -> Iterator[Case]:
    news_paths = get_dataset_paths(data_directory, "20news")
    yield "Read 20news", partial(compare_libsvm_readers, news_paths)
    yield "Read a CSV, 1,000,000 × 13", lambda: compare_table_readers(write_mixed_table(MILLION), pd.read_csv)
    yield "Read a CSV, 20,000 × 785", lambda: compare_table_readers(write_pixel_table(20_000), pd.read_csv)
    yield "Read a Parquet file, 1,000,000 × 13", compare_parquet_readers
    yield "Memory to read the CSV of 1,000,000 rows", measure_reading_memory
    yield "Whole process, 20news", partial(compare_processes, news_paths, TEXT_SCRIPT, news_paths)
    for row_count, query_count in (150, 50), (MILLION, 1000):
        title = f"Whole process, CSV of {row_count:,} rows, {query_count:,} test rows"
        yield title, partial(compare_split_processes, row_count, query_count)
    yield (
        "Whole process, CSV of 20,000 rows, probabilities of 50,000 to a file",
        compare_probability_processes,
    )
    yield "Whole process, cross-validate a CSV of 20,000 rows", compare_cross_validation_processes
    yield "Whole process, saved model of 20,000 rows, one new row", compare_saved_model_processes
    for row_count in 150, 100_000:
        yield f"Recipe.fit, DataFrame of {row_count:,} rows", partial(compare_frame_fits, row_count)
    yield "Recipe.predict, DataFrame of one row, 20,000 training rows", compare_single_row_predictions
    yield "knn --help", measure_help_time
    yield "First run ever, knn --demo", partial(measure_first_run, "--demo")
    yield "First run ever, r8", partial(measure_first_run, *get_dataset_paths(data_directory, "r8"))
    yield "First run ever, --auto on 1,000 rows", lambda: measure_first_run(write_mixed_table(1000), "--auto")
    for name, storage in ("mnist", "array"), ("mnist", "CSR"), ("20news", "CSR"):
        title = f"Memory of fit and predict, {name}, {storage}"
        yield title, partial(measure_search_memory, data_directory, name, storage)


def run_python(*argv: object, **environment: str) -> str:
    """Run Python in a new process, and return its standard output."""
    return subprocess.check_output([sys.executable, *map(str, argv)], env=os.environ | environment, text=True)


def compare_libsvm_readers(paths: list[Path]) -> Comparison:
    return Comparison(
        lambda: read_split(*paths)[0].X,
        {"scikit-learn": lambda: load_svmlight_files(paths)[0]},
        3,
        lambda actual, expected: (actual != expected[:, : actual.shape[1]]).nnz == 0,
    )


def compare_table_readers(path: Path, read_with_pandas: Callable[[Path], pd.DataFrame]) -> Comparison:
    def are_equal(actual: pd.DataFrame, expected: pd.DataFrame) -> bool:
        return all(column.equals(expected[name].astype(column.dtype)) for name, column in actual.items())

    return Comparison(lambda: read(path).X, {"pandas": lambda: read_with_pandas(path)}, None, are_equal)


def compare_parquet_readers() -> Comparison:
    path = get_temporary_path("mixed.parquet")
    pd.read_csv(write_mixed_table(MILLION)).to_parquet(path)
    return compare_table_readers(path, pd.read_parquet)


def measure_peak_bytes(setup: str, job: str, path: Path) -> int:
    return int(run_python("-c", PEAK_MEMORY_SCRIPT.format(setup=setup, job=job), path))


def measure_reading_memory() -> Measurement:
    path = write_mixed_table(MILLION)
    setup = "import knnkit.io, pandas"
    knnkit_bytes = measure_peak_bytes(setup, "knnkit.read(sys.argv[1])", path)
    pandas_bytes = measure_peak_bytes(setup, "pandas.read_csv(sys.argv[1])", path)
    value = f"{knnkit_bytes / 1e6:.0f} MB (pandas {pandas_bytes / 1e6:.0f} MB)"
    return Measurement(value, "twice pandas", knnkit_bytes <= 2 * pandas_bytes)


def compare_processes(argv: list, peer_script: str, peer_argv: list) -> Comparison:
    """The two differ in tied votes and in folds, so their accuracies are only close."""
    return Comparison(
        lambda: json.loads(run_python(*KNN_COMMAND, *argv, "--json"))["accuracy"],
        {"scikit-learn script": lambda: float(run_python("-c", peer_script, *peer_argv))},
        2,
        lambda accuracy, peer_accuracy: abs(accuracy - peer_accuracy) < 0.05,
    )


def compare_split_processes(row_count: int, query_count: int) -> Comparison:
    paths = [write_mixed_table(row_count), write_mixed_table(query_count)]
    return compare_processes(paths, SPLIT_SCRIPT, paths)


def compare_probability_processes() -> Comparison:
    paths = [write_mixed_table(20_000), write_mixed_table(50_000)]
    output_path = get_temporary_path("probabilities.csv")
    argv = [*paths, "--probabilities", "--output", output_path]
    return compare_processes(argv, PROBABILITIES_SCRIPT, [*paths, output_path])


def compare_cross_validation_processes() -> Comparison:
    paths = [write_mixed_table(20_000)]
    return compare_processes(paths, CROSS_VALIDATION_SCRIPT, paths)


def compare_saved_model_processes() -> Comparison:
    X, y = load_mixed_table(20_000)
    model_path = get_temporary_path("model.knn")
    peer_model_path = get_temporary_path("model.joblib")
    save(Recipe().fit(X, y), model_path)
    joblib.dump(make_peer_pipeline().fit(X, y), peer_model_path)
    row_path = write_mixed_table(1)
    return compare_processes([model_path, row_path], SAVED_MODEL_SCRIPT, [peer_model_path, row_path])


def compare_frame_fits(row_count: int) -> Comparison:
    X, y = load_mixed_table(row_count)
    pipeline = make_peer_pipeline()
    peers = {"ColumnTransformer pipeline": lambda: pipeline.fit(X, y)}
    return Comparison(lambda: Recipe().fit(X, y), peers, 1 if row_count < 1000 else 2)


def compare_single_row_predictions() -> Comparison:
    X, y = load_mixed_table(20_000)
    model = Recipe().fit(X, y)
    pipeline = make_peer_pipeline().fit(X, y)
    row = load_mixed_table(150)[0][:1]
    peers = {"ColumnTransformer pipeline": lambda: pipeline.predict(row)}
    return Comparison(lambda: model.predict(row), peers, 1, np.array_equal)


def measure_help_time() -> Measurement:
    seconds = measure_best_time(lambda: run_python(*KNN_COMMAND, "--help"))[0]
    return Measurement(format_seconds(seconds), "0.2 s", seconds <= 0.2)


def measure_first_run(*argv: object) -> Measurement:
    with tempfile.TemporaryDirectory() as cache_directory:
        start_time = time.perf_counter()
        run_python(*KNN_COMMAND, *argv, NUMBA_CACHE_DIR=cache_directory)
        seconds = time.perf_counter() - start_time
    return Measurement(format_seconds(seconds), "20 s", seconds < 20)


def measure_search_memory(data_directory: Path, name: str, storage: str) -> Measurement:
    X, y, queries, _ = load_dataset(data_directory, name)
    arrays = [X, queries]
    if storage == "CSR":
        X = sparse.csr_array(X, dtype=float)
        queries = sparse.csr_array(queries, dtype=float)
        arrays = [array for rows in (X, queries) for array in (rows.data, rows.indices, rows.indptr)]
    input_bytes = sum(array.nbytes for array in arrays)
    path = get_temporary_path("rows.pickle")
    pd.to_pickle((X, y, queries), path)
    metric = "cosine" if name == "20news" else "euclidean"
    job = f"KNNClassifier(10, metric={metric!r}).fit(X, y).predict(queries)"
    measure_peak_bytes(LOAD_ROWS_SCRIPT, job, path)  # Compiles the kernels, if they are not cached.
    peak_bytes = measure_peak_bytes(LOAD_ROWS_SCRIPT, job, path)
    max_bytes = 2 * input_bytes + 300e6
    value = f"{peak_bytes / 1e6:.0f} MB above {input_bytes / 1e6:.0f} MB of input"
    return Measurement(value, f"{max_bytes / 1e6:.0f} MB", peak_bytes <= max_bytes)
