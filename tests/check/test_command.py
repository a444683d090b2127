import json
import re
import shutil

import pytest
import torch
from diffusers import Cosmos3OmniTransformer
from PIL import Image
from typer.testing import CliRunner

import visualgen as vg
from tests.helpers import FIRST_FRAME, INT8, ROOT, copy_model, run_cli, write_lists
from visualgen.check.report import CheckResult, ExecutionRecord, Facts
from visualgen.checkpoint.families.cosmos3 import DEFAULTS
from visualgen.cli import app
from visualgen.execution.memory import tower_bytes
from visualgen.models.cosmos3.transformer import Cosmos3Transformer
from visualgen.request.prompts import read_prompt

ROCKFALL = ROOT / "assets/prompts/rockfall.json"
SUPER = ROOT / "assets/super-outline"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(*arguments):
    result = CliRunner().invoke(app, ["check", "--json", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout)["checked"] if result.stdout else result.stderr


def test_nvidias_negative_prompt_is_fixed_in_exactly_four_fields(upstream, tmp_path):
    path = shutil.copyfile(upstream / "cosmos-assets/neg_prompt.json", tmp_path / "neg_prompt.json")
    before = path.read_bytes()
    code, (section,) = check("--nvidia", path)
    fields = [f"subjects[{n}].appearance_details" for n in range(3)] + ["aesthetics.mood_atmosphere"]
    assert code == 1 and [finding["field"] for finding in section["findings"]] == [
        f"negative_prompt.{field}" for field in fields
    ]
    assert path.read_bytes() == before
    code, (section,) = check("--nvidia", "--fix", path)
    assert code == 3 and not section["findings"] and section["diff"].count("\n+ ") == 4
    assert path.read_bytes() == before.replace(b"color bleeding", b"color smearing").replace(
        b"lifeless and", b"inert and"
    )


def test_without_the_lists_nvidia_is_never_called_safe(tmp_path):
    assert check("--nvidia", ROCKFALL)[0] == 3
    assert check("--nvidia", ROCKFALL, "--blocklist", write_lists(tmp_path, [], ["zorp"]))[0] == 3
    assert check("--nvidia", ROCKFALL, "--blocklist", write_lists(tmp_path, ["zorp"]))[0] == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [("negative.txt", "\r\n café,\r\n{} \r\n"), ("my-NegativePrompt.json", '{{\r\n\t"é" :"\\u00e9 {}"}}')],
)
def test_a_fix_keeps_encoding_line_ends_and_layout(tmp_path, encoding, name, text):
    path = tmp_path / name
    path.write_bytes(text.format("Color bleeding in a **bold** 3 * 4 grid").encode(encoding))
    check("--nvidia", "--fix", path)
    assert path.read_bytes() == text.format("Color smearing in a bold 3 x 4 grid").encode(encoding)


@pytest.mark.parametrize(
    ("text", "flag", "fixed"),
    [
        ("color bleeding", "--fix", False),
        ("color bleeding", "--fix-positive", True),
        ("color bleeding, and a man bleeding", "--fix-positive", False),
        ("color bleeding and **gore**", "--fix-positive", False),
    ],
)
def test_a_positive_prompt_is_touched_only_on_request_and_harm_never(tmp_path, text, flag, fixed):
    (path := tmp_path / "negative_space.txt").write_text(text)
    assert check("--nvidia", flag, path)[0] == (3 if fixed else 1)
    assert path.read_text() == ("color smearing" if fixed else text)


def test_tokens_and_crop_are_the_engines(student, tmp_path):
    Image.open(FIRST_FRAME).resize((300, 100)).save(wide := tmp_path / "wide.JPG")
    code, (model, prompt, image) = check(ROCKFALL, wide, "--model", "pocket-4step")
    receipt = student.generate(
        read_prompt(ROCKFALL), vg.VisualGenParams(image_reference=vg.MediaRef(str(wide), "path"))
    ).receipt
    assert code == 0 and "distilled: 4 steps" in model["facts"]["contract"]
    assert prompt["facts"] == receipt["prompt"]
    assert list(image["facts"]["crop"].values()) == receipt["input_image"]["crop"] == [75, 0, 225, 100]


def test_a_prompt_that_would_be_cut_is_a_finding_and_a_missing_tokenizer_is_not_a_pass(tmp_path):
    folder = copy_model("pocket", tmp_path)
    (tmp_path / "long.txt").write_text("<|user|>" * 5000)
    code, (_, section) = check("long.txt", "--model", folder)
    assert code == 1 and "907 of its 5003 tokens would be cut" in section["findings"][0]["message"]
    (folder := copy_model("pocket-4step", tmp_path)).joinpath("text_tokenizer/tokenizer.json").unlink()
    assert check(ROCKFALL, "--model", folder)[0] == 3


@pytest.mark.parametrize("config", [{}, {"hidden_size": 5120, "num_attention_heads": 64, "hidden_act": "relu2"}])
def test_the_weights_counted_from_json_are_those_that_load(config):
    with torch.device("meta"):
        real = sum(weight.numel() for weight in Cosmos3Transformer(Cosmos3OmniTransformer(**config)).parameters())
    counted = sum(tower_bytes(DEFAULTS | config, tower, 2, None, 1) for tower in ("reasoner", "generator"))
    assert counted == pytest.approx(2 * real, rel=3e-3)  # a few small layers are float32


