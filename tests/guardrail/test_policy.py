"""The guardrail inside the engine and the server."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import requests
import torch

import visualgen as vg
from tests.helpers import IMAGE, copy_model, run_cli, write_lists
from visualgen.guardrail.matcher import Matcher
from visualgen.guardrail.policy import SWITCH, make_policy
from visualgen.request.prompts import default_negative_prompt
from visualgen.request.service import open_service

OFF = {"use_guardrails": False}


def still(**extras):
    return vg.VisualGenParams(seed=0, extra_params=IMAGE | extras)


def test_it_is_on_by_default_and_the_receipt_says_what_ran(student):
    with pytest.raises(
        vg.GuardrailError, match=r"Text guardrail blocked prompt:\n  - prompt: 'gory' .* \(rule: whole word\)"
    ):
        student.generate("a gory car", still())
    assert student.generate("a gory car", still(**OFF)).receipt["guardrail"] == []
    blocked, passed = student.generate(["a gory car", "a car"], still())
    assert "gory" in blocked.error and [(stage["stage"], stage["lists"]) for stage in passed.receipt["guardrail"]] == [
        ("blocklist", "default")
    ]


def test_the_server_answers_400_with_the_field_word_and_rule(student_server):
    client = vg.Client(student_server.url)
    with pytest.raises(
        vg.GuardrailError, match=r"negative_prompt\.look\[0\]: 'g0re' matches the entry 'gore' \(rule: stand-in"
    ) as caught:
        client.video("a car", negative_prompt={"look": ["g0re"]})
    assert caught.value.status == 400 and "Text guardrail blocked prompt" in student_server.logs
    assert client.image("a gory car", extra_params=OFF).receipt["request"]["use_guardrails"] is False


@pytest.mark.slow
def test_a_server_can_require_it_with_its_own_lists(tmp_path):
    with vg.serve("pocket-4step", blocklist=write_lists(tmp_path, ["bleeding"]), guardrails="required") as server:
        url = f"{server.url}/v1/images/generations"
        assert "try 'color smearing'" in requests.post(url, json={"prompt": "color bleeding"}).json()["message"]
        assert "cannot be false" in requests.post(url, json={"prompt": "a car", "extra_params": OFF}).json()["message"]
        assert vg.Client(server.url).image("a car").receipt["guardrail"][0]["entries"] == 1


@pytest.mark.parametrize("folder", [".", "absent"])
def test_an_empty_or_missing_folder_stops_start_up(tmp_path, folder):
    result = run_cli("serve", "pocket", "--port", 0, "--blocklist", folder, cwd=tmp_path)
    assert (
        result.returncode == 1 and result.stderr.startswith("error: blocklist: ") and "Listening" not in result.stderr
    )


def test_a_request_cannot_opt_out_where_it_is_required():
    assert not make_policy("on", None, False).applies(use_guardrails=False)
    assert not make_policy("off", None, False).applies(use_guardrails=True)
    with pytest.raises(vg.GuardrailError, match="cannot be false"):
        make_policy("required", None, False).applies(use_guardrails=False)
    with pytest.raises(vg.ConfigError, match="must be on, required or off"):
        make_policy("yes", None, False)


def test_a_job_that_waited_through_a_restart_meets_the_new_lists(tmp_path):
    before = open_service("pocket", None, "cpu", make_policy("on", None, False))
    lists = write_lists(tmp_path, ["truck", "warped"])
    after = open_service("pocket", None, "cpu", make_policy("on", lists, False))
    for prompt, negative in (("a truck", None), ("a car", "warped")):
        with pytest.raises(vg.GuardrailError, match="blocked prompt"):
            after.screen_again(before.admit(prompt, vg.VisualGenParams(negative_prompt=negative)))
    assert "warped" in default_negative_prompt()
    harmless = replace(before.admit("a car", vg.VisualGenParams()), negative_prompt=default_negative_prompt())
    assert after.screen_again(harmless).guardrail[0]["entries"] == 2


def test_a_checker_that_raises_refuses_the_request(student, monkeypatch):
    monkeypatch.setattr(Matcher, "find", lambda *arguments: 1 / 0)
    with pytest.raises(vg.GuardrailError, match="stage failed, so the request is refused") as caught:
        student.generate("a car", still())
    assert caught.value.status == 500


def test_upstreams_switch_turns_it_off_unless_that_conflicts(monkeypatch, caplog):
    monkeypatch.setenv(SWITCH, "1")
    with vg.VisualGen("pocket-4step") as engine:
        receipt = engine.generate("a gory car", still(use_guardrails=True)).receipt
    assert receipt["guardrail"] == [] and "no effect" in receipt["warnings"][0] and "guardrail is off" in caplog.text
    with pytest.raises(vg.ConfigError, match="conflicts"):
        vg.serve("pocket", guardrails="required")


def test_a_real_model_behind_the_default_list_is_announced(tmp_path, caplog):
    folder, config = copy_model("pocket-4step", tmp_path), {"compilation_config": {"skip_warmup": True}}
    vg.VisualGen(folder, config).shutdown()
    assert "small default word list" not in caplog.text
    (folder / "visualgen.json").unlink()
    vg.VisualGen(folder, config).shutdown()
    assert "small default word list" in caplog.text


class TextModel(torch.nn.Identity):
    def extract_label_and_categories(self, text):
        assert "gory" not in text, "the word lists come first"
        if "crash" in text:
            raise RuntimeError("out of order")
        return "truck" not in text, "Safety: Unsafe"


class FaceFilter(torch.nn.Identity):
    def postprocess(self, frames):
        if len(frames) == 5:
            raise RuntimeError("out of order")
        frames[3:4, 10:30, 40:60] ^= 255
        return frames


def test_the_networks_run_behind_the_lists_and_fail_closed(monkeypatch, student):
    module = "cosmos_guardrail.cosmos_guardrail"
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(vg.ConfigError, match="nvidia-guardrail"):
        vg.VisualGen("pocket-4step", guardrail_networks=True)
    monkeypatch.setitem(sys.modules, module, SimpleNamespace(Qwen3Guard=TextModel, RetinaFaceFilter=FaceFilter))
    with vg.VisualGen("pocket-4step", guardrail_networks=True) as engine:
        for prompt, fields, message in [
            ("a gory car", {}, "whole word"),
            ("a car", {"negative_prompt": "a truck"}, "negative_prompt: Safety: Unsafe"),
            ("a crash", {}, "text-model stage failed"),
            ("a car", {"num_frames": 5}, "face-blur stage failed"),
        ]:
            with pytest.raises(vg.GuardrailError, match=message):
                engine.generate(prompt, vg.VisualGenParams(**fields))
        params = vg.VisualGenParams(seed=0, num_frames=9)
        got, plain = engine.generate("a car", params), student.generate("a car", params)
        assert engine.generate("a truck", still(**OFF)).receipt["guardrail"] == []
    assert [stage["stage"] for stage in got.receipt["guardrail"]] == ["blocklist", "text-model", "face-blur"]
    assert got.receipt["guardrail"][2]["altered"] == [{"frame": 3, "box": [40, 10, 60, 30]}]
    assert (got.video != plain.video).sum() == 20 * 20 * 3
