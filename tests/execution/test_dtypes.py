"""Which dtype a model computes in, as the plan, `check` and a replay see it."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import visualgen as vg
from tests.helpers import QUICK, ROOT, plan_on_cpu
from visualgen.checkpoint.locate import Location
from visualgen.checkpoint.reader import open_checkpoint
from visualgen.checkpoint.stored_dtype import stored_dtype
from visualgen.cli import app
from visualgen.engine.runner import plan_for_this_machine
from visualgen.execution import devices
from visualgen.execution.dtypes import SLOW_BFLOAT16
from visualgen.execution.memory import memory_needed
from visualgen.execution.plan import plan_execution
from visualgen.guardrail.policy import make_policy
from visualgen.request.service import open_service

SUPER = ROOT / "assets/super-outline"


@pytest.fixture
def native(monkeypatch):
    monkeypatch.setenv("VISUALGEN_CPU_BF16", "1")


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def check(*arguments):
    return json.loads(invoke("check", "--json", *arguments).stdout)["checked"]


@pytest.mark.parametrize(
    ("info", "has_it"),
    [
        ("model name\t: Zen 3\nflags\t\t: fpu avx2 f16c\n\nprocessor\t: 1\n", False),
        ("flags\t\t: avx512f avx512_vnni\n", False),
        ("flags\t\t: avx512f avx512_bf16 avx512_vnni\n", True),
        ("flags\t\t: amx_bf16 amx_tile\n", True),
        ("Features\t: fp asimd asimddp i8mm bf16\n", True),
        ("Features\t: fp asimd asimddp\n", False),
        (None, False),
    ],
)
def test_bfloat16_is_found_among_the_cpus_flags(tmp_path, monkeypatch, info, has_it):
    if info:
        (tmp_path / "cpuinfo").write_text(info)
    monkeypatch.delenv("VISUALGEN_CPU_BF16")
    monkeypatch.setattr(devices, "CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(devices, "read_cpu_info", devices.read_cpu_info.__wrapped__)
    assert devices.this_cpu().has_bfloat16 == has_it


def test_the_override_takes_only_0_or_1(monkeypatch):
    monkeypatch.setenv("VISUALGEN_CPU_BF16", "yes")
    with pytest.raises(vg.ConfigError, match="VISUALGEN_CPU_BF16 must be 0 or 1"):
        devices.this_cpu()


def test_only_a_bfloat16_checkpoint_on_a_cpu_that_has_it_computes_in_it(published, family, monkeypatch):
    models = [published["base"], "pocket", "pocket-4step", family("FLUX.1-dev")]
    assert [stored_dtype(open_checkpoint(model)) for model in models] == ["bfloat16", "float16", "float16", "float32"]
    assert [plan_on_cpu(model).dtype for model in models] == ["float32"] * 4
    monkeypatch.setenv("VISUALGEN_CPU_BF16", "1")
    assert [plan_on_cpu(model).dtype for model in models] == ["bfloat16", "float32", "float32", "float32"]
    assert plan_on_cpu(published["base"]).warnings == ()
    gpu = devices.find_gpu("H100").as_device()
    assert {plan_execution(vg.VisualGenArgs(), open_checkpoint(model), gpu).dtype for model in models} == {"bfloat16"}


def test_the_stored_dtype_is_that_of_most_weights_in_any_form_of_file(published, tmp_path):
    folder = shutil.copytree(published["distilled"], tmp_path / "model")
    tensors = {}
    for path in (folder / "transformer").glob("diffusion_pytorch_model*"):
        tensors |= load_file(path) if path.suffix == ".safetensors" else {}
        path.unlink()
    assert stored_dtype(open_checkpoint(folder)) is None

    pickle = folder / "transformer/diffusion_pytorch_model.bin"
    for dtype in (torch.bfloat16, torch.float32):
        torch.save({name: tensor.to(dtype) for name, tensor in tensors.items()}, pickle)
        assert f"torch.{stored_dtype(open_checkpoint(folder))}" == str(dtype)

    single = pickle.with_suffix(".safetensors")
    save_file({name: tensor.float() if "time" in name else tensor for name, tensor in tensors.items()}, single)
    assert stored_dtype(open_checkpoint(folder)) == "bfloat16"
    for damage in (b"", b"\xff" * 64, b"\2\0\0\0\0\0\0\0[]"):
        single.write_bytes(damage)
        assert stored_dtype(open_checkpoint(folder)) is None


def test_a_hub_model_is_planned_again_once_its_weights_are_here(family, tmp_path, native, monkeypatch):
    source = family("FLUX.1-dev")
    folder = shutil.copytree(source, tmp_path / source.name, ignore=shutil.ignore_patterns("*.safetensors"))
    service = open_service(folder, None, "cpu", make_policy("off", None, False))
    service = replace(service, checkpoint=replace(service.checkpoint, location=Location("a/b", folder, "commit")))
    assert service.plan_execution(devices.this_cpu()).dtype == "bfloat16"
    monkeypatch.setattr(Location, "with_weights", lambda self: shutil.copytree(source, folder, dirs_exist_ok=True))
    assert plan_for_this_machine(service).dtype == "float32"


@pytest.mark.parametrize("dtype", ["float16", "bf16", "", torch.float64, 16])
def test_an_unknown_dtype_is_refused_by_name(dtype):
    name = str(dtype).removeprefix("torch.")
    for start in (vg.VisualGen, vg.serve):
        with pytest.raises(vg.ConfigError, match=f"must be bfloat16 or float32 \\(got '{name}'\\)"):
            start("pocket", dtype=dtype)


def test_bfloat16_on_a_cpu_that_lacks_it_works_warns_and_is_replayed(student, tmp_path):
    params = vg.VisualGenParams(seed=0, num_frames=1, width=32, height=32)
    with vg.VisualGen("pocket-4step", QUICK, dtype=torch.bfloat16) as engine:
        assert engine._executor.pipeline.transformer.dtype == torch.bfloat16
        out = engine.generate("a red car", params)
    assert out.receipt["runtime"]["dtype"] == "bfloat16" and SLOW_BFLOAT16 in out.receipt["warnings"]
    assert not torch.equal(out.video, student.generate("a red car", params).video)

    out.save(tmp_path / "a.mp4")
    replay = ["generate", "--replay", tmp_path / "a.mp4", "-o", tmp_path / "b.mp4"]
    assert "may differ" not in invoke(*replay).stderr
    assert (tmp_path / "a.mp4").read_bytes() == (tmp_path / "b.mp4").read_bytes()
    assert "the dtype was 'bfloat16' and is now 'float32'" in invoke(*replay, "--dtype", "float32").stderr


def test_a_float32_receipt_is_replayed_in_float32_where_the_default_is_bfloat16(published, tmp_path, monkeypatch):
    model = ["--model", published["distilled"]]
    invoke("generate", "a red car", "--size", "32x32", "--seed", 0, *model, "-o", tmp_path / "a.png")
    monkeypatch.setenv("VISUALGEN_CPU_BF16", "1")
    invoke("generate", "--replay", tmp_path / "a.png", "-o", tmp_path / "b.png")
    assert (tmp_path / "a.png").read_bytes() == (tmp_path / "b.png").read_bytes()

    receipt = tmp_path / "c.json"
    invoke("generate", "a red car", "--size", "32x32", *model, "-o", tmp_path / "c.png", "--receipt", receipt)
    (predicted,) = check(*model)
    assert json.loads(receipt.read_text())["runtime"]["dtype"] == predicted["execution"]["dtype"] == "bfloat16"


def test_check_and_the_estimate_follow_the_dtype():
    checkpoint = open_checkpoint(SUPER)
    shape = checkpoint.profile.video.shape
    plans = [plan_execution(vg.VisualGenArgs(), checkpoint, devices.this_cpu(), dtype=d) for d in ("bfloat16", None)]
    narrow, wide = (memory_needed(plan, shape).weights for plan in plans)
    assert wide == pytest.approx(2 * narrow, rel=0.02)

    flags = ["--model", SUPER, "--gpu", "H200", "--ranks", 2]
    usual, usual_layouts = check(*flags)
    asked, asked_layouts = check(*flags, "--dtype", "float32")
    assert (usual["execution"]["dtype"], asked["execution"]["dtype"]) == ("bfloat16", "float32")
    assert f"weights {wide / 1e9:.1f} GB" in asked["facts"]["estimated_memory"]
    assert usual_layouts["facts"] != asked_layouts["facts"] and "in float32" in asked_layouts["notes"][0]
    assert check("--model", "pocket", "--dtype", "bfloat16")[0]["execution"]["warnings"] == [SLOW_BFLOAT16]
    assert "got 'half'" in invoke("check", "--model", "pocket", "--dtype", "half").stderr
    assert "need a --model" in invoke("check", ROOT / "configs/quick-start.yaml", "--dtype", "float32").stderr


@pytest.mark.parametrize("flag", ["--fast", "--dtype=float32"])
def test_the_flags_are_refused_beside_a_url(flag, tmp_path):
    for command in (["generate", "a car", "-o", tmp_path / "a.png"], ["batch", "table.csv", "--out", tmp_path]):
        result = invoke(*command, "--url", "unused", flag)
        assert result.exit_code == 2 and "are the server" in result.stderr
