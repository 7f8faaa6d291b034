import pytest

pytest.importorskip("distributed")


@pytest.fixture(scope="package")
def client():
    from knnkit.distributed import connect

    with connect("local", n_workers=2, threads_per_worker=1) as client:
        yield client
