import pytest

import visualgen as vg
from tests.helpers import QUICK


@pytest.fixture(scope="package")
def engines(omni):
    """An engine for each of the checkpoints of `omni`."""
    opened = {name: vg.VisualGen(folder, QUICK, device="cpu") for name, folder in omni.items()}
    yield opened
    for engine in opened.values():
        engine.shutdown()
