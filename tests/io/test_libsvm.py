import math
import os
import random
import struct
import subprocess
import sys
from decimal import Decimal, localcontext
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import sparse

from knnkit import Recipe, load, save
from knnkit.io import libsvm, read, read_split
from tests.io.helpers import assert_read_error

TEXT = "1 1:0.5 3:2\n2\n1 2:-1e3\n"
ROWS = [[0.5, 0, 2], [0, 0, 0], [0, -1000, 0]]
DIALECTS = {
    "plain": TEXT,
    "tabs": TEXT.replace(" ", "\t"),
    "runs of spaces": TEXT.replace(" ", "   ").replace("\n", " \n "),
    "padded values": "1 1: .50 3:  2\n2\n1 2: -1e3\n",
    "CRLF": TEXT.replace("\n", "\r\n"),
    "CR": TEXT.replace("\n", "\r"),
    "blank lines": TEXT.replace("\n", "\n\n"),
    "no final line break": TEXT.rstrip(),
    "BOM": "\ufeff" + TEXT,
    "comments": "# a, b; c\n" + TEXT.replace("\n", " # é 9:9\n"),
    "query ids": "1 qid:4 1:0.5 3:2\n2 qid:4\n1 qid:5 2:-1e3#docid = 7\n",
    "unsorted, with a zero": "+1 3:2. 1:.5\n2.0 2:0\n1.0 2:-1E+3\n",
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_read_libsvm_gives_same_rows_for_dialect(write_file, dialect):
    data = read(write_file(DIALECTS[dialect]))

    assert data.X.toarray().tolist() == ROWS
    assert data.X.indices.tolist() == [0, 2, 1]
    assert data.y.tolist() == [1, 2, 1]


@pytest.mark.parametrize(("content", "names"), [(TEXT, ["1", "2", "3"]), ("a 0:1 1:1\n", ["0", "1"])])
def test_read_libsvm_returns_csr_array_named_by_index(write_file, content, names):
    data = read(write_file(content))

    assert isinstance(data.X, sparse.csr_array)
    assert data.feature_names == names


def generate_hard_numbers(rng):
    for _ in range(6000):
        value = struct.unpack("d", rng.randbytes(8))[0]
        if math.isfinite(value):
            yield from (repr(value), f"{value:.17g}", f"{value:.18e}", f"{value:.25e}")
        yield f"{rng.gauss(0, 1):.{rng.randrange(1, 30)}f}"
        yield f"{rng.randrange(10 ** rng.randrange(1, 24))}e{rng.randrange(-340, 280)}"
        value = rng.uniform(1, 10) * 10.0 ** rng.randrange(-30, 30)
        with localcontext(prec=200):
            midpoint = (Decimal(value) + Decimal(math.nextafter(value, math.inf))) / 2
        yield from (f"{midpoint:e}", f"{midpoint:.18e}", f"{midpoint:.19e}", str(2**53 + rng.randrange(4096)))
    yield from ("5e-324", "2.2250738585072011e-308", "1.7976931348623157e308", "1e-99999999999999999999999")
    yield from ("1e23", "0." + "0" * 400 + "1e401", "1" + "0" * 400 + "e-400", "0e999")


def test_read_libsvm_values_equal_python_float(write_file):
    tokens = list(generate_hard_numbers(random.Random(0)))

    X = read(write_file("".join(f"a 1:{token}\n" for token in tokens))).X

    assert X.toarray().ravel().tolist() == list(map(float, tokens))


@pytest.mark.parametrize(
    ("row", "fragment"),
    [
        ("1 3:0.5 3:0.7", "feature 3 appears twice"),
        ("1 3:0 1:1 3:0", "feature 3 appears twice"),
        ("1 3:", "feature 3 has no value"),
        ("1 3: 4:1", "feature 3 has no value"),
        *((f"1 3:{value}", repr(value)) for value in ("abc", "nan", "1e999", "1e", "1_0", "0,5")),
        ("1 3: 1e", "'1e'"),
        ("1 -3:1", "'-3:1'"),
        ("1 3:1 word", "'word'"),
        (f"1 {10**18}:1", "18 digits"),
        ("1,0 3:1", "'1,0'"),
    ],
)
@pytest.mark.parametrize(("template", "line"), [("{}", 1), ("# comment\r\n1 1:1\r\n{}\r\n1 1:1", 3)])
def test_read_libsvm_reports_line_of_invalid_row(write_file, row, fragment, template, line):
    assert_read_error(write_file(template.format(row)), fragment, line=line)


def test_read_libsvm_rejects_file_without_features(write_file):
    assert_read_error(write_file("<html>\n</html>"), "no features")


def test_read_libsvm_rejects_continuous_target(write_file):
    assert_read_error(write_file("".join(f"{i / 7} 1:1\n" for i in range(50))), "continuous", "50")


@pytest.mark.parametrize("option", ["drop", "id_column", "group_column", "time_column"])
def test_read_libsvm_rejects_column_option(write_file, option):
    assert_read_error(write_file(TEXT), f"{option}=", **{option: 1})


@pytest.mark.parametrize("chunk_bytes", [1, 2, 7])
def test_read_libsvm_is_independent_of_chunk_size(write_file, monkeypatch, chunk_bytes):
    monkeypatch.setattr(libsvm, "_CHUNK_BYTES", chunk_bytes)

    data = read(write_file(TEXT.replace("\n", "\r\n") * 3))

    assert data.X.toarray().tolist() == ROWS * 3
    assert data.y.tolist() == [1, 2, 1] * 3


def test_read_split_ignores_width_and_base_of_test_file(write_file):
    train, test = read_split(write_file("+1 1:1\n-1 2:2\n"), write_file("1.0 0:7 2:3 4:1\n"))

    assert train.X.toarray().tolist() == [[1, 0], [0, 2]]
    assert test.X.toarray().tolist() == [[0, 3]]
    assert "Left out 2 values outside the training indices, 1 to 2." in test.notes


def test_read_split_pads_narrower_test_file(write_file):
    _, test = read_split(write_file("a 0:7 3:1\n"), write_file("a 1:1\n"))

    assert test.X.toarray().tolist() == [[0, 1, 0, 0]]


def test_infer_schema_combines_shards(write_file):
    shards = [libsvm.read_shard(write_file(text)) for text in ("1 1:1", "+1 0:2", "word 3:3")]

    schema = libsvm.infer_schema([shard.summary for shard in shards])

    datasets = [libsvm.apply_schema(shard, schema, training=True) for shard in shards]
    assert [data.X.toarray()[0].tolist() for data in datasets] == [[0, 1, 0, 0], [2, 0, 0, 0], [0, 0, 0, 3]]
    assert [data.y[0] for data in datasets] == ["+1", "+1", "word"]


def test_read_libsvm_accepts_billions_of_columns(write_file):
    data = read(write_file("1 3:0.5 4000000000:1"))

    assert data.X.shape == (1, 4_000_000_000)
    assert data.X.indices.tolist() == [2, 3_999_999_999]
    assert data.feature_names[-1] == "4000000000"


def test_read_libsvm_keeps_large_integer_labels_distinct(write_file):
    assert read(write_file(f"{2**53} 1:1\n{2**53 + 1} 1:1")).y.tolist() == [2**53, 2**53 + 1]


def test_read_split_removes_unlabeled_rows_only_from_training(write_file):
    path = write_file("a 1:1\n2:5\n? 1:3\nb 2:1\n")

    train, test = read_split(path, path)

    assert train.y.tolist() == ["a", "b"]
    assert test.y.tolist() == ["a", None, None, "b"]
    assert test.labelled.tolist() == [True, False, False, True]


def test_read_like_returns_no_labels_for_unlabeled_file(write_file):
    assert read(write_file("1:1 2:1\n2:4"), like=read(write_file(TEXT))).y is None


@pytest.mark.parametrize("select_rows", [lambda X: X, lambda X: X[[0, 1, 2]], lambda X: X.copy()])
def test_saved_model_keeps_index_base_zero(write_file, tmp_path, select_rows):
    data = read(write_file("a 0:1\nb 1:1\nc 2:1\n"))
    save(Recipe(n_neighbors=1).fit(select_rows(data.X), data.y), tmp_path / "model")
    model = load(tmp_path / "model")

    assert model.predict(read(write_file("1:1\n2:1\n"), like=model).X).tolist() == ["b", "c"]


MODEL_WITHOUT_SCHEMA = SimpleNamespace(n_features_in_=2, classes_=[1, 2])


def test_read_like_defaults_to_index_base_one(write_file):
    assert read(write_file("1:5"), like=MODEL_WITHOUT_SCHEMA).X.toarray().tolist() == [[5, 0]]


def test_read_like_rejects_index_zero_if_base_is_unknown(write_file):
    assert_read_error(write_file("0:1 1:5"), "index_base=", like=MODEL_WITHOUT_SCHEMA)


def test_read_like_uses_index_base_option(write_file):
    new = read(write_file("0:1 1:5"), like=MODEL_WITHOUT_SCHEMA, index_base=0)

    assert new.X.toarray().tolist() == [[1, 5]]


FUZZ_SCRIPT = r"""
import pathlib, random, sys
from knnkit.io import FileError, libsvm
rng = random.Random(0)
path = pathlib.Path(sys.argv[1])
outcomes = set()
tokens = [bytes([byte]) for byte in b"019:: \t\n\r#.eE+-,q\xff\x01"]
tokens += [b"qid:", b"9" * 25, b"nan", b"\x1f\x8b"]
for _ in range(3000):
    text = bytearray(b"+1 qid:3 1:0.5 7:-2.5e-3\nword 2:12345678901234567890.5 # note\n")
    for _ in range(rng.randrange(6)):
        index = rng.randrange(len(text) + 1)
        text[index : index + rng.randrange(4)] = rng.choice(tokens)
    path.write_bytes(text[: rng.randrange(2 * len(text))])
    try:
        libsvm.read_shard(path).X.check_format()
        outcomes.add("read")
    except FileError:
        outcomes.add("rejected")
assert outcomes == {"read", "rejected"}
"""


def run_python(script, *arguments, **environment):
    command = [sys.executable, "-c", script, *arguments]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_scanner_stays_in_bounds_on_corrupt_text(tmp_path):
    run_python(FUZZ_SCRIPT, tmp_path / "corrupt", NUMBA_BOUNDSCHECK="1")


@pytest.mark.parametrize(("content", "unused_module"), [(TEXT, "pandas"), ("x,kind\n1,a\n", "numba")])
def test_read_imports_only_needed_libraries(write_file, content, unused_module):
    script = "import sys; from knnkit import read; read(sys.argv[1]); print(*sys.modules)"

    modules = run_python(script, write_file(content)).split()

    assert {unused_module, "sklearn", "matplotlib"}.isdisjoint(modules)


@pytest.mark.parametrize("convert", [lambda X: X, lambda X: X[:2], lambda X: X / 2])
def test_read_like_keeps_index_base_of_dense_training_rows(write_file, convert):
    data = read(write_file("a 0:1\nb 1:1 2:1\n"))
    model = Recipe(n_neighbors=1).fit(convert(data.X.toarray()), data.y)

    assert read(write_file("1:5\n"), like=model).X.toarray().tolist() == [[0, 5, 0]]


def test_dense_zero_based_rows_reduce_to_plain_values(write_file):
    rows = read(write_file("a 0:1\nb 1:1 2:1\n")).X.toarray()

    assert type(rows.sum()) is np.float64
    assert type(rows.sum(axis=0)) is np.ndarray
