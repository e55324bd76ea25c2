import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, max_examples=20, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

UPSTREAM = Path(os.environ.get("MSTRAIN_UPSTREAM_FIXTURES", Path(__file__).parents[2] / "shared/lite/upstream"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MSTRAIN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def upstream_fixture():
    """Finds a model of MindSpore Lite's own, or its goldens. They are not ours to ship."""

    def find(name):
        if not (UPSTREAM / name).exists():
            pytest.skip(f"{name} is not in MSTRAIN_UPSTREAM_FIXTURES")
        return UPSTREAM / name

    return find
