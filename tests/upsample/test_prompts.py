"""Whatever the model writes, the result is a Cosmos3 prompt with the user's words, and passes the guardrail."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import visualgen as vg
from tests.helpers import ROOT
from visualgen.upsample.layout import CAPTION_KEYS, SceneSubject, expand, read_subjects
from visualgen.upsample.leaves import Leaf, LeafWriter, map_values
from visualgen.upsample.model import DRAFTER_EXAMPLES
from visualgen.upsample.revise import revise

PROMPTS = {path.stem: json.loads(path.read_text()) for path in (ROOT / "assets/prompts").glob("*.json")}


def scripted(model, answer, **options):
    """A writer whose model says answer(the prompt's text, the request), within the request's own limits."""

    def write(request):
        tokens = [*model.encode(answer(model.decode(request.prompt), request)), *model.eos_tokens][: request.max_tokens]
        return next((tokens[:n] for n in range(1, len(tokens)) if request.is_finished(tokens[:n])), tokens)

    return LeafWriter(model, lambda requests: list(map(write, requests)), **options)


def outline(document):
    """Each key, in order, with the type of its value."""
    found = []
    map_values(document, lambda value, keys: found.append((keys, type(value))))
    skipped = ("subject_details", "text_and_signage_elements", "audio_description")
    return list(document), [(keys, kind) for keys, kind in dict.fromkeys(found) if keys[0] not in skipped]


@pytest.mark.parametrize(("layout", "name"), [("image", "blue_robot"), ("video", "rockfall")])
def test_the_layout_is_that_of_our_examples(tiny, layout, name):
    ours = expand(scripted(tiny, lambda *_: " fine."), "a car", layout)
    assert ours.pop("duration", None) == {"image": None, "video": "7s"}[layout]
    assert outline(ours) == outline(PROMPTS[name])


@pytest.mark.parametrize(("layout", "name"), [("image", "robot_draping"), ("video", "car_driving")])
def test_the_layout_is_nvidias(tiny, upstream, layout, name):
    theirs = json.loads((upstream / "cosmos-assets" / f"{name}.json").read_text())
    for key in ("audio_description", "resolution", "aspect_ratio", "fps"):  # the request adds the last three
        theirs.pop(key, None)
    assert outline(expand(scripted(tiny, lambda *_: " fine."), "a car", layout)) == outline(theirs)


def test_subjects_signs_and_times(tiny):
    listed = "1 baker (person, 2 arms, 2 legs), 1 tram (object, 0 arms, 0 legs), 2 cats (animal, 0 arms, 4 legs)"
    writer = scripted(tiny, lambda prompt, _: listed[:33] if "List the subjects" in prompt else " fine. And more")
    prompt = expand(writer, 'A baker under a sign that says "OPEN"', "video", 90)
    (baker,) = prompt["subjects"]
    assert (baker["clothing"], baker["number_of_arms"]) == ("The baker is wearing fine.", 2)
    assert [sign["text"] for sign in prompt["text_and_signage_elements"]] == ["OPEN"]
    assert [action["time"] for action in prompt["actions"]] == ["0:00-0:30", "0:30-1:00", "1:00-1:30"]
    assert read_subjects(listed, "two cats and a Baker") == [
        SceneSubject("baker", 1, True, 2, 2),
        SceneSubject("cats", 2, False, 0, 4),
    ]
    assert read_subjects("no idea", "a car") == [SceneSubject()]


@pytest.mark.parametrize(
    ("listed", "sentence", "names"),
    [
        ({"car": "object", "red": "object"}, "a red car on a road", ["red car"]),
        ({"chef": "person", "onions": "object"}, "An old chef chops onions", ["old chef", "onions"]),
        ({"taxi driver": "person", "taxi": "object"}, "a taxi driver washes a taxi", ["taxi driver", "taxi"]),
        ({"dog": "animal", "water": "object"}, "she gives the dog water", ["dog", "water"]),
    ],
)
def test_an_adjective_stays_with_its_subject(listed, sentence, names):
    answer = ", ".join(f"1 {name} ({kind}, 0 arms, 0 legs)" for name, kind in listed.items())
    assert [subject.name for subject in read_subjects(answer, sentence)] == names


@settings(max_examples=5)
@given(sentence=st.text(min_size=1, max_size=20), answer=st.text(max_size=8) | st.sampled_from(['"}]\\', "\n", ""]))
def test_it_parses_and_keeps_the_words_whatever_is_written(tiny, sentence, answer):
    sentence = f"a {{0}} {sentence} <end>"
    prompt = expand(scripted(tiny, lambda *_: answer), sentence, "image")
    assert json.loads(json.dumps(prompt, ensure_ascii=False).encode())[CAPTION_KEYS["image"]].startswith(sentence)


@pytest.mark.parametrize(
    ("text", "reached_eos", "leaf"),
    [
        (" f/2.8 at Dr. Lee's. More", False, "It is f/2.8 at Dr. Lee's."),
        (" **red**\nand more", False, "It is red"),
        (" long and low, with a bright gle", False, "It is long and low"),
        (" low, with a long and very bright gle", False, "It is low"),
        (" long and lo", False, "It is long and"),
        (" long and low", True, "It is long and low"),
        (" ...", True, ""),
    ],
)
def test_where_a_leaf_ends(text, reached_eos, leaf):
    assert Leaf("?", 9, "It is").tidy(text, reached_eos=reached_eos) == leaf


def editor(tiny, edit):
    def answer(prompt, request):
        return edit(tiny.decode(request.source)) if request.source else "sunset"

    return scripted(tiny, answer)


def test_a_revision_changes_prose_alone(tiny):
    writer = editor(tiny, lambda text: text.replace("sunset", "night").replace("0:0", "9:9").replace("1s", "9s"))
    wanted = json.loads(json.dumps(PROMPTS["drive"]).replace("sunset", "night"))
    assert revise(writer, "the same, at night", PROMPTS["drive"]) == wanted


@pytest.mark.parametrize("edit", [str, lambda text: "", lambda text: "Hello!", lambda text: f"{text} " * 30])
def test_a_leaf_that_is_lost_strays_or_loops_stays_as_it_was(tiny, edit, caplog):
    source = {"mood": ["Quiet  and\ncalm"], "count": 2, "temporal_caption": "A car at sunset."}
    revised = revise(editor(tiny, edit), "the same, at night", source)
    assert revised == source | {"temporal_caption": "A car at sunset. Note: at night"}
    assert "did not revise the caption" in caplog.text


@pytest.mark.parametrize(
    ("change", "caption"),
    [
        ("the same, night instead of sunset.", "A red car, dark red inside, parked at night"),
        ("dark red, instead of Red", "A dark red car, dark red inside, parked at sunset"),
        ("red instead of dark red", "A red car, red inside, parked at sunset"),
        ("a\\1 instead of park", "A red car, dark red inside, parked at sunset Note: a\\1"),
    ],
)
def test_words_that_the_user_names_go_even_if_the_model_keeps_them(tiny, change, caption):
    source = {"temporal_caption": "A red car, dark red inside, parked at sunset", "time": "sunset"}
    assert revise(editor(tiny, str), change, source) == {"temporal_caption": caption, "time": "sunset"}


def test_a_prompt_without_a_caption_keeps_the_words_too(tiny):
    assert revise(editor(tiny, str), "same-day delivery", {"a": "b"}) == {
        "a": "b",
        "revision": "Note: same-day delivery",
    }


def test_a_listed_word_from_the_model_is_written_again_or_left_out(tiny, caplog):
    def answer(prompt, request):
        return "a calm sea" if "Once" in prompt and request.temperature else "a beheading"

    assert not vg.Guardrail().check("a beheading")
    writer = scripted(tiny, answer, guardrail=vg.Guardrail())
    assert writer.fill({"a": Leaf("Once", 30), "b": Leaf("Always", 30)}) == {"a": "a calm sea", "b": ""}
    assert "guardrail" in caplog.text


def test_the_drafters_examples_are_our_example_prompts():
    leaves = set()
    map_values(PROMPTS, lambda value, keys: leaves.add(value))
    assert set(DRAFTER_EXAMPLES.read_text().splitlines()) <= leaves
