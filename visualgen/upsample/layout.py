"""Cosmos3's two prompt layouts, with a question in place of each piece of prose.

They leave out the size and the frame rate: a request adds its own only to a prompt that has none.
"""

import re
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from visualgen.checkpoint.families.cosmos3 import NANO_AND_SUPER
from visualgen.upsample.leaves import Leaf, Writer
from visualgen.upsample.repeats import Repeats
from visualgen.upsample.subjects import Subject, ask_for_subjects, read_subjects

CAPTIONS = {"image": "comprehensive_t2i_caption", "video": "temporal_caption"}
SECONDS = int(NANO_AND_SUPER.video.shape.num_frames / NANO_AND_SUPER.video.frame_rate)
SHORT, LONG, CAPTION = 24, 48, 96  # caps, in tokens
QUOTED = re.compile(r'["\u201c]([^"\u201c\u201d]{1,80})["\u201d]')

# For each key: the question, the first words of its answer, and its cap.
Questions = dict[str, tuple[str, str, int]]

SUBJECT: Questions = {
    "description": ("Describe the {name}.", "The {name} {be}", LONG),
    "appearance_details": ("What details show on the {name}?", "Up close, the {name}", LONG),
    "relationship": ("What is the role of the {name}?", "In the scene, the {name} {be}", SHORT),
    "location": ("Where in the frame?", "The {name} {be} positioned", SHORT),
    "relative_size": ("How large in the frame?", "The {name} {be} filling about", SHORT),
    "orientation": ("Facing which way?", "The {name} {be} facing", SHORT),
    "pose": ("In what pose?", "The {name} {be} posed", SHORT),
}
MOVING: Questions = {
    "action": ("What happens?", "Throughout, the {name} {be}", SHORT),
    "state_changes": ("What changes?", "Over time, the {name}", SHORT),
}
PERSON: Questions = {
    "clothing": ("What clothes?", "The {name} {be} wearing", SHORT),
    "expression": ("What expression?", "The face of the {name} looks", SHORT),
    "gender": ("Male or female?", "The gender of the {name} is", 4),
    "age": ("How old?", "The {name} {be} about", 8),
    "skin_tone_and_texture": ("Describe the skin.", "The skin of the {name} is", SHORT),
    "facial_features": ("Describe the face.", "The face of the {name} has", SHORT),
}
LIGHTING: Questions = {
    "conditions": ("How is it lit?", "The scene is lit by", SHORT),
    "direction": ("From which direction?", "The light comes from", SHORT),
    "shadows": ("Describe the shadows.", "The shadows are", SHORT),
    "illumination_effect": ("What does the light do?", "The light makes", SHORT),
}
AESTHETICS: Questions = {
    "composition": ("Describe the composition.", "The frame is arranged with", LONG),
    "color_scheme": ("Which colors?", "The main colors are", SHORT),
    "mood_atmosphere": ("What is the mood?", "The mood is", SHORT),
    "patterns": ("Which patterns repeat?", "There is a pattern of", SHORT),
}
CAMERA_MOTION: Questions = {"camera_motion": ("Does the camera pan, track or stay still?", "The camera", SHORT)}
CAMERA: Questions = {
    "framing": ("Wide, medium or close-up?", "It is framed as a", SHORT),
    "camera_angle": ("Which camera angle?", "The camera angle is", SHORT),
    "depth_of_field": ("Deep or shallow focus?", "The depth of field is", SHORT),
    "focus": ("What is in focus?", "The focus is on", SHORT),
    "lens_focal_length": ("Which lens, in mm?", "The focal length is", 8),
}
STYLE: Questions = {
    "style_medium": ("Photographed, painted or animated?", "The medium is", SHORT),
    "artistic_style": ("In what style?", "The style is", SHORT),
    "context": ("What is it for?", "The scene is part of", SHORT),
}
SIGN: Questions = {
    "category": ('What kind of text is "{text}"?', "It is a", SHORT),
    "appearance": ('How does "{text}" look?', "The letters are", SHORT),
    "spatial_temporal": ('Where is "{text}" seen?', "It appears", SHORT),
    "context": ('Why is "{text}" there?', "It tells", SHORT),
}
PHASES = ("At the start", "In the middle", "At the end")
PHASE: Questions = {
    "action": ("{phase}, what happens?", "{phase},", SHORT),
    "description": ("{phase}, what do we see?", "{phase}, we see", LONG),
    "key_changes": ("{phase}, what changes?", "What changes is", SHORT),
    "camera": ("{phase}, how is it filmed?", "The camera", SHORT),
}
QUADRANTS: Questions = {
    key: (f"What is in the {place}?", f"The {place} shows", SHORT)
    for key in ("top_left", "top_right", "bottom_left", "bottom_right", "absolute_center")
    for place in [key.replace("_", " ").removeprefix("absolute ")]
}
EXAMPLES = (
    (
        "Imagine this image: a nurse feeds goats in a barn.\n\n"
        "Answer in a few words, with a new visible detail. Describe the floor.",
        "The floor is covered in trampled straw.",
    ),
    ("What is the weather?", "The weather is foggy and still."),
    ("How far away is the camera?", "The camera is about three metres away, at knee height."),
)
CAPTION_EXAMPLE = (
    "a tram crosses a bridge at noon",
    "a tram crosses a bridge at noon. Its scratched paint gleams as it rolls between iron arches. "
    "Below, a wide river carries barges past stone warehouses.",
)


