import atexit
import gc
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import visualgen as vg
from tests.helpers import INT8, QUICK, edit_json

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith("VISUALGEN_") and name != "VISUALGEN_UPSTREAM_DATA"]:
    del os.environ[name]
os.environ["VISUALGEN_CPU_BF16"] = "0"  # so that bfloat16 checkpoints compute in float32, whichever CPU this is
os.environ["VISUALGEN_CACHE"] = tempfile.mkdtemp(prefix="visualgen-tests-")  # never the user's own
os.environ["HF_DATASETS_CACHE"] = os.environ["VISUALGEN_CACHE"] + "/datasets"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # or load_dataset reports each use to Hugging Face
atexit.register(shutil.rmtree, os.environ["VISUALGEN_CACHE"], ignore_errors=True)

# After `make test &` in a script, Ctrl-C is ignored, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:  # beside a GPU, the interpreter would take Inductor's kernels too
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported, which torch's compiler does

collect_ignore = ["gpu"]  # `make test-gpu` names that folder


def pytest_collection_finish():
    """Hide the imported libraries from the garbage collector. Each load of a model runs it, and they make it slow."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("there is no GPU")


@pytest.fixture(scope="session")
def device():
    return "cuda" if HAS_GPU else "cpu"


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


@pytest.fixture(scope="session")
def pocket_omni():
    with vg.VisualGen("pocket-omni", QUICK) as engine:
        yield engine


@pytest.fixture(scope="session")
def installed_wheel(tmp_path_factory):
    """The bin folder of an environment that has our wheel, and does not know of the checkout."""
    from tests.installing import install_wheel_once

    base = tmp_path_factory.getbasetemp()
    return install_wheel_once((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "wheel")


VARIANTS = {
    "base": {"sound_gen": True, "sound_dim": 8, "action_gen": True, "action_dim": 4},
    "distilled": {},
    "edge": {"hidden_act": "relu2", "qk_norm_for_text": False, "use_und_k_norm_for_gen": True, "attention_bias": True},
}


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """Narrow random models, stored and shaped as NVIDIA's: bf16 shards, a 16x VAE, 48 channels, 2x2 patches."""
    from visualgen.pocket.random_model import save_random_model

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_shard_size": "300KB"}
    folders = {
        name: save_random_model(tmp_path_factory.mktemp(name), distilled=name == "distilled", **sizes, **options)
        for name, options in VARIANTS.items()
    }
    edit_json(
        folders["base"] / "scheduler/scheduler_config.json", use_karras_sigmas=True, sigma_max=200, sigma_min=0.147
    )
    edit_json(folders["edge"] / "model_index.json", use_native_flow_schedule=True)
    return folders


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """A small random checkpoint of another family, by name."""
    from tests.families import save_family

    root = tmp_path_factory.mktemp("families")
    return lambda name: root / name if (root / name).exists() else save_family(root / name)


@pytest.fixture(scope="session")
def omni(tmp_path_factory):
    """Small random Cosmos3 checkpoints that make sound and actions too: "base", "distilled" and "policy"."""
    from tests.modes.oracles import save_all

    return save_all(tmp_path_factory.mktemp("omni"))
