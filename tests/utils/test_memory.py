import psutil
import pytest

from knnkit.utils import memory


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    def write(membership, limit_files):
        (tmp_path / "cgroup").write_text(membership)
        for name, content in limit_files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)

    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    memory.get_memory_limit.cache_clear()
    yield write
    memory.get_memory_limit.cache_clear()


@pytest.mark.parametrize(
    ("membership", "limit_files"),
    [
        ("0::/\n", {"memory.max": "5000\n"}),
        ("0::/job/step\n", {"job/memory.max": "5000\n", "job/step/memory.max": "max\n"}),
        ("3:cpu:/\n4:memory:/job\n", {"memory/job/memory.limit_in_bytes": "5000\n"}),
        ("4:memory:/docker/unmounted\n", {"memory/memory.limit_in_bytes": "5000\n"}),
    ],
)
def test_get_memory_limit_reads_cgroup_limit(write_cgroups, membership, limit_files):
    write_cgroups(membership, limit_files)

    assert memory.get_memory_limit() == 5000


def test_get_memory_limit_is_physical_memory_without_cgroups(write_cgroups):
    assert memory.get_memory_limit() == psutil.virtual_memory().total


def test_check_memory_rejects_only_above_limit(write_cgroups):
    write_cgroups("0::/\n", {"memory.max": "100000000"})

    memory.check_memory(1e8, "Hashing")
    with pytest.raises(memory.MemoryLimitError, match=r"Hashing .* 0\.20 GB .* 0\.10 GB"):
        memory.check_memory(2e8, "Hashing")
