"""Writes a fresh prompt in one of Cosmos3's two layouts, which have a question in place of each piece of prose.

The layouts leave out the size and the frame rate: a request adds its own only to a prompt that has none.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from visualgen.checkpoint.families.cosmos3 import NANO_AND_SUPER
from visualgen.upsample.leaves import Leaf, LeafWriter, RepetitionChecker

CAPTION_KEYS = {"image": "comprehensive_t2i_caption", "video": "temporal_caption"}
DEFAULT_SECONDS = int(NANO_AND_SUPER.video.shape.num_frames / NANO_AND_SUPER.video.frame_rate)
MAX_SUBJECTS = 3
MAX_SIGNS = 2
QUOTED = re.compile(r'["\u201c]([^"\u201c\u201d]{1,80})["\u201d]')
FINAL_STOP = re.compile(r"[.!?\u3002][\"\u201d]?$")
# One entry in the model's list of subjects, as in SUBJECT_LIST_EXAMPLES.
LISTED_SUBJECT = re.compile(
    r"\b(?P<count>[1-9]\d?) (?P<name>[^(),]{1,40}) \((?P<kind>\w+), (?P<arms>\d\d?) arms?, (?P<legs>\d\d?) legs?\)"
)

# The most tokens in an answer.
SHORT = 24
LONG = 48
CAPTION_TOKENS = 96


class Question(NamedTuple):
    text: str
    opening: str  # the first words of its answer
    max_tokens: int


SUBJECT = {
    "description": Question("Describe the {name}.", "The {name} {be}", LONG),
    "appearance_details": Question("What details show on the {name}?", "Up close, the {name}", LONG),
    "relationship": Question("What is the role of the {name}?", "In the scene, the {name} {be}", SHORT),
    "location": Question("Where in the frame?", "The {name} {be} positioned", SHORT),
    "relative_size": Question("How large in the frame?", "The {name} {be} filling about", SHORT),
    "orientation": Question("Facing which way?", "The {name} {be} facing", SHORT),
    "pose": Question("In what pose?", "The {name} {be} posed", SHORT),
}
MOVING = {
    "action": Question("What happens?", "Throughout, the {name} {be}", SHORT),
    "state_changes": Question("What changes?", "Over time, the {name}", SHORT),
}
PERSON = {
    "clothing": Question("What clothes?", "The {name} {be} wearing", SHORT),
    "expression": Question("What expression?", "The face of the {name} looks", SHORT),
    "gender": Question("Male or female?", "The gender of the {name} is", 4),
    "age": Question("How old?", "The {name} {be} about", 8),
    "skin_tone_and_texture": Question("Describe the skin.", "The skin of the {name} is", SHORT),
    "facial_features": Question("Describe the face.", "The face of the {name} has", SHORT),
}
LIGHTING = {
    "conditions": Question("How is it lit?", "The scene is lit by", SHORT),
    "direction": Question("From which direction?", "The light comes from", SHORT),
    "shadows": Question("Describe the shadows.", "The shadows are", SHORT),
    "illumination_effect": Question("What does the light do?", "The light makes", SHORT),
}
AESTHETICS = {
    "composition": Question("Describe the composition.", "The frame is arranged with", LONG),
    "color_scheme": Question("Which colors?", "The main colors are", SHORT),
    "mood_atmosphere": Question("What is the mood?", "The mood is", SHORT),
    "patterns": Question("Which patterns repeat?", "There is a pattern of", SHORT),
}
CAMERA_MOTION = {"camera_motion": Question("Does the camera pan, track or stay still?", "The camera", SHORT)}
CAMERA = {
    "framing": Question("Wide, medium or close-up?", "It is framed as a", SHORT),
    "camera_angle": Question("Which camera angle?", "The camera angle is", SHORT),
    "depth_of_field": Question("Deep or shallow focus?", "The depth of field is", SHORT),
    "focus": Question("What is in focus?", "The focus is on", SHORT),
    "lens_focal_length": Question("Which lens, in mm?", "The focal length is", 8),
}
STYLE = {
    "style_medium": Question("Photographed, painted or animated?", "The medium is", SHORT),
    "artistic_style": Question("In what style?", "The style is", SHORT),
    "context": Question("What is it for?", "The scene is part of", SHORT),
}
SIGN = {
    "category": Question('What kind of text is "{text}"?', "It is a", SHORT),
    "appearance": Question('How does "{text}" look?', "The letters are", SHORT),
    "spatial_temporal": Question('Where is "{text}" seen?', "It appears", SHORT),
    "context": Question('Why is "{text}" there?', "It tells", SHORT),
}
PHASES = ("At the start", "In the middle", "At the end")
PHASE = {
    "action": Question("{phase}, what happens?", "{phase},", SHORT),
    "description": Question("{phase}, what do we see?", "{phase}, we see", LONG),
    "key_changes": Question("{phase}, what changes?", "What changes is", SHORT),
    "camera": Question("{phase}, how is it filmed?", "The camera", SHORT),
}
QUADRANTS = {
    "top_left": Question("What is in the top left?", "The top left shows", SHORT),
    "top_right": Question("What is in the top right?", "The top right shows", SHORT),
    "bottom_left": Question("What is in the bottom left?", "The bottom left shows", SHORT),
    "bottom_right": Question("What is in the bottom right?", "The bottom right shows", SHORT),
    "absolute_center": Question("What is in the center?", "The center shows", SHORT),
}
BACKGROUND = Question("Describe the background.", "In the background,", LONG)
SURFACE = Question("Describe the surface of the {name}.", "The surface of the {name} is", SHORT)

SCENE_EXAMPLES = (
    (
        "Imagine this image: a nurse feeds goats in a barn.\n\n"
        "Answer in a few words, with a new visible detail. Describe the floor.",
        "The floor is covered in trampled straw.",
    ),
    ("What is the weather?", "The weather is foggy and still."),
    ("How far away is the camera?", "The camera is about three metres away, at knee height."),
)
SUBJECT_LIST_EXAMPLES = (
    (
        "List the subjects: a nurse feeds three goats in a barn",
        "1 nurse (person, 2 arms, 2 legs), 3 goats (animal, 0 arms, 4 legs)",
    ),
    ("List the subjects: an old tram crosses a bridge at noon", "1 tram (object, 0 arms, 0 legs)"),
)
EXAMPLE_SENTENCE = "a tram crosses a bridge at noon"
EXAMPLE_CAPTION = (
    "a tram crosses a bridge at noon. Its scratched paint gleams as it rolls between iron arches. "
    "Below, a wide river carries barges past stone warehouses."
)


@dataclass(frozen=True)
class SceneSubject:
    """Who or what a sentence is about."""

    name: str = "main subject"
    count: int = 1
    is_person: bool = False
    arms: int = 0
    legs: int = 0


def is_named(name: str, sentence: str) -> bool:
    return bool(re.search(rf"\b{re.escape(name)}(e?s)?\b", sentence, re.IGNORECASE))


def with_adjective(name: str, sentence: str, living: set[str]) -> str:
    """Turn "car" into "red car" if the sentence has "a red car". Asked about "the car", a model may paint it silver."""
    found = re.search(rf"\b(?:an?|the) (?P<adjective>[\w-]+) {re.escape(name)}\b", sentence, re.IGNORECASE)
    if found is None or found["adjective"].lower() in living:  # "she gives the dog water"
        return name
    return f"{found['adjective']} {name}"


def is_only_an_adjective(name: str, names: Iterable[str], sentence: str) -> bool:
    """Tell whether a name stands only at the start of other names, as when a model lists "red" beside "red car"."""
    for other in names:
        if other.startswith(f"{name} "):
            sentence = sentence.lower().replace(other, "")
    return not is_named(name, sentence)


def read_subjects(answer: str, sentence: str) -> list[SceneSubject]:
    """Parse the model's list of subjects, and keep those that the sentence names. There is always at least one."""
    entries = list(LISTED_SUBJECT.finditer(answer))
    living = {entry["name"].lower() for entry in entries if entry["kind"] in ("person", "animal")}
    subjects: dict[str, SceneSubject] = {}
    for entry in entries:
        if is_named(entry["name"], sentence):
            subject = SceneSubject(
                name=with_adjective(entry["name"], sentence, living),
                count=int(entry["count"]),
                is_person=entry["kind"] == "person",
                arms=int(entry["arms"]),
                legs=int(entry["legs"]),
            )
            subjects.setdefault(subject.name.lower(), subject)
    real = [subject for name, subject in subjects.items() if not is_only_an_adjective(name, subjects, sentence)]
    if not real:
        return [SceneSubject()]
    return real[:MAX_SUBJECTS]


