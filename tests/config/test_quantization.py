"""From a user's `quant_config` and a checkpoint's `quantization_config` to a scheme."""

import re

import pytest

import visualgen as vg
from visualgen.config.quantization import Scheme, StepPolicy, asked_scheme, choose_scheme, stored_scheme

POLICY = {
    "schema_version": 1,
    "type": "first_last_n",
    "index_space": "denoising_loop_iteration",
    "scope": ["transformer"],
    "default_mode": "native",
    "first_steps": {"mode": "a16", "count": 2},
    "last_steps": {"mode": "a16", "count": 1},
    "overlap": "native",
    "reasoner": "a16",
}


def stored(**keys):
    return {"quantization_config": {"quant_algo": "FP8"} | keys}


def test_a_checkpoints_scheme_is_static_and_the_users_keeps_its_step_policy():
    denoiser = stored(ignore=["proj_in"], runtime={"diffusion_step_policy": POLICY})
    policy = StepPolicy(first=2, last=1, overlap=False, reasoner=True)
    assert choose_scheme({}, denoiser) == Scheme("FP8", ("proj_in",), at_load=False, static_inputs=True, policy=policy)
    assert choose_scheme({"quant_algo": "FP8"}, denoiser) == Scheme("FP8", policy=policy)


def test_a_mixed_checkpoint_lists_each_layers_format():
    layers = {"a": {"quant_algo": "NVFP4"}, "b": {"quant_algo": "FP8"}}
    assert stored_scheme(stored(quant_algo="MIXED_PRECISION", quantized_layers=layers)).mixture == ("NVFP4", "FP8")


@pytest.mark.parametrize(("steps", "exact"), [(5, [0, 1, 4]), (2, [0]), (1, [])])
def test_which_steps_a_policy_leaves_unrounded(steps, exact):
    policy = StepPolicy(first=2, last=1, overlap=False, reasoner=False)
    assert [step for step in range(steps) if policy.exact(step, steps)] == exact


def test_patterns_match_a_module_or_an_ancestor():
    scheme = Scheme("FP8", ignore=("layers.0", r"re:.*\.mlp", "head.*", "absent"))
    modules = ["layers.0.attn.q", "layers.01.attn.q", "layers.1.mlp.up", "head"]
    assert [module for module in modules if scheme.covers(module)] == ["layers.01.attn.q"]
    assert scheme.unmatched(modules) == ["absent"]


def test_a_group_may_restate_its_format():
    part = {"num_bits": 4, "type": "float", "dynamic": True, "group_size": 16}
    group = {"weights": part, "input_activations": part, "targets": ["Linear"]}
    assert asked_scheme({"quant_algo": "NVFP4", "config_groups": {"all": group}}) == Scheme("NVFP4")


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"a": {}, "b": {}}, "expected exactly one named group"),
        ({"a": 3}, "expected exactly one named group"),
        ({"a": {"weights": 3}}, "must be `key: value` lines"),
        ({"a": {"targets": ["to_q"]}}, "targets cannot pick modules"),
        ({"a": {"outputs": {}}}, "'outputs' is not built"),
        ({"a": {"weights": {"num_bits": 4}}}, "FP8 has num_bits 8 (got 4)"),
        ({"a": {"input_activations": {"symmetric": False}}}, "'symmetric' is not built"),
    ],
)
def test_a_group_that_asks_for_more_is_refused(groups, message):
    with pytest.raises(vg.ConfigError, match=re.escape(message)):
        asked_scheme({"quant_algo": "FP8", "config_groups": groups})


@pytest.mark.parametrize(
    ("config", "denoiser", "error", "message"),
    [
        ({"quant_algo": "INT8"}, stored(), vg.ConfigError, "the checkpoint is already FP8"),
        ({"quant_algo": "FP8", "dynamic": False}, {}, vg.ConfigError, "static scales need a checkpoint"),
        ({}, stored(quant_method="bitsandbytes"), vg.CheckpointError, "only ModelOpt's"),
        ({}, stored(quant_algo="INT8"), vg.CheckpointError, "only FP8 and NVFP4"),
        (
            {},
            stored(runtime={"diffusion_step_policy": POLICY | {"schema_version": 2}}),
            vg.CheckpointError,
            "only first_last_n, version 1",
        ),
    ],
)
def test_what_a_checkpoint_cannot_give_is_refused(config, denoiser, error, message):
    with pytest.raises(error, match=message):
        choose_scheme(config, denoiser)
