import pytest


@pytest.fixture
def write_file(tmp_path):
    """Return a function that writes text or bytes to a new file, whose name does not reveal its format."""

    def write_content(content, name=None):
        path = tmp_path / (name or f"data{len(list(tmp_path.iterdir()))}")
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_content
