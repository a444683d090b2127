"""The prediction's rules one by one. test_against_nvidia.py compares it with the real matcher."""

import difflib
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import visualgen as vg
from tests.helpers import write_lists
from visualgen.guardrail.lists import WordLists, load_lists
from visualgen.guardrail.nvidia import NvidiaMatcher


@pytest.fixture(scope="module")
def matcher(tmp_path_factory):
    folder = write_lists(
        tmp_path_factory.mktemp("lists"),
        ["slate", "deskin", "mouse", "glas", "snow"],
        ["lane", "red  fox", "ox"],
        ["snow"],
    )
    (folder / "blocklist/nltk_data/corpora").mkdir(parents=True)
    with zipfile.ZipFile(folder / "blocklist/nltk_data/corpora/wordnet.zip", "w") as archive:
        archive.writestr("wordnet/index.noun", "slate n 1\nmouse n 1\nglass n 1\n")
        archive.writestr("wordnet/noun.exc", "mice mouse\n")
    return NvidiaMatcher(load_lists(folder))


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("", [("", "empty prompt")]),
        ("a SLATE", [("SLATE", "whole word")]),
        ("a 5late", [("5late", "stand-in letters")]),
        ("desk in a room", [("desk in", "joined words")]),
        ("two slates, three mice", [("slates", "plural"), ("mice", "plural")]),
        ("a desk in a room", []),
        ("Slates of glass in snow", []),
        ("a 3 * 4 grid", [("*", "asterisk")]),
        ("a plane and lanes", [("plane", "one extra character"), ("lanes", "one extra character")]),
        ("a line, planes, lanes, box", []),
        ("a red \n fox/ox", [("red \n fox", "whole word"), ("ox", "whole word")]),
        ("\uff53\uff4c\uff41\uff54\uff45", []),
        ('{"a":"wet\\nslate"}', []),
        ('{"a":"\\u00e9 slate wall"}', [("slate", "whole word")]),
    ],
)
def test_rules(matcher, text, wanted):
    assert [(finding.text, finding.rule) for finding in matcher.find(text, "prompt")] == wanted


def test_a_blank_line_refuses_everything(tmp_path):
    assert "blank line" in NvidiaMatcher(load_lists(write_lists(tmp_path, ["a"], [""]))).find("car", "prompt")[0].rule


def test_a_damaged_wordnet_is_an_error_and_not_a_pass(tmp_path):
    corpora = write_lists(tmp_path, ["slate"]) / "blocklist/nltk_data/corpora"
    corpora.mkdir(parents=True)
    (corpora / "wordnet.zip").write_text("not an archive")
    with pytest.raises(vg.ConfigError, match="cannot read WordNet"):
        NvidiaMatcher(load_lists(tmp_path)).find("slates", "prompt")


@settings(max_examples=500)
@given(st.text("ab", min_size=4, max_size=7), st.data())
def test_deletions_give_difflibs_verdict_on_repeated_letters(tmp_path_factory, entry, data):
    place = data.draw(st.integers(0, len(entry)))
    word = entry[:place] + data.draw(st.text("ab", max_size=2)) + entry[place + data.draw(st.integers(0, 1)) :]
    similar = difflib.SequenceMatcher(None, word, entry).ratio() >= (len(entry) - 0.5) / len(entry)
    assert (
        bool(
            NvidiaMatcher(WordLists(tmp_path_factory.getbasetemp(), ("z",), (entry,), (), {entry: "test"})).find(
                word, "prompt"
            )
        )
        == similar
    )
