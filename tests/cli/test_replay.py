import io
import json
import shutil

import av
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

import visualgen as vg
from tests.helpers import FIRST_FRAME, IMAGE, ROOT, file_bytes, run_cli
from visualgen.cli import app
from visualgen.engine import runner
from visualgen.models.cosmos3 import text as tokens
from visualgen.request.prompts import chat_turns
from visualgen.request.replay import read_original


@pytest.mark.slow
def test_a_served_clip_is_made_again_here_byte_for_byte(student_server, tmp_path):
    """Neither the server's attention recipe nor the length that was asked for is given again."""
    frame = tmp_path / "frame.bmp"
    frame.write_bytes(file_bytes(Image.open(FIRST_FRAME), "BMP"))
    clip = vg.Client(student_server.url).video("the car jumps \U0001f697", image=FIRST_FRAME, num_frames=7, fps=9)
    clip.save(tmp_path / "a.mp4")
    carried = json.loads(av.open(io.BytesIO(clip.data)).metadata["comment"])
    assert carried == clip.receipt | {"id": None, "created": None, "seconds": {}}
    replay = ["generate", "--replay", "a.mp4", "-o", "b.mp4"]
    assert "pass it as --image" in run_cli(*replay, cwd=tmp_path).stderr
    assert "is another" in run_cli(*replay, "--image", ROOT / "assets/gallery/02.png", cwd=tmp_path).stderr
    result = run_cli(*replay, "--image", FIRST_FRAME, cwd=tmp_path)
    assert (tmp_path / "b.mp4").read_bytes() == clip.data and "may differ" not in result.stderr, result.stderr


@pytest.mark.slow
def test_a_guided_still_is_made_again_and_another_kernel_is_named(
    teacher, teacher_server, student, student_server, tmp_path
):
    params = vg.VisualGenParams(num_inference_steps=3, negative_prompt="red", extra_params=IMAGE | {"flow_shift": 2})
    teacher.generate("a car", params).save(tmp_path / "a.png")
    run_cli("generate", "--replay", "a.png", "-o", "b.png", "--url", teacher_server.url, cwd=tmp_path)
    assert Image.open(tmp_path / "a.png").tobytes() == Image.open(tmp_path / "b.png").tobytes()
    receipt = student.generate("a car", vg.VisualGenParams(extra_params=IMAGE)).receipt
    (tmp_path / "r.json").write_text(json.dumps(receipt), encoding="utf-16")
    result = run_cli("generate", "--replay", "r.json", "-o", "c.png", "--url", student_server.url, cwd=tmp_path)
    assert "the attention kernel was 'sdpa' and is now 'int8-cpu" in result.stderr