@dataclass(frozen=True)
class SceneQuestions:
    """Makes the leaves of one prompt. Each starts with the caption, so that they all describe one scene."""

    layout: str
    caption: str

    def ask(self, question: Question, **blanks: str) -> Leaf:
        """Make the leaf for a question. `blanks` fill its braces."""
        text = f"Imagine this {self.layout}: {self.caption}\n\n{question.text.format(**blanks)}"
        return Leaf(text, question.max_tokens, question.opening.format(**blanks), examples=SCENE_EXAMPLES)

    def ask_all(self, questions: dict[str, Question], **blanks: str) -> dict[str, Any]:
        return {key: self.ask(question, **blanks) for key, question in questions.items()}

    def about_subject(self, subject: SceneSubject) -> dict[str, Any]:
        blanks = {"name": subject.name, "be": "is" if subject.count == 1 else "are"}
        fields = self.ask_all(SUBJECT, **blanks)
        if self.layout == "video":
            fields |= self.ask_all(MOVING, **blanks)
        if subject.is_person:
            fields |= self.ask_all(PERSON, **blanks)
        else:
            fields |= dict.fromkeys(PERSON, "")
        fields["number_of_subjects"] = subject.count
        fields["number_of_arms"] = subject.arms
        fields["number_of_legs"] = subject.legs
        if self.layout == "image":
            fields["number_of_hands"] = subject.arms
            fields["number_of_fingers"] = 5 * subject.arms if subject.is_person else 0
        return fields

    def about_setting(self) -> dict[str, Any]:
        camera = CAMERA
        if self.layout == "video":
            camera = CAMERA_MOTION | CAMERA
        return {
            "background_setting": self.ask(BACKGROUND),
            "lighting": self.ask_all(LIGHTING),
            "aesthetics": self.ask_all(AESTHETICS),
            "cinematography": self.ask_all(camera),
            **self.ask_all(STYLE),
        }

    def about_signs(self, sentence: str) -> list[dict[str, Any]]:
        """Make a sign of each phrase that the sentence has in double quotes."""
        texts = QUOTED.findall(sentence)[:MAX_SIGNS]
        return [{"text": text, **self.ask_all(SIGN, text=text)} for text in texts]


