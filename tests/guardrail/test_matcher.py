import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import visualgen as vg
from tests.helpers import ROOT, write_lists
from visualgen.guardrail.lists import load_lists
from visualgen.guardrail.nvidia import NvidiaMatcher
from visualgen.guardrail.rewording import reword
from visualgen.request.prompts import read_prompt

CUSTOM = ["slate", "Pony", "ice box", "bleeding", "lifeless", "sos", "hi", "18+", "s.o.b.", "猫咪", "🍆"]


@pytest.fixture(scope="module")
def guardrail(tmp_path_factory):
    return vg.Guardrail(
        blocklist=write_lists(tmp_path_factory.mktemp("lists"), CUSTOM, ["lane", "", "x-wing"], ["slate roof"])
    )


@pytest.mark.parametrize(
    ("text", "found", "rule"),
    [
        ("a SLATE wall", "SLATE", "whole word"),
        ("the slate's edge", "slate", "whole word"),
        ("a **slate** wall", "slate", "whole word"),
        ("grey_slate", "slate", "whole word"),
        ("@slate", "slate", "whole word"),
        ("two ponies", "ponies", "plural"),
        ("an ice\n box", "ice\n box", "whole word"),
        ("ice-boxes", "ice-boxes", "plural"),
        ("an icebox", "icebox", "whole word"),
        ("a $l4t3 wall", "$l4t3", "stand-in letters"),
        ("a sl*te wall", "sl*te", "stand-in letters"),
        ("\ufb01ne \uff53\uff4c\uff41\uff54\uff45", "\uff53\uff4c\uff41\uff54\uff45", "whole word"),
        ("a sl\u200ba\u00adte wall", "sl\u200ba\u00adte", "whole word"),
        ("grey\u200bslate", "slate", "whole word"),
        ("sla\u0301te", "sla\u0301te", "whole word"),
        ("sl\u0430t\u0435", "sl\u0430t\u0435", "whole word"),
        ("一只猫咪在路上", "猫咪", "whole word"),
        ("a 🍆.", "🍆", "whole word"),
        ("the lane, an X wing", "lane", "whole word"),
        ("a slate roof and a slate", "slate", "whole word"),
        ("for 18+ only", "18+", "whole word"),
        ("slate™", "slate", "whole word"),
        ("a slate roof-top", "slate", "whole word"),
        ("slate. Roof", "slate", "whole word"),
    ],
)
def test_findings_point_at_the_text(guardrail, text, found, rule):
    finding = guardrail.check(text).findings[0]
    assert (finding.field, text[slice(*finding.span)], finding.text, finding.rule) == ("prompt", found, found, rule)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "translate",
        "a plane",
        "lanes",
        "l4ne",
        "3 * 4 **bold**",
        "505",
        "his 18 wheeler, a sob",
        "on ice. Box it",
        "slate roofs",
        "a Slate-Roof",
    ],
)
def test_harmless_text_passes(guardrail, text):
    assert guardrail.check(text).safe and guardrail.check(text)


def test_json_is_walked_and_its_escapes_decoded(guardrail):
    prompt = '{"subjects": [{"a": "fine"}, {"look": "wet\\n\\u0073late"}], "pony": 1, "x y": ["lane"]}'
    report = guardrail.check(prompt, negative_prompt={"mood": "lifeless and sterile"})
    assert not report
    assert [(finding.field, finding.span, finding.suggestion) for finding in report.findings] == [
        ("prompt.subjects[1].look", (4, 9), None),
        ("prompt.pony (key)", (0, 4), None),
        ('prompt["x y"][0]', (0, 4), None),
        ("negative_prompt.mood", (0, 8), "inert and sterile"),
    ]


@pytest.mark.parametrize(
    "text", ['{"a": "slate", "a": "fine"}', '{"a": "slate"', '{"a": "x\\nslate",}', "[" * 50 + '"slate"' + "]" * 50]
)
def test_json_that_does_not_parse_is_still_checked(guardrail, text):
    assert not guardrail.check(text).safe


@given(st.text(max_size=40), st.text(max_size=40), st.sampled_from(["pony", "LANE", "bleeding"]), st.booleans())
def test_an_entry_is_found_wherever_it_stands(guardrail, before, after, entry, as_json):
    text = f"{before} {entry} {after}"
    findings = guardrail.check(json.dumps({"a": [text]}) if as_json else text).findings
    assert (len(before) + 1, len(before) + 1 + len(entry)) in [finding.span for finding in findings]
    assert all(text[slice(*finding.span)] == finding.text for finding in findings)


