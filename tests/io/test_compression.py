import bz2
import gzip
import io
import lzma
import pickle
import zipfile
from compression import zstd

import pytest

from knnkit.io import FileError, limits, read
from knnkit.utils import memory
from tests.io.helpers import CSV, ROWS, assert_read_error, get_rows

CONTENT = CSV.encode()


def compress_like_pzstd(content):
    """Return a skippable frame, then a frame with the window of `zstd --long=31`."""
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    return b"\x50\x2a\x4d\x18\x04\0\0\0size" + compressor.compress(content) + compressor.flush()


def make_zip(content, names=("rows",)):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, content)
    return file.getvalue()


@pytest.mark.parametrize(
    "compress", [gzip.compress, bz2.compress, lzma.compress, zstd.compress, compress_like_pzstd, make_zip]
)
def test_read_decompresses_by_content(write_file, compress):
    assert get_rows(read(write_file(compress(CONTENT)))) == ROWS


INVALID_FILES = {
    "empty": (b"", "no rows"),
    "only comments": (b"# nothing\n\n", "no rows"),
    "truncated gzip": (gzip.compress(CONTENT * 99)[:-12], "truncated"),
    "truncated Zstandard": (zstd.compress(CONTENT * 99)[:-5], "truncated"),
    "corrupt Zstandard": (zstd.compress(CONTENT)[:4] + b"\xff" * 40, "corrupt"),
    "two members": (make_zip(CONTENT, ["a", "b"]), "'a', 'b'"),
    "UTF-16": (CSV.encode("utf-16-le"), "encoding="),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_read_rejects_invalid_file(write_file, name):
    content, fragment = INVALID_FILES[name]

    assert_read_error(write_file(content), fragment)


def test_read_rejects_absent_file(tmp_path):
    assert_read_error(tmp_path / "absent", "cannot be opened")


def test_file_error_survives_pickling():
    assert str(pickle.loads(pickle.dumps(FileError("rows.csv", "bad.", 3)))) == "rows.csv, line 3: bad."


@pytest.mark.parametrize(
    ("limit", "fragment"), [("MAX_LINE_BYTES", "1 MiB"), ("MAX_DECOMPRESSED_BYTES", "GiB")]
)
def test_read_stops_decompressing_at_limit(write_file, monkeypatch, limit, fragment):
    monkeypatch.setattr(limits, limit, 1 << 20)

    assert_read_error(write_file(gzip.compress(b"1" * (4 << 20))), fragment)


@pytest.mark.parametrize("row", [b"1 1:1\n", b"1,a\n"])
def test_read_memory_check_counts_short_rows(write_file, monkeypatch, row):
    content = row * 500_000
    # The text fits 10 times, but its arrays take more.
    monkeypatch.setattr(memory, "get_memory_limit", lambda: 10 * len(content))

    assert_read_error(write_file(gzip.compress(content)), "memory")