@dataclass(frozen=True)
class Scene:
    """Every question starts with the caption, so leaves that cannot see each other describe one scene."""

    layout: str
    caption: str

    def leaf(self, question: str, lead: str, cap: int) -> Leaf:
        return Leaf(f"Imagine this {self.layout}: {self.caption}\n\n{question}", cap, lead, examples=EXAMPLES)

    def ask(self, questions: Questions, **words: str) -> dict[str, Any]:
        return {
            key: self.leaf(question.format(**words), lead.format(**words), cap)
            for key, (question, lead, cap) in questions.items()
        }

    def subject(self, subject: Subject) -> dict[str, Any]:
        video, words = self.layout == "video", {"name": subject.name, "be": "is" if subject.count == 1 else "are"}
        hands = {"number_of_hands": subject.arms, "number_of_fingers": 5 * subject.arms * subject.person}
        return {
            **self.ask(SUBJECT | MOVING if video else SUBJECT, **words),
            **(self.ask(PERSON, **words) if subject.person else dict.fromkeys(PERSON, "")),
            "number_of_subjects": subject.count,
            "number_of_arms": subject.arms,
            "number_of_legs": subject.legs,
            **({} if video else hands),
        }

    def setting(self) -> dict[str, Any]:
        return {
            "background_setting": self.leaf("Describe the background.", "In the background,", LONG),
            "lighting": self.ask(LIGHTING),
            "aesthetics": self.ask(AESTHETICS),
            "cinematography": self.ask(CAMERA_MOTION | CAMERA if self.layout == "video" else CAMERA),
            **self.ask(STYLE),
        }

    def signs(self, sentence: str) -> list[dict[str, Any]]:
        return [{"text": text, **self.ask(SIGN, text=text)} for text in QUOTED.findall(sentence)[:2]]


def image_layout(scene: Scene, sentence: str, subjects: list[Subject]) -> dict[str, Any]:
    surface = ("Describe the surface of the {}.", "The surface of the {} is")
    return {
        "subjects": [scene.subject(subject) for subject in subjects],
        "subject_details": {
            s.name: scene.leaf(surface[0].format(s.name), surface[1].format(s.name), SHORT) for s in subjects
        },
        **scene.setting(),
        "text_and_signage_elements": scene.signs(sentence),
        "quadrant_scan": scene.ask(QUADRANTS),
        CAPTIONS["image"]: scene.caption,
    }


def video_layout(scene: Scene, sentence: str, subjects: list[Subject], seconds: int) -> dict[str, Any]:
    marks = [divmod(round(seconds * n / len(PHASES)), 60) for n in range(len(PHASES) + 1)]
    times = [f"{start}-{end}" for start, end in pairwise(f"{minute}:{second:02}" for minute, second in marks)]
    actions, segments = [], []
    for index, (time, phase) in enumerate(zip(times, PHASES, strict=True)):
        leaves = scene.ask(PHASE, phase=phase)
        actions.append({"time": time, "description": leaves.pop("action")})
        segments.append({"segment_index": index, "time_range": time, **leaves})
    return {
        "subjects": [scene.subject(subject) for subject in subjects],
        **scene.setting(),
        "actions": actions,
        "text_and_signage_elements": scene.signs(sentence),
        "segments": segments,
        "transitions": [],
        CAPTIONS["video"]: scene.caption,
        "duration": f"{seconds}s",
    }


def expand(writer: Writer, sentence: str, layout: str, seconds: int = SECONDS) -> dict[str, Any]:
    """Two rounds: the caption and the subjects, then all other leaves. The caption starts with the user's words."""
    task = f"Continue this caption for a {'still image' if layout == 'image' else 'video'}, with what can be seen: "
    lead = sentence if re.search(r"[.!?\u3002][\"\u201d]?$", sentence) else f"{sentence}."
    example = (task + CAPTION_EXAMPLE[0], CAPTION_EXAMPLE[1])
    caption = Leaf(task + sentence, CAPTION, lead, sentences=2, examples=(example,))
    first = writer.fill({"caption": caption, "subjects": ask_for_subjects(sentence)})
    scene = Scene(layout, first["caption"] or lead)
    subjects = read_subjects(first["subjects"], sentence)
    repeats = Repeats(sentence, scene.caption.removeprefix(lead))
    if layout == "image":
        return writer.fill(image_layout(scene, sentence, subjects), repeats)
    return writer.fill(video_layout(scene, sentence, subjects, seconds), repeats)