def test_the_receipt_can_be_left_out(student, tmp_path):
    out = student.generate("a secret car", vg.VisualGenParams(num_frames=1))
    for name in ("a.png", "a.mp4"):
        assert b"secret" in out.save(tmp_path / name).read_bytes()
        assert b"secret" not in out.save(tmp_path / name, embed_receipt=False).read_bytes()
        with pytest.raises(vg.RequestError, match="holds no receipt"):
            read_original(tmp_path / name)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"visualgen": "9", "format": 2}', "has format 2"),
        (b'{"visualgen": "0", "format": 1, "model": null}', "written by the client"),
        (b'{"visualgen": "0", "format": 1, "model": 3}', "model: "),
        (b"\0\0\0\x18ftypisom", "could not be decoded"),
        (b"text", "not a recognized image"),
        (b'{"prompt": "a car"}', "holds no receipt"),
    ],
)
def test_what_cannot_be_replayed_says_why(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(vg.RequestError, match=message):
        read_original(tmp_path / "file")


def release_1_receipt(folder, **request):
    """A receipt as release 1 wrote it, of a 96x64 clip of 17 frames at 12 fps, with another request."""
    receipt = json.loads((ROOT / "tests/release_1/data/receipt.json").read_text())
    receipt["request"] |= request
    receipt["input_image"] = None
    (folder / "old.json").write_text(json.dumps(receipt))
    return receipt


# Each text is what release 1 gave the model.
@pytest.mark.parametrize(
    ("changes", "text"),
    [
        (
            {"prompt": '{"fps":30,"a":"a car"}'},
            '{"fps": 12.0, "a": "a car", "duration": "1s", "resolution": {"H": 64, "W": 96}, "aspect_ratio": "4,3"}',
        ),
        (
            {"prompt": "a car.\n", "use_duration_template": False},
            "a car. This video is of 64x96 resolution.",
        ),
        (
            {
                "prompt": '{"a":"a car","duration":"5s"}',
                "use_duration_template": False,
                "use_resolution_template": False,
            },
            '{"a": "a car"}',
        ),
    ],
)
def test_a_receipt_of_release_1_gives_the_model_the_text_that_it_read_then(tmp_path, monkeypatch, changes, text):
    monkeypatch.chdir(tmp_path)
    release_1_receipt(tmp_path, **changes)
    seen = []
    monkeypatch.setattr(tokens, "chat_turns", lambda text, *rest: seen.append(text) or chat_turns(text, *rest))
    for source in ("old.json", "again.mp4"):  # the replay's own receipt replays too
        result = CliRunner().invoke(app, ["generate", "--replay", source, "-o", "again.mp4"], catch_exceptions=False)
        assert "another rule" not in result.output
    assert seen == [text, text]


def test_so_does_its_negative_prompt(tmp_path):
    off = {"use_duration_template": False, "use_resolution_template": False}
    release_1_receipt(tmp_path, prompt="a car.", negative_prompt="blur", guidance_scale=2, **off)
    assert read_original(tmp_path / "old.json").fields()["negative_prompt"] == "blur."


def test_another_decoder_or_text_rule_is_named(tmp_path):
    receipt = release_1_receipt(tmp_path, prompt='{"fps": 30}')
    original = read_original(tmp_path / "old.json")
    assert list(original.differences(receipt)) == []
    tiled = receipt | {"kernels": receipt["kernels"] | {"vae": "tiled"}}
    assert list(original.differences(tiled)) == ["the VAE kernel was 'plain' and is now 'tiled', so pixels may differ"]
    (warning,) = original.differences(receipt | {"request": receipt["request"] | {"text_rule": 2}})
    assert "by another rule" in warning


@pytest.mark.parametrize(
    ("kernels", "warns"),
    [
        ({"attention": "sdpa"}, False),
        ({"attention": "int8-cpu-avx2"}, True),
        ({"attention": "triton-int8-fp8"}, True),
        ({"attention": "sdpa", "linear": "cpu-int8+emulated-int8"}, True),
    ],
)
def test_an_older_revision_of_our_kernels_is_named_if_they_ran(tmp_path, student, kernels, warns):
    old = release_1_receipt(tmp_path) | {"kernels": kernels}
    (tmp_path / "old.json").write_text(json.dumps(old))
    revision = student.generate("a car", vg.VisualGenParams(extra_params=IMAGE)).receipt["runtime"]["kernel_revision"]
    replayed = old | {"runtime": old["runtime"] | {"kernel_revision": revision}}
    warnings = list(read_original(tmp_path / "old.json").differences(replayed))
    assert ["another revision of our kernels" in each for each in warnings] == [True] * warns


@pytest.mark.parametrize(
    ("part", "change", "warning"),
    [
        ("runtime", {"compiled": True}, "the execution mode was 'uncompiled' and is now 'compiled'"),
        ("runtime", {"dtype": "bfloat16"}, "the dtype was 'float32' and is now 'bfloat16'"),
        ("runtime", {"ranks": 2}, "the number of ranks was 1 and is now 2"),
        ("kernels", {"sparse": "vsa"}, "the sparse attention method was 'none' and is now 'vsa'"),
        ("kernels", {"attention": "sdpa-cudnn"}, "the attention kernel was 'sdpa' and is now 'sdpa-cudnn'"),
    ],
)
def test_each_change_in_how_it_ran_is_named(tmp_path, part, change, warning):
    receipt = release_1_receipt(tmp_path)
    replayed = receipt | {part: receipt[part] | change}
    assert list(read_original(tmp_path / "old.json").differences(replayed)) == [f"{warning}, so pixels may differ"]


@pytest.mark.parametrize(
    ("section", "then", "now"),
    [
        ("cache_config", None, {"cache_backend": "cache_dit"}),
        ("attention_config", *({"sparse_attention_config": {"vsa_sparsity": share}} for share in (0.5, 0.9))),
        ("quant_config", {"quant_algo": "FP8"}, {"quant_algo": "FP8", "ignore": ["layers.0.*"]}),
        ("parallel_config", {"ulysses_size": 2}, {"ring_size": 2}),
    ],
)
def test_another_setting_is_named_though_the_kernels_are_the_same(tmp_path, section, then, now):
    receipt = release_1_receipt(tmp_path)
    receipt["runtime"]["config"] = {section: then}
    (tmp_path / "old.json").write_text(json.dumps(receipt))
    original = read_original(tmp_path / "old.json")
    receipt["runtime"]["config"] = {section: then or {}, "compilation_config": {"skip_warmup": True}}
    assert list(original.differences(receipt)) == []
    receipt["runtime"]["config"] = {section: now}
    assert list(original.differences(receipt)) == [f"the {section} is not the original's, so pixels may differ"]


def replay_with_runtime(folder, *flags, **runtime):
    """Replay a still whose receipt has these changes, and return the command's result and the new receipt."""
    receipt = read_original(ROOT / "tests/release_1/data/still.png").to_json()
    receipt["runtime"] |= runtime
    (folder / "old.json").write_text(json.dumps(receipt))
    files = ["--replay", folder / "old.json", "-o", folder / "new.png", "--receipt", folder / "new.json"]
    result = CliRunner().invoke(app, ["generate", *map(str, [*files, *flags])], catch_exceptions=False)
    return result, json.loads((folder / "new.json").read_text())


@pytest.mark.parametrize("was_compiled", [True, False])
def test_a_replay_compiles_as_its_original_did_whatever_the_default(tmp_path, monkeypatch, was_compiled):
    """A GPU's default is to compile, and release 1's `generate` did not follow it. The compiler is a stand-in."""
    compiled = []
    monkeypatch.setattr("visualgen.execution.rules.asks_to_compile", lambda args, device_type: not was_compiled)
    monkeypatch.setattr(runner, "compiler_problem", lambda device: "")
    monkeypatch.setattr(torch, "compile", lambda function, **options: compiled.append(function) or function)
    result, receipt = replay_with_runtime(tmp_path, compiled=was_compiled)
    assert bool(compiled) == receipt["runtime"]["compiled"] == was_compiled
    assert "execution mode" not in result.stderr


def test_a_replay_that_cannot_compile_says_so_and_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "compiler_problem", lambda device: "there is no C++ compiler")
    result, receipt = replay_with_runtime(tmp_path, compiled=True, config={"torch_compile_config": {"enable": True}})
    assert "uncompiled, which is slower, as there is no C++ compiler" in result.stderr
    assert "was 'compiled' and is now 'uncompiled'" in result.stderr and not receipt["runtime"]["compiled"]


