import numpy as np
from safetensors.numpy import save_file

from tests.helpers import copy_model
from visualgen.checkpoint.fingerprint import fingerprint
from visualgen.checkpoint.locate import locate


def test_a_copy_is_the_same_model_and_one_changed_tensor_is_another(tmp_path):
    folder = copy_model("pocket", tmp_path)
    assert fingerprint(locate(folder)) == fingerprint(locate("pocket")) != fingerprint(locate("pocket-4step"))
    tensors, seen = {"large": np.zeros(9 << 20, np.float32), "small": np.zeros(3, np.float32)}, set()
    for changed in ({}, {"large": tensors["large"] + 1}, {"small": tensors["small"] + 1}):
        save_file(tensors | changed, folder / "transformer/shard.safetensors")
        seen.add(fingerprint(locate(folder)))
    assert len(seen) == 3
