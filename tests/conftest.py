import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, max_examples=20, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# The kernels, the compile cache and the memory figures under test are those of a CPU, also where JAX finds a GPU.
os.environ["JAX_PLATFORMS"] = "cpu"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MSTRAIN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """Each compilation collects garbage, which takes long if it must walk all that earlier modules have left."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def upstream_fixture():
    """Finds a model of MindSpore Lite's own, or its goldens. They are not ours to ship."""

    def find(name):
        folder = os.environ.get("MSTRAIN_UPSTREAM_FIXTURES")
        if not folder or not Path(folder, name).exists():
            pytest.skip(f"{name} is not in MSTRAIN_UPSTREAM_FIXTURES")
        return Path(folder, name)

    return find