def lay_out_image(scene: SceneQuestions, sentence: str, subjects: list[SceneSubject]) -> dict[str, Any]:
    return {
        "subjects": [scene.about_subject(subject) for subject in subjects],
        "subject_details": {subject.name: scene.ask(SURFACE, name=subject.name) for subject in subjects},
        **scene.about_setting(),
        "text_and_signage_elements": scene.about_signs(sentence),
        "quadrant_scan": scene.ask_all(QUADRANTS),
        CAPTION_KEYS["image"]: scene.caption,
    }


def split_timeline(seconds: int, parts: int) -> list[str]:
    """Divide a clip into equal ranges, such as "0:00-0:30"."""
    marks = []
    for part in range(parts + 1):
        minute, second = divmod(round(seconds * part / parts), 60)
        marks.append(f"{minute}:{second:02}")
    return [f"{start}-{end}" for start, end in pairwise(marks)]


def lay_out_video(scene: SceneQuestions, sentence: str, subjects: list[SceneSubject], seconds: int) -> dict[str, Any]:
    """Build a video prompt's JSON, with a question in the place of each text that the model is to write."""
    actions = []
    segments = []
    for index, time_range in enumerate(split_timeline(seconds, len(PHASES))):
        leaves = scene.ask_all(PHASE, phase=PHASES[index])
        action = leaves.pop("action")
        actions.append({"time": time_range, "description": action})
        segments.append({"segment_index": index, "time_range": time_range, **leaves})
    return {
        "subjects": [scene.about_subject(subject) for subject in subjects],
        **scene.about_setting(),
        "actions": actions,
        "text_and_signage_elements": scene.about_signs(sentence),
        "segments": segments,
        "transitions": [],
        CAPTION_KEYS["video"]: scene.caption,
        "duration": f"{seconds}s",
    }


def ask_for_caption(sentence: str, layout: str) -> Leaf:
    """Make the leaf for a caption, which opens with the user's sentence."""
    medium = "still image" if layout == "image" else "video"
    task = f"Continue this caption for a {medium}, with what can be seen: "
    opening = sentence if FINAL_STOP.search(sentence) else f"{sentence}."
    example = (task + EXAMPLE_SENTENCE, EXAMPLE_CAPTION)
    return Leaf(task + sentence, CAPTION_TOKENS, opening, sentences=2, examples=(example,))


def expand(writer: LeafWriter, sentence: str, layout: str, seconds: int = DEFAULT_SECONDS) -> dict[str, Any]:
    """Write a whole prompt from a sentence: first the caption and the list of subjects, and then all other leaves."""
    caption_leaf = ask_for_caption(sentence, layout)
    subjects_leaf = Leaf(
        f"List the subjects: {sentence}", 20 * MAX_SUBJECTS, sentences=None, examples=SUBJECT_LIST_EXAMPLES
    )
    answers = writer.fill({"caption": caption_leaf, "subjects": subjects_leaf})
    caption = answers["caption"]
    if not caption:
        caption = caption_leaf.opening
    subjects = read_subjects(answers["subjects"], sentence)

    scene = SceneQuestions(layout, caption)
    if layout == "image":
        document = lay_out_image(scene, sentence, subjects)
    else:
        document = lay_out_video(scene, sentence, subjects, seconds)
    return writer.fill(document, RepetitionChecker(sentence, caption.removeprefix(caption_leaf.opening)))
