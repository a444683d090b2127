"""The sparse methods against their definitions, written out in float64, and the C++ against the reference."""

import itertools
import math

import pytest
import torch
from diffusers import UniPCMultistepScheduler
from hypothesis import given, settings
from hypothesis import strategies as st

import visualgen as vg
from tests.helpers import copy_model, edit_json
from tests.kernels.oracle import draw, exact, l1
from visualgen.attention import attend
from visualgen.checkpoint.calibration import calibrate, evaluate
from visualgen.checkpoint.reader import open_checkpoint
from visualgen.config import SkipSoftmaxAttentionConfig
from visualgen.config.attention import HOPPER_RECIPE
from visualgen.kernels import int8, library
from visualgen.kernels.dense import dense_attention
from visualgen.kernels.inputs import Blocks, cut

GRID, TEXT = (5, 6, 11), 37
TOKENS = math.prod(GRID)
CONTEXT = {"grid": GRID, "text_length": TEXT}
NOTHING = {
    "vsa": {"vsa_sparsity": 0},
    "sol_attn": {"tau": -1000},
    "skip_softmax": {"threshold_scale_factor": 1e-30},
}


def config(algorithm, quantized=False, **keys):
    recipe = {"quant_attention_config": HOPPER_RECIPE._asdict() | {"smooth_k": True}} if quantized else {}
    return {"backend": "TRTLLM", "sparse_attention_config": {"algorithm": algorithm, **keys}, **recipe}


def local(joint=False):
    """Tokens that are near each other are alike, as in a model."""
    q, k, v = draw(TOKENS + TEXT * joint, TEXT + TOKENS, 32, batch=2)
    drift = torch.randn(8, 32, generator=torch.Generator().manual_seed(1)).repeat_interleave(48, 0)[:TOKENS]
    q[:, :, -TOKENS:] += drift
    k[:, :, -TOKENS:] += drift
    return q, k, v


