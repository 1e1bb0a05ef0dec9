import gc
import os
import shutil
import tempfile
from pathlib import Path

# Idle threads of BLAS and OpenMP spin, on cores that the other workers need. The libraries read these as they load.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest

import arraystore
from tests import cases, internals
from tests.layouts import LAYOUTS, MATRIX_LAYOUTS


def pytest_addoption(parser):
    parser.addoption(
        "--thorough", action="store_true", help="run every case of every test, at its full length"
    )
    parser.addoption("--quick", action="store_true", help="run one case of each test that is not marked slow")


def pytest_configure(config):
    config.addinivalue_line("markers", "heavy(*layouts, **values): those cases run only with --thorough")
    config.addinivalue_line(
        "markers", "sampled(n=1): without --thorough, runs each choice of any n parameters"
    )
    config.addinivalue_line("markers", "slow: does not run with --quick")


def pytest_collection_modifyitems(config, items):
    kept = cases.chosen(items, config.getoption("thorough"), config.getoption("quick"))
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_collection_finish():
    """Spare each later run of the cycle collector a walk through every imported library."""
    gc.freeze()


@pytest.fixture(scope="session")
def thorough(request):
    """For a test that repeats something, to do so more often under `--thorough`."""
    return request.config.getoption("thorough")


@pytest.fixture(params=LAYOUTS)
def layout(request):
    return request.param


@pytest.fixture(params=MATRIX_LAYOUTS)
def matrix_layout(request):
    """Also the layouts that hold only matrices, set up so that a small one has many tiles and index nodes."""
    return arraystore.ATMatrix(block=8, fanout=4) if request.param == "atmatrix" else request.param


def _verified(path):
    yield path
    if (path / "versions").is_dir():
        with arraystore.Store(path) as store:
            store.verify()


@pytest.fixture
def path(tmp_path):
    """Where to put a store. It is verified after the test, so tests that do damage use `tmp_path`."""
    yield from _verified(tmp_path / "x.arr")


@pytest.fixture
def fast_folder():
    """A folder in memory where there is one, so that loops of small commits do not wait for the disk."""
    folder = tempfile.mkdtemp(
        prefix="arraystore-", dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    )
    yield Path(folder)
    shutil.rmtree(folder)


@pytest.fixture
def fast_path(fast_folder):
    """Like `path`, in `fast_folder`. Keep the store small."""
    yield from _verified(fast_folder / "x.arr")


@pytest.fixture(scope="session")
def s3_bucket(tmp_path_factory):
    """An empty bucket on a server that runs on loopback until the tests end."""
    pytest.importorskip("obstore")
    from tests import s3

    with s3.server(tmp_path_factory.mktemp("s3")) as bucket:
        yield bucket


@pytest.fixture
def s3_path(s3_bucket):
    """Where to put a store in that bucket: an `arraystore.S3` with its endpoint and keys."""
    from tests import s3

    yield s3.fresh(s3_bucket)
    arraystore.clear_cache()  # what was fetched ahead and never read would count against the next test


@pytest.fixture
def s3_url(s3_path, monkeypatch):
    """The same as text, with the AWS_* variables set for it."""
    from tests import s3

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3.environment(s3_path).items():
        monkeypatch.setenv(name, value)
    return s3_path.url


@pytest.fixture(scope="session")
def _running_proxy(s3_bucket):
    from tests import s3

    with s3.Proxy(s3_bucket.endpoint) as proxy:
        yield proxy
        proxy.shutdown()


@pytest.fixture
def proxy(_running_proxy, monkeypatch):
    """`proxy.to(s3_path)` is the same store, reached through a `tests.s3.Proxy`, with short retries."""
    internals.replace(monkeypatch, s3_retries=2, s3_first_pause=0.001)
    _running_proxy.reset()
    return _running_proxy


@pytest.fixture(autouse=True)
def _restored_settings():
    with internals.restored_settings():
        yield
