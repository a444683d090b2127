import math

import pytest

import visualgen as vg
from tests.checkpoint.outlines import outline, write_files
from visualgen.checkpoint.calibration import calibrate
from visualgen.checkpoint.reader import open_checkpoint
from visualgen.config import SkipSoftmaxAttentionConfig

FIT = {"formula": "a * exp(-b * target_sparsity)", "coefficients": {"a": 3, "b": 2}}


def calibrated(folder, group, **asked):
    groups = {"first": {"algorithm": "skip_softmax"} | group}
    transformer = {"num_layers": 2, "num_single_layers": 2, "sparse_attention_config": {"config_groups": groups}}
    checkpoint = open_checkpoint(write_files(folder, outline("FluxPipeline", transformer)))
    return calibrate(SkipSoftmaxAttentionConfig(**asked), checkpoint, "transformer")


def test_the_formula_gives_the_threshold_and_patterns_count_layers_across_lists(tmp_path):
    ignore = ["transformer_blocks.1.*", "transformer.single_transformer_blocks.0.attn"]
    group = {"threshold_scale_factor": FIT, "target_sparsity": 0.1, "ignore": ignore}
    config, dense_layers = calibrated(tmp_path, group, target_sparsity=0.5)
    assert config.threshold_scale_factor == pytest.approx(3 / math.e)
    assert dense_layers == {1, 2}


@pytest.mark.parametrize("formula", ["open('file')", "1e308 * 10", "1 +", "1 + " * 200 + "1"], ids=range(4))
def test_a_formula_that_is_not_finite_arithmetic_is_refused(tmp_path, formula):
    with pytest.raises(vg.CheckpointError, match="sparse_attention_config cannot be used"):
        calibrated(tmp_path, {"threshold_scale_factor": {"formula": formula}}, target_sparsity=0.5)


def test_a_target_needs_a_formula(tmp_path):
    with pytest.raises(vg.ConfigError, match="needs a calibration formula"):
        calibrated(tmp_path, {}, target_sparsity=0.5)
