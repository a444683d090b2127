"""Fresh leaves do not repeat each other; short facts, the user's words and revisions may."""

import pytest

from tests.upsample.test_prompts import editor, scripted
from visualgen.upsample.layout import expand
from visualgen.upsample.leaves import Leaf, RepetitionChecker, map_values, without_last_clauses
from visualgen.upsample.revise import revise

SENTENCE = "a red car on a wet country road"
LAKE = "a small lake under tall pines and a pale sky"


def write(tiny, answers, caption="", again=None):
    """One leaf for each answer. When words are banned, the model says `again` instead, if there is one."""
    asked = []

    def answer(prompt, request):
        asked.append(request)
        if request.banned and again:
            return f" {again}."
        return next(f" {text}." for number, text in enumerate(answers) if f"<{number}>" in prompt)

    leaves = [Leaf(f"<{number}>", 99, "This part of it is") for number in range(len(answers))]
    written = scripted(tiny, answer).fill({"leaves": leaves}, RepetitionChecker(SENTENCE, caption))["leaves"]
    return [text.removeprefix("This part of it is ").removesuffix(".") for text in written], asked


def test_a_pet_phrase_stands_twice_and_is_then_cut_off(tiny):
    answers = [f"{fact}, making it a sight to behold" for fact in ("new", "fast", "low", "wide")]
    written, asked = write(tiny, answers)
    assert written == [*answers[:2], "low", "wide"]
    assert len(asked) == 4, "cutting asks nothing more of the model"
    assert write(tiny, answers, caption="It is a sight to behold.")[0] == [answers[0], "fast", "low", "wide"]


@pytest.mark.parametrize("copy", [LAKE, f"partly {LAKE} too", "a small lake under tall pines"])
def test_a_copy_is_written_again_without_its_words(tiny, copy):
    written, asked = write(tiny, [LAKE, copy], again="an open field")
    assert written == [LAKE, "an open field"]
    assert tiny.first_tokens(["lake", "pines"]) and set(tiny.first_tokens(["lake", "pines"])) <= set(asked[-1].banned)
    assert tiny.encode(" a")[0] not in asked[-1].banned
    assert [SENTENCE in tiny.decode(request.prompt) for request in asked] == [False, False, True]


def test_the_banned_tokens_are_those_that_begin_the_word(tiny):
    banned = tiny.first_tokens(["road"])
    assert {tiny.encode(" road")[0], tiny.encode("Road")[0]} <= set(banned)
    assert all("road".startswith(tiny.decode([token]).strip().lower()) for token in banned)


def test_a_phrase_may_not_recur_within_a_leaf(tiny):
    assert write(tiny, ["a bushy grey beard, and a bushy grey beard"])[0] == ["a bushy grey beard"]


@pytest.mark.parametrize("fact", ["bright red", "in the center of the frame", "on a wet country road", "about 50 mm"])
def test_short_facts_and_the_users_words_may_recur(tiny, fact):
    assert write(tiny, [fact] * 4)[0] == [fact] * 4


def test_a_leaf_that_keeps_repeating_is_left_empty_with_a_warning(tiny, caplog):
    assert write(tiny, [LAKE] * 3)[0] == [LAKE, "", ""]
    assert "the model kept repeating itself: 2" in caplog.text


@pytest.mark.parametrize(
    ("text", "shorter"),
    [
        (" low, with the sun behind it, casting a glow.", [" low, with the sun behind it.", " low."]),
        (" a long, gleaming car.", []),
        (" red, green, and blue.", []),
        (", which is low.", []),
    ],
)
def test_a_leaf_is_cut_only_where_a_clause_ends(text, shorter):
    assert without_last_clauses(text) == shorter


@pytest.mark.parametrize("layout", ["image", "video"])
def test_a_whole_prompt_has_its_captions_phrase_once_more(tiny, layout):
    prompt = expand(scripted(tiny, lambda *_: " ok, as sun dips low."), SENTENCE, layout)
    texts = []
    map_values(prompt, lambda value, keys: texts.append(str(value)))
    assert sum("sun dips low" in text for text in texts) == 2
    assert sum(text.endswith(" ok.") for text in texts) > 20


def test_a_revision_keeps_what_its_source_repeats(tiny):
    source = {key: f"{LAKE} at sunset" for key in ("left", "right", "temporal_caption")} | {"top": f"{LAKE} again"}
    revised = revise(editor(tiny, lambda text: text.replace("sunset", "night")), "at night", source)
    assert revised == {key: text.replace("sunset", "night") for key, text in source.items()}
