import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import visualgen as vg
from tests.helpers import INT8

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith("VISUALGEN_") and name != "VISUALGEN_UPSTREAM_DATA"]:
    del os.environ[name]
os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported, which torch may do


@pytest.fixture(scope="session")
def upstream():
    """NVIDIA's schema, configs and prompts, which are not part of this repository."""
    if not os.environ.get("VISUALGEN_UPSTREAM_DATA"):
        pytest.skip("VISUALGEN_UPSTREAM_DATA is not set")
    return Path(os.environ["VISUALGEN_UPSTREAM_DATA"])


@pytest.fixture(scope="session")
def student():
    with vg.VisualGen("pocket-4step") as engine:
        yield engine


@pytest.fixture(scope="session")
def teacher():
    with vg.VisualGen("pocket") as engine:
        yield engine


@pytest.fixture(scope="session")
def student_server():
    with vg.serve("pocket-4step", config=INT8) as server:
        yield server


@pytest.fixture(scope="session")
def teacher_server():
    with vg.serve("pocket") as server:
        yield server
