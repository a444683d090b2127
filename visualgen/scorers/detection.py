"""Checks, with an object detector, that a clip shows the object that its row names."""

import difflib
import math
import re
import warnings
from dataclasses import KW_ONLY, dataclass
from statistics import fmean

from visualgen.errors import RequestError, quote, suggest
from visualgen.scorers.inputs import Media, Row, Scores, check_settings, open_footage

UNUSED_CLASS = "n a"  # COCO's numbering has gaps, which DETR's list fills with "N/A"
LISTED_CLASSES = 100


@dataclass(frozen=True)
class Objects:
    """Looks for the object that each row names in its column `label`. A row that leaves it empty gets no score.

    The scores are named after the column. With `Objects("subject")`, `subject_confidence` is the detector's mean
    confidence over the sampled frames, and `subject_share` is the share of them in which it reaches `threshold`.
    """

    label: str
    model: str = "facebook/detr-resnet-50"
    _: KW_ONLY
    frames: int = 4
    threshold: float = 0.7
    device: str = "auto"

    def __post_init__(self) -> None:
        if not isinstance(self.label, str) or not plain(self.label):
            raise RequestError(f"Objects: label must be the name of a column (got {quote(self.label)})")
        if not isinstance(self.threshold, int | float) or not 0 < self.threshold <= 1:
            raise RequestError(f"Objects: threshold must be above 0 and at most 1 (got {quote(self.threshold)})")
        check_settings("Objects", self.model, self.device, self.frames, least_frames=1)

    def __call__(self, clip: Media, row: Row | None = None) -> Scores:
        if row is None:
            raise RequestError(f"Objects: give a row that names the object, such as {quote({self.label: 'car'})}")
        if self.label not in row:  # a table's rows leave their empty cells out, so this need not be a mistake
            lacking = f"Objects: a row has no label {quote(self.label)}, so it gets no score"
            warnings.warn(lacking + suggest(self.label, row), stacklevel=2)
        name = row.get(self.label)
        if is_empty(name):
            return {}
        footage = open_footage(clip)

        from visualgen.scorers.networks import get_detector

        detector = get_detector(self.model, self.device)
        classes = find_classes(str(name), detector.classes, self.model)
        confidences = [detector.confidence(frame, classes) for frame in footage.sample(self.frames)]
        prefix = plain(self.label).replace(" ", "_")
        return {
            f"{prefix}_confidence": fmean(confidences),
            f"{prefix}_share": fmean(confidence >= self.threshold for confidence in confidences),
        }


def is_empty(cell: object) -> bool:
    """Recognise a cell that was left empty, which pandas reads as NaN."""
    return cell is None or (isinstance(cell, float) and math.isnan(cell)) or not str(cell).strip()


def plain(name: str) -> str:
    """Reduce a name to its words in lower case, so that "Traffic_Light" is "traffic light"."""
    return " ".join(re.findall(r"[^\W_]+", name.lower()))


def find_classes(name: str, classes: dict[int, str], model: str) -> list[int]:
    """Return the numbers of the detector's classes that have this name, or refuse it and suggest near ones."""
    known: dict[str, list[int]] = {}
    for number, spelling in classes.items():
        known.setdefault(plain(spelling), []).append(number)
    known.pop(UNUSED_CLASS, None)
    wanted = plain(name)
    for spelling in (wanted, re.sub(r"^(an?|the) ", "", wanted)):
        if spelling in known:
            return known[spelling]

    sharing_a_word = [option for option in known if set(option.split()) & set(wanted.split())]
    near = list(dict.fromkeys([*sharing_a_word, *difflib.get_close_matches(wanted[:80], known)]))
    if near:
        advice = f"did you mean {' or '.join(quote(option) for option in near[:3])}?"
    else:
        advice = f"it knows {len(known)}: {', '.join(sorted(known)[:LISTED_CLASSES])}"
    raise RequestError(f"Objects: {model} knows no object {quote(name)}; {advice}")
