import collections
import gc
import itertools
import os
import zlib
from fnmatch import fnmatch
from pathlib import Path

import jax
import pytest
from hypothesis import settings
from jax.experimental.compilation_cache import compilation_cache
from jaxtyping import install_import_hook

from tests.shapes import CHECKED_MODULES

install_import_hook(CHECKED_MODULES, "tests.shapes.check_shapes")
# Tracing makes millions of objects, which makes frequent collections slow.
gc.set_threshold(100_000)
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Nearly every case compiles, so a plain run takes one case of each test. The rest are slow."""
    cases_by_test = collections.defaultdict(list)
    for item in items:
        patterns = [each for mark in item.iter_markers("slow_cases") for each in mark.args]
        if any(fnmatch(item.callspec.id, pattern) for pattern in patterns):
            item.add_marker("slow")
        if item.get_closest_marker("slow"):
            item.add_marker("optimised")
        else:
            cases_by_test[item.path, item.originalname].append(item)
    for (_, name), cases in cases_by_test.items():
        # A hash of the name spreads the choice over dtypes, shapes and lowerings.
        del cases[zlib.crc32(name.encode()) % len(cases)]
        for item in cases:
            item.add_marker("slow")


@pytest.fixture(autouse=True, scope="session")
def _compile_each_program_once(tmp_path_factory, worker_id):
    """Workers share their programs, and so do runs that set `CONJAX_TEST_CACHE`."""
    base = tmp_path_factory.getbasetemp()
    default = (base if worker_id == "master" else base.parent) / "programs"
    directory = os.environ.get("CONJAX_TEST_CACHE", str(default))
    jax.config.update("jax_compilation_cache_dir", directory)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # An import may have compiled something, and JAX would keep to its choice of no cache.
    compilation_cache.reset_cache()


@pytest.fixture(autouse=True)
def _optimise_only_where_marked(request):
    """Unoptimised machine code takes a quarter less time to compile."""
    is_marked = request.node.get_closest_marker("optimised") is not None
    jax.config.update("jax_disable_most_optimizations", not is_marked)


@pytest.fixture(autouse=True)
def _restart_trace_count(monkeypatch):
    """Earlier tests must not make conjax drop its programs while one counts compilations."""
    monkeypatch.setattr("conjax._transforms.caching._trace_numbers", itertools.count(1))


@pytest.fixture(params=["float64", "float32"])
def dtype(request):
    """Each dtype in the mode that its users run: float32 is JAX's default, with x64 off."""
    with jax.enable_x64(request.param == "float64"):
        yield request.param


@pytest.fixture(
    params=[
        pytest.param(False, id="first"),
        pytest.param(True, id="second", marks=pytest.mark.slow),
    ]
)
def second_order(request):
    """Second derivatives take three times as long to compile."""
    return request.param


@pytest.fixture
def float32():
    with jax.enable_x64(False):
        yield


@pytest.fixture
def on_cpu():
    """For bounds on memory. A GPU's blocks are larger than a test's data."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def reference_data():
    directory = os.environ.get("CONJAX_REFERENCE_DATA")
    if directory is None:
        pytest.skip("CONJAX_REFERENCE_DATA is not set")
    return Path(directory)


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_programs():
    yield
    jax.clear_caches()