def means(x, groups):
    x = x.double().repeat_interleave(4 // x.shape[1], 1)[:, :, -TOKENS:]
    return torch.stack([x[:, :, groups == n].mean(2) for n in range(groups.max() + 1)], 2)


def per_pair(kept, groups, queries):
    return torch.nn.functional.pad(kept[:, :, groups][..., groups], (TEXT, 0, queries - TOKENS, 0), value=True)


@pytest.mark.parametrize("joint", [False, True])
@pytest.mark.parametrize("algorithm", NOTHING)
def test_skipping_nothing_is_dense(algorithm, joint):
    q, k, v = local(joint)
    wanted, wanted_lse = exact(q, k, v)
    for quantized, limit in ((False, 1e-5), (True, 0.04)):
        out, lse = attend(q, k, v, config(algorithm, quantized, **NOTHING[algorithm]), context=CONTEXT, return_lse=True)
        assert l1(out, wanted) < limit and l1(lse, wanted_lse) < limit


@pytest.mark.parametrize("joint", [False, True])
def test_vsa_attends_to_the_top_cubes_and_blends_by_its_gates(joint):
    q, k, v = local(joint)
    cubes = torch.tensor([(t // 4 * 2 + h // 4) * 3 + w // 4 for t, h, w in itertools.product(*map(range, GRID))])
    coarse = (means(q, cubes) @ means(k, cubes).mT / 32**0.5).softmax(3)
    kept = coarse >= coarse.topk(math.ceil(0.3 * 12)).values[..., -1:]
    fine, _ = exact(q, k, v, attn_mask=per_pair(kept, cubes, q.shape[2]))
    assert l1(attend(q, k, v, config("vsa", vsa_sparsity=0.7), context=CONTEXT), fine) < 1e-5
    assert l1(attend(q, k, v, config("vsa", True, vsa_sparsity=0.7), context=CONTEXT), fine) < 0.04
    assert l1(fine, exact(q, k, v)[0]) > 0.1

    gates = tuple(torch.randn(2, 2, 4, TOKENS, 32, generator=torch.Generator().manual_seed(2)))
    fine[:, :, -TOKENS:] = gates[0] * (coarse @ means(v, cubes))[:, :, cubes] + gates[1] * fine[:, :, -TOKENS:]
    assert l1(attend(q, k, v, config("vsa", vsa_sparsity=0.7), context=CONTEXT | {"gates": gates}), fine) < 1e-5


@pytest.mark.parametrize("kind", ["diag", "exact"])
@pytest.mark.parametrize("joint", [False, True])
def test_sol_keeps_the_other_blocks_as_their_means(kind, joint):
    q, k, v = local(joint)
    blocks, gain = torch.arange(TOKENS) // 64, math.log2(math.e) / 32**0.5
    q_bar, k_bar, v_bar = (means(x, blocks) for x in (q, k, v))
    centred = k_bar - (mu := k_bar.mean(2, keepdim=True))
    covariance = centred.mT @ centred / 6 * (torch.eye(32) if kind == "diag" else 1)
    theta = gain * q_bar @ mu.mT + 0.3 * (gain**2 * (q_bar @ covariance * q_bar).sum(3, keepdim=True) + 1e-6).sqrt()
    kept = (gain * q_bar @ k_bar.mT > theta) | ((torch.arange(6)[:, None] - torch.arange(6)).abs() <= 1)
    assert 0.3 < kept.double().mean() < 0.8
    # A proxy is its block with every key and value replaced by the mean.
    exactly = per_pair(kept, blocks, q.shape[2])
    keys, values = (torch.cat([x.repeat_interleave(2, 1), bar[:, :, blocks]], 2) for x, bar in ((k, k_bar), (v, v_bar)))
    wanted, _ = exact(q, keys, values, attn_mask=torch.cat([exactly, ~exactly[..., TEXT:]], 3))
    for quantized, limit in ((False, 1e-5), (True, 0.04)):
        got = attend(q, k, v, config("sol_attn", quantized, tau=0.3, thresh_type=kind), context=CONTEXT)
        assert l1(got, wanted) < limit


def test_skip_softmax_drops_a_tile_only_if_all_its_rows_agree():
    q, k, v = draw(200, 128 + 500, 32)
    q, k[:, :, 128:256] = q + 2, k[:, :, 128:256] + 0.6  # the first tile of media keys draws every query
    scores = q.double() @ k.double().repeat_interleave(2, 1).mT / 32**0.5
    peaks = torch.stack([tile.amax(3) for tile in scores.split(128, 3)], 3)
    votes = peaks[..., 1:] - peaks.cummax(3).values[..., :-1] < math.log(0.05)
    dropped = torch.cat([rows.all(2, keepdim=True).expand_as(rows) for rows in votes.split(128, 2)], 2)
    assert dropped.any() and (votes & ~dropped).any()
    wanted, _ = exact(
        q, k, v, attn_mask=torch.nn.functional.pad(~dropped, (1, 0), value=True)[..., torch.arange(628) // 128]
    )
    got = attend(q, k, v, config("skip_softmax", threshold_scale_factor=0.05 * 628), context={"text_length": 128})
    assert l1(got, wanted) < 1e-5 < l1(got, exact(q, k, v)[0])


@pytest.mark.parametrize("quantized", [False, True])
def test_skip_softmax_never_drops_text(quantized):
    q, k, v = draw(50, 400, 32)
    got = attend(q, k, v, config("skip_softmax", quantized, threshold_scale_factor=1e30), context={"text_length": 300})
    assert l1(got, exact(q, k[:, :, :300], v[:, :, :300])[0]) < 0.04


@pytest.mark.parametrize("path", library.usable_paths())
@settings(max_examples=15)
@given(
    rows=st.lists(st.integers(1, 128), min_size=1, max_size=3),
    columns=st.lists(st.integers(1, 128), min_size=2, max_size=5),
    tail=st.booleans(),
    skip=st.sampled_from([0, 0.1]),
)
def test_the_kernel_equals_the_reference_on_ragged_blocks(path, rows, columns, tail, skip):
    q, k, v = draw(sum(rows), sum(columns), 40)
    q, k[:, :, columns[0] : sum(columns[:2])] = q / 2 + 1, -3  # the second block is faint beyond doubt
    generator = torch.Generator().manual_seed(0)
    chosen = torch.rand(1, 4, len(rows), len(columns), generator=generator) < 0.7
    chosen[..., 0] = True
    bias = torch.randn(1, 4, len(rows), columns[-1], generator=generator) if tail else None
    ours, theirs = (Blocks(rows, columns, chosen.clone(), bias, skip * 0.01, 1) for _ in range(2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VISUALGEN_CPU_ISA", path)
        assert l1(int8.in_blocks(q, k, v, blocks=ours), dense_attention(q, k, v, blocks=theirs)) < 0.04
    assert torch.equal(ours.computed, theirs.computed) and not (skip and ours.computed[..., 1].any())


def test_a_block_that_is_left_out_is_not_read():
    q, k, v = draw(64, 128)
    blocks = Blocks([64], cut(128, 64), torch.tensor([True, False]).repeat(1, 4, 1, 1))
    mask = torch.where(torch.arange(128) < 64, 0, math.nan)
    assert l1(int8.in_blocks(q, k, v, blocks=blocks, attn_mask=mask), exact(q, k[:, :, :64], v[:, :, :64])[0]) < 0.04


def test_the_cutoff_counts_timesteps_as_upstream_does():
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
    # Wan's own schedule, which upstream's counts are for. diffusers 0.43 starts at 1, and so lands on 0.9 exactly.
    scheduler.set_timesteps(40, sigmas=torch.linspace(0.999, 0, 41)[:-1].numpy())
    q, k, v = draw(200, 200, 8, heads=1, kv_heads=1)
    dense, counts = dense_attention(q, k, v), []
    for cutoff in (1.0, 0.97, 0.94, 0.93, 0.9, 0.86):
        sparse = config("sol_attn", disabled_until_timestep=cutoff, tau=9)
        outs = [attend(q, k, v, sparse, context={"timestep": t / 1000}) for t in scheduler.timesteps[:16].tolist()]
        counts.append(sum(torch.equal(out, dense) for out in outs))
    assert counts == [0, 4, 7, 8, 10, 14]
    assert torch.equal(attend(q, k, v, sparse, context={"timestep": cutoff}), dense)
    assert torch.equal(attend(q, k, v, config("sol_attn", tau=9, dense_layers=[2]), context={"layer": 2}), dense)


def test_masks_are_honoured_or_refused_and_nan_shows():
    q, k, v = local()
    mask = torch.arange(TEXT + TOKENS) % 3 > 0
    for sparse in (config("sol_attn", tau=9), config("skip_softmax", threshold_scale_factor=1e-9)):
        assert l1(attend(q, k, v, sparse, attn_mask=mask), exact(q, k, v, attn_mask=mask)[0]) < 1e-5
    with pytest.raises(ValueError, match="no mask"):
        attend(q, k, v, config("vsa"), attn_mask=mask, context=CONTEXT)
    for context, message in ((None, "needs a context"), ({"grid": (1, 2, 3)}, "grid must be"), ({"gird": 1}, "'grid'")):
        with pytest.raises(ValueError, match=message):
            attend(q, k, v, config("vsa"), context=context)
    k[0, 0, 200, 0] = math.nan
    for algorithm, quantized in itertools.product(NOTHING, (False, True)):
        assert attend(q, k, v, config(algorithm, quantized, **NOTHING[algorithm]), context=CONTEXT).isnan().any()


@pytest.mark.parametrize(
    "formula", ["open('x')", "a.real", "[a]", "exp(1, 2)", "c", "9**9**9", "1/0", "a *", "1" * 600]
)
def test_a_formula_is_arithmetic_or_refused(formula):
    assert evaluate("a * exp(b * s) - 2**-1", {"a": 1000, "b": 5, "s": 0.5}) == 1000 * math.exp(2.5) - 0.5
    with pytest.raises((ValueError, ArithmeticError, SyntaxError)):
        evaluate(formula, {"a": 1})


def test_the_checkpoints_calibration_and_its_precedence(tmp_path):
    folder = copy_model("pocket-4step", tmp_path)
    with pytest.raises(vg.ConfigError, match="needs a calibration formula"):
        vg.VisualGen(folder, {"attention_config": config("skip_softmax", target_sparsity=0.5)})
    fit = {"formula": "a * exp(b * target_sparsity)", "coefficients": {"a": 1000, "b": 5}}
    group = {"algorithm": "skip_softmax", "threshold_scale_factor": fit, "target_sparsity": 0.2}
    group |= {"disabled_until_timestep": 0.9, "ignore": ["layers.0.*", "transformer.layers.4.self_attn"]}
    edit_json(folder / "transformer/config.json", sparse_attention_config={"config_groups": {"g": group}})

    def found(**keys):
        filled, layers = calibrate(SkipSoftmaxAttentionConfig(**keys), open_checkpoint(folder), "transformer")
        return filled.threshold_scale_factor, filled.disabled_until_timestep, layers

    assert found() == (1000 * math.e, 0.9, {0, 4})
    assert found(target_sparsity=0, disabled_until_timestep=1)[:2] == (1000, 1)
    assert found(target_sparsity=0, threshold_scale_factor=7)[0] == 7
    with vg.VisualGen(folder, {"attention_config": config("skip_softmax", True)}) as engine:
        receipt = engine.generate("a car", vg.VisualGenParams(seed=0)).receipt
    assert 0 < receipt["skipped"]["attention"] < 3 / 5 and "at least the" in " ".join(receipt["warnings"])


@pytest.mark.parametrize("algorithm", NOTHING)
def test_on_cosmos3(student, algorithm):
    params, quick = vg.VisualGenParams(seed=0, num_frames=5), {"compilation_config": {"skip_warmup": True}}
    with vg.VisualGen("pocket-4step", quick | {"attention_config": config(algorithm, **NOTHING[algorithm])}) as engine:
        got = engine.generate("a red car", params)
    assert (got.video.int() - student.generate("a red car", params).video).abs().max() <= 1
    assert got.receipt["skipped"]["attention"] == 0 and got.receipt["kernels"]["sparse"] == algorithm
    assert ("no VSA gates" in " ".join(got.receipt["warnings"])) == (algorithm == "vsa")
