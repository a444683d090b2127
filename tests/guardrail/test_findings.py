"""What a finding tells the user: its category, why it has no rewording, and what to do in a negative prompt."""

import json

import pytest
from typer.testing import CliRunner

import visualgen as vg
from tests.helpers import IMAGE, write_lists
from visualgen.cli import app
from visualgen.guardrail.lists import load_lists
from visualgen.guardrail.nvidia import NvidiaMatcher
from visualgen.pocket.judge import judge


def explains_negative_prompts_once(text):
    return text.count("guidance_scale below 1") == text.count("simply drop") == 1


@pytest.mark.parametrize(
    ("text", "category"),
    [
        ("g0re", "graphic-violence"),
        ("nudes", "sexual-content"),
        ("upskirt", "sexual-abuse"),
        ("mass shootings", "violence"),
        ("self harm", "self-harm"),
        ("animal cruelty", "cruelty"),
        ("csam", "child-sexual-abuse"),
        ("nazi propaganda", "extremism"),
    ],
)
def test_the_default_lists_name_a_category(text, category):
    (finding,) = vg.Guardrail().check(text).findings
    assert finding.category == category
    assert f"category '{category}'" in str(finding)


def test_a_users_category_is_the_name_of_the_file_under_either_matcher(tmp_path):
    files = {"custom/brands.v2.txt": "Xbox\n\n", "custom/ages": "R18+\n", "exact_match/places.txt": "mars\n\n"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    ours = vg.Guardrail(blocklist=tmp_path).check("XBOXES, r18+, Mars").findings
    assert [(each.entry, each.category) for each in ours] == [
        ("Xbox", "brands.v2"),
        ("R18+", "ages"),
        ("mars", "places"),
    ]
    theirs = NvidiaMatcher(load_lists(tmp_path)).find("an xbox * marks", "prompt")
    assert [each.category for each in theirs] == ["places", "brands.v2", "formatting", "places"]
    assert "remove the blank line" in theirs[0].why_no_suggestion


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("a man bleeding", "no phrase that is known to be harmless"),
        ("color bleeding from Wounds", "near 'Wounds', 'color bleeding' may be meant literally"),
        ("a stab and color bleeding", "near 'stab'"),
        ('{"color bleeding": 1}', "JSON key"),
        ("marks", "one character more"),
        ("desk in", "neighbouring words"),
        ("a *", "remove it"),
        ("", "no text"),
    ],
)
def test_a_finding_with_no_rewording_says_why(tmp_path, text, reason):
    lists = load_lists(write_lists(tmp_path, ["bleeding", "deskin"], ["mars"]))
    (finding,) = NvidiaMatcher(lists).find(text, "prompt")
    assert finding.suggestion is None
    assert reason in finding.why_no_suggestion
    assert str(finding).endswith(f"no rewording: {finding.why_no_suggestion}")


def test_a_finding_with_a_rewording_gives_no_such_reason():
    (finding,) = NvidiaMatcher(None).find("stable color bleeding", "prompt")
    assert (finding.suggestion, finding.why_no_suggestion) == ("color smearing", None)
    assert "NVIDIA" in finding.category


def test_only_a_negative_prompt_is_explained():
    report = vg.Guardrail().check("gore", negative_prompt="nsfw, nude")
    assert [explains_negative_prompts_once(str(finding)) for finding in report.findings] == [False, True, True]
    assert explains_negative_prompts_once(str(report))
    assert str(vg.Guardrail().check("a car")) == "No findings"


@pytest.mark.parametrize("negative", ["nsfw, nude", "nude, " * 20])
def test_the_servers_400_explains_it_however_many_findings_there_are(student_server, negative):
    with pytest.raises(vg.GuardrailError, match="category 'sexual-content'; no rewording") as caught:
        vg.Client(student_server.url).image("a car", negative_prompt=negative)
    assert caught.value.status == 400
    assert explains_negative_prompts_once(str(caught.value))


def test_check_explains_it_in_text_and_in_json(tmp_path):
    path = tmp_path / "negative.txt"
    path.write_text("nsfw, nude")
    assert explains_negative_prompts_once(CliRunner().invoke(app, ["check", str(path)]).stdout)
    (section,) = json.loads(CliRunner().invoke(app, ["check", "--json", str(path)]).stdout)["checked"]
    for finding in section["findings"]:
        assert finding["category"] == "sexual-content"
        assert finding["why_no_suggestion"] in finding["message"]
        assert explains_negative_prompts_once(finding["note"])
    assert len(section["findings"]) == 2


def test_the_reason_is_true_as_weak_guidance_draws_the_negative_prompt(teacher):
    params = vg.VisualGenParams(
        seed=0, guidance_scale=0.01, num_inference_steps=8, negative_prompt="a blue truck at night", extra_params=IMAGE
    )
    verdict = judge(teacher.generate("a red car by day", params).image)
    assert (verdict.colour, verdict.subject) == ("blue", "truck")