def test_a_config_of_ones_own_decides_on_compiling_too(tmp_path):
    (tmp_path / "mine.yaml").write_text("torch_compile_config: {enable: false}")
    result, receipt = replay_with_runtime(tmp_path, "--visual_gen_args", tmp_path / "mine.yaml", compiled=True)
    assert "was 'compiled' and is now 'uncompiled'" in result.stderr and not receipt["runtime"]["compiled"]


def test_what_is_gone_is_told_from_what_a_server_does_not_report(tmp_path):
    receipt = release_1_receipt(tmp_path)
    sparse = receipt | {"kernels": {"attention": "sdpa", "sparse": "vsa"}}
    (tmp_path / "old.json").write_text(json.dumps(sparse))
    original = read_original(tmp_path / "old.json")
    (warning,) = original.differences(receipt)
    assert "was 'vsa' and is now 'none'" in warning
    from_trtllm_serve = dict.fromkeys(receipt) | {"request": {"prompt": "a car", "seed": 6}}
    warnings = list(original.differences(from_trtllm_serve))
    assert warnings and all("is now 'unknown'" in warning for warning in warnings)


@pytest.mark.parametrize(
    ("part", "key", "value", "message"),
    [
        ("request", "seed", ..., "its receipt lacks request.seed"),
        ("runtime", "compiled", ..., "its receipt lacks runtime.compiled"),
        ("request", "frame_rate", 0, "request.frame_rate: Input should be greater than 0"),
        ("request", "text_rule", 3, "request.text_rule: Input should be 1 or 2"),
    ],
)
def test_a_damaged_receipt_names_the_key(tmp_path, part, key, value, message):
    receipt = release_1_receipt(tmp_path)
    receipt[part][key] = value
    if value is ...:
        del receipt[part][key]
    (tmp_path / "old.json").write_text(json.dumps(receipt))
    with pytest.raises(vg.RequestError, match=message):
        read_original(tmp_path / "old.json")


def test_keys_of_a_later_release_are_ignored(tmp_path):
    receipt = release_1_receipt(tmp_path, colour="blue")
    (tmp_path / "old.json").write_text(json.dumps(receipt | {"audio": None}))
    assert read_original(tmp_path / "old.json").fields()["seed"] == 6


def test_wans_settings_are_sent_again_and_its_text_is_left_alone(tmp_path):
    off = {"use_duration_template": False, "use_resolution_template": False}
    receipt = release_1_receipt(tmp_path, prompt="a car", flow_shift=3, guidance_scale_2=2, requested_frames=18, **off)
    receipt["model"] |= {"family": "Wan", "distilled": False}
    (tmp_path / "old.json").write_text(json.dumps(receipt))
    original = read_original(tmp_path / "old.json")
    fields = original.fields()
    assert original.request_today().prompt == "a car"
    assert fields["num_frames"] == 18
    assert fields["extra_params"].items() >= {"flow_shift": 3, "guidance_scale_2": 2}.items()


def test_only_the_originals_first_frame_is_accepted(tmp_path):
    stored = ROOT / "tests/release_1/data"
    original = read_original(stored / "receipt.json")
    original.check_image(stored / "frame.png")
    wrong = {None: "pass it as --image", ROOT / "assets/gallery/02.png": "is another", tmp_path / "x": "no file"}
    for path, message in wrong.items():
        with pytest.raises(vg.RequestError, match=message):
            original.check_image(path)
    with pytest.raises(vg.RequestError, match="drop --image"):
        read_original(stored / "still.png").check_image(FIRST_FRAME)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "a.png"], "give a PROMPT"),
        (["--replay", "still.png", "-o", "a.png", "--seed", "0"], "--replay takes the prompt"),
        (["--replay", "still.png", "-o", "a.mp4"], "the original is an image"),
        (["--replay", "clip.mp4", "-o", "a.png"], "the original is a clip"),
    ],
)
def test_flags_that_conflict_with_a_replay_are_refused(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    for name in ("still.png", "clip.mp4"):
        shutil.copy(ROOT / "tests/release_1/data" / name, tmp_path)
    result = CliRunner().invoke(app, ["generate", *arguments])
    assert result.exit_code == 2 and message in result.output
