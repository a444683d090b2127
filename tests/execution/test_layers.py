"""The linear layers that the plan reads from config.json are those that diffusers builds from it."""

from dataclasses import replace

import diffusers
import pytest
import torch

from visualgen.checkpoint.reader import FAMILIES, open_checkpoint
from visualgen.config import ParallelConfig
from visualgen.execution.layers import LAYERS, list_linear_layers
from visualgen.models.cosmos3.weights import IN_FLOAT32, UNUSED
from visualgen.models.pipeline import accepted_by


def assert_as_in_diffusers(checkpoint):
    for denoiser, config in checkpoint.files.denoisers.items():
        kind = getattr(diffusers, config["_class_name"])
        with torch.device("meta"):
            model = kind(**accepted_by(kind, config))
        wanted = []
        for name, module in model.named_modules():
            if not isinstance(module, torch.nn.Linear) or (checkpoint.is_cosmos3 and f"{name}.".startswith(UNUSED)):
                continue
            kept = IN_FLOAT32 if checkpoint.is_cosmos3 else kind._keep_in_fp32_modules or ()
            wanted.append((name, module.out_features, module.in_features, bool(set(kept) & set(name.split(".")))))
        assert sorted(list_linear_layers(checkpoint, denoiser, ParallelConfig())) == sorted(wanted)


def test_every_family_lists_its_layers():
    assert set(LAYERS) == {family.name for family in FAMILIES}


@pytest.mark.parametrize("name", ["base", "edge"])
def test_cosmos3(published, name):
    assert_as_in_diffusers(open_checkpoint(published[name]))


@pytest.mark.parametrize("name", ["Wan2.1-I2V-14B", "Wan2.2-T2V-A14B", "FLUX.1-dev", "FLUX.1-schnell", "Qwen-Image"])
def test_another_family(family, name):
    assert_as_in_diffusers(open_checkpoint(family(name)))


@pytest.mark.parametrize("name", ["Wan2.1-T2V-1.3B", "FLUX.1-dev", "Qwen-Image"])
def test_the_sizes_that_a_config_leaves_out_are_diffusers_defaults(family, name):
    checkpoint = open_checkpoint(family(name))
    required = ("_class_name", "num_layers", "num_single_layers", "num_attention_heads", "attention_head_dim")
    config = {key: value for key, value in checkpoint.files.transformer.items() if key in required}
    assert_as_in_diffusers(replace(checkpoint, files=replace(checkpoint.files, denoisers={"transformer": config})))