@given(st.lists(st.sampled_from(["slate", "roof", "translate", "lane", "plane", "ice", "box", "a"]), max_size=12))
def test_it_agrees_with_a_plain_search(guardrail, words):
    text = f" {' '.join(words)} "
    wanted = text.count("slate") - text.count("translate") - text.replace(" ", "  ").count(" slate  roof ")
    wanted += words.count("lane") + text.count("ice box")
    assert len(guardrail.check(text).findings) == wanted


@given(st.text(max_size=60) | st.text("{}[]\":,\\ua*' .-é\n", max_size=30), st.booleans())
def test_neither_matcher_raises_on_any_text(guardrail, text, as_json):
    source = json.dumps({text: text}) if as_json else text
    for findings in (guardrail.check(source).findings, NvidiaMatcher(guardrail._lists).find(source, "prompt")):
        assert all(0 <= finding.span[0] <= finding.span[1] <= len(source) for finding in findings)


@pytest.mark.parametrize(
    ("text", "fixed"),
    [
        ("Color bleeding, COLOUR BLEEDING", "Color smearing, COLOUR SMEARING"),
        (
            '{ "a" :"\\u00e9\\n\\ud83d\\ude00 color bleeding",\r\n\t"b": "\\"lifeless and sterile\\""}',
            '{ "a" :"\\u00e9\\n\\ud83d\\ude00 color smearing",\r\n\t"b": "\\"inert and sterile\\""}',
        ),
        ("a man bleeding on the road", None),
        ("a lifeless man", None),
        ("red color bleeding from the wound", None),
        ("c0lor bl33ding", None),
    ],
)
def test_only_harmless_phrases_are_reworded(guardrail, text, fixed):
    findings = guardrail.check(text).findings
    assert findings and reword(text, "prompt", findings) == (fixed or text)


def test_the_default_lists():
    guardrail = vg.Guardrail()
    assert [finding.entry for finding in guardrail.check("a gory beheading").findings] == ["gory", "beheading"]
    assert guardrail.check("a car crash in the gore area, seen with the naked eye, near a gorge of grapes").safe


def test_upstreams_prompts_pass_the_default_lists(upstream):
    prompts = [read_prompt(path) for path in (upstream / "cosmos-assets").glob("*.json")]
    assert len(prompts) == 4 and all(vg.Guardrail().check(prompt).safe for prompt in prompts)


@pytest.mark.parametrize(
    "path",
    [*(ROOT / "assets/prompts").iterdir(), ROOT / "visualgen/request/negative_prompt.json"],
    ids=lambda path: path.name,
)
def test_no_prompt_that_we_ship_has_a_finding(path):
    assert vg.Guardrail().check(read_prompt(path)).safe
    assert not NvidiaMatcher(None).find(read_prompt(path), "prompt")


def test_lists_as_users_keep_them(tmp_path):
    (tmp_path / "custom").mkdir()
    (tmp_path / "blob").write_text(" pony \r\n\r\ncafé\r\n", encoding="utf-16")
    (tmp_path / "custom/linked").symlink_to(tmp_path / "blob")
    (tmp_path / "custom/.DS_Store").write_bytes(b"\0\xff")
    assert load_lists(tmp_path).size == 2 and not vg.Guardrail(blocklist=tmp_path).check("a cafe").safe


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_text("\n \n"), "holds no entries"),
        (lambda path: path.write_bytes(b"caf\xe9\n"), "not valid UTF-8"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (lambda path: path.write_text("a, " * 100), "one word or phrase a line"),
        (lambda path: path.with_name("link").symlink_to("absent"), "there is no file"),
        (lambda path: path.parent.with_name("exact-match").mkdir(), "did you mean 'exact_match'"),
        (lambda path: path.parent.with_name("more.txt").touch(), "would not be read"),
    ],
)
def test_a_list_that_cannot_be_read_in_full_is_an_error(tmp_path, spoil, message):
    spoil(write_lists(tmp_path, ["pony"]) / "blocklist/custom/words")
    with pytest.raises(vg.ConfigError, match=message):
        vg.Guardrail(blocklist=tmp_path)