@pytest.mark.parametrize("gpus", [1, 4, 8])
def test_super_fits_an_h100_only_with_a_ready_config(tmp_path, gpus):
    (tmp_path / "plain.yaml").write_text("{}")
    files = "plain.yaml", ROOT / f"configs/cosmos3-super-{gpus}gpu.yaml"
    code, (_, plain, ready) = check(*files, "--model", SUPER, "--gpu", "H100")
    assert code == 1 and "more than one H100" in str(plain) and "fits one H100" in str(ready)
    assert check(files[1], "--model", SUPER, "--gpu", "H100")[0] == 0


def test_it_lists_layouts_as_estimates():
    code, (_, layouts) = check("--model", SUPER, "--ranks", 8, "--gpu", "H100")
    assert code == 0 and "{tp_size: 2, ulysses_size: 4}" in str(layouts) and "none was measured" in str(layouts)
    assert "cfg_size" not in str(layouts) and check("--ranks", 8)[0] == 2


@pytest.mark.parametrize(
    ("name", "content", "flags", "code", "message"),
    [
        ("a.yaml", "attention_config: {backnd: FA4}", [], 1, "did you mean 'backend'"),
        ("a.yml", "quant_config: {quant_algo: W4A16}", [], 1, "is not built"),
        ("a.json", '{"cache_config": 7}', [], 1, "cache_config: "),
        ("a.yaml", "compilation_config: {resolutions: [[60, 96]]}", ["--model", "pocket"], 1, "try 96x56 or 96x64"),
        ("a.json", '{"a": 1, "a": 2}', [], 1, "appears twice"),
        ("a.txt", "a gory scene", [], 1, "gory"),
        ("a.txt", "a car", ["--model", "pocket", "--size", "100x64"], 1, "multiples of 8"),
        ("a.png", "text", [], 1, "not a recognized image"),
        ("a.pdf", "", [], 2, "the suffix must say"),
        ("a.txt", "a car", ["a.tx"], 2, "did you mean 'a.txt'"),
        ("a.txt", "a car", ["--blocklist", "."], 2, "would not be read"),
        ("a.txt", "a car", ["--size", "96x64"], 2, "need a --model"),
        ("a.yaml", "", ["--gpu", "H1000"], 2, "did you mean 'H100'"),
        ("a.yaml", "", ["--fix"], 2, "need a prompt file"),
    ],
)
def test_exit_codes(tmp_path, name, content, flags, code, message):
    (tmp_path / name).write_text(content)
    got, report = check(name, *flags)
    assert got == code and message in (report if code == 2 else json.dumps(report))


def test_it_imports_no_torch_and_prints_text_as_text(tmp_path):
    (tmp_path / "neg.txt").write_text("\x1b[2J color bleeding")
    result = run_cli(
        "check",
        INT8,
        ROCKFALL,
        FIRST_FRAME,
        "neg.txt",
        "--model=pocket",
        "--gpu=H100",
        "--nvidia",
        "--fix",
        cwd=tmp_path,
        flags=["-X", "importtime"],
    )
    assert result.returncode == 1 and "tokens: " in result.stdout and "+\\x1b[2J color smearing" in result.stdout
    assert not re.search(r"\| +(torch|transformers|diffusers)$", result.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    ("text", "mode", "fixed"),
    [
        ('{"model": "*soft\\tfocus*"}', 0o640, '{"model": "soft\\tfocus"}'),
        ('{"color bleeding": 1, "color smearing": 2}', 0o640, None),
        ('{"a": "color bleeding"}', 0o444, None),
    ],
)
def test_a_fix_never_spoils_a_file(tmp_path, text, mode, fixed):
    (path := tmp_path / "neg.json").write_text(text)
    path.chmod(mode)
    assert check("--nvidia", "--fix", path)[0] == (3 if fixed else 1)
    assert (path.read_text(), path.stat().st_mode & 0o777) == (fixed or text, mode)


def test_a_revision_that_cannot_apply_is_noted(tmp_path):
    (tmp_path / "a.yaml").write_text("revision: fp8")
    assert "'fp8' is idle" in check("a.yaml", "--model", "pocket")[1][1]["notes"][0]


def test_the_text_says_what_will_run_on_the_named_gpu():
    arguments = ["check", str(ROOT / "configs/cosmos3-super-1gpu.yaml"), "--model", str(SUPER), "--gpu", "A100"]
    lines = CliRunner().invoke(app, arguments).stdout.splitlines()
    start = lines.index("  visualgen on A100: bfloat16, compiled")
    assert lines[start + 1 : start + 3] == [
        "  kernels: attention sdpa, linear emulated-fp8",
        "  offload: reasoner, generator",
    ]
    assert lines[start + 3].startswith("  warning: FP8 arithmetic is emulated in 896 of 896 linear layers")


def test_a_model_alone_is_planned_for_the_cpu_and_a_cards_memory_alone_names_no_kernel():
    _, (model,) = check("--model", "pocket")
    assert model["refusals"] == [] and model["execution"] == {
        "device": "cpu",
        "dtype": "float32",
        "kernels": {"attention": "sdpa"},
        "compiled": False,
        "cuda_graphs": False,
        "offload": [],
        "ranks": 1,
        "config_notes": [],
        "warnings": [],
    }
    _, (model,) = check("--model", "pocket", "--gpu_memory", 24)
    assert model["execution"] is None and "estimated_memory" in model["facts"]


def test_the_guide_names_every_key_of_the_json():
    guide = (ROOT / "docs/guides/check.md").read_text().partition("## The JSON")[2]
    for schema in (CheckResult, ExecutionRecord, Facts):
        keys = [field.serialization_alias or name for name, field in schema.model_fields.items()]
        assert [key for key in keys if f"`{key}`" not in guide] == []
