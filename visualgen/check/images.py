"""Checks an image as the first frame of a clip."""

from pathlib import Path

from visualgen.check.report import Section
from visualgen.checkpoint.reader import Checkpoint
from visualgen.files import read_bytes
from visualgen.media.images import MAX_IMAGE_BYTES, open_image, to_rgb
from visualgen.request.params import MediaRef, VisualGenParams
from visualgen.request.resolve import resolve


def check_image(path: Path, checkpoint: Checkpoint | None, params: VisualGenParams) -> Section:
    section = Section(str(path), "image")
    try:
        data = read_bytes(path, MAX_IMAGE_BYTES)
        if checkpoint is None:
            image, steps = to_rgb(open_image(data))
            section.facts["size"] = f"{image.width}x{image.height}"
            section.notes += [*steps, "pass --model to see the crop"]
            return section
        plan = resolve("", params.model_copy(update={"image_reference": MediaRef(data, "bytes")}), checkpoint)
    except ValueError as error:
        section.fail(error)
        return section
    assert plan.image
    section.facts["size"] = "{}x{}".format(*plan.image.size)
    section.facts["crop"] = dict(zip(("left", "top", "right", "bottom"), plan.image.crop, strict=True))
    section.facts["scaled_to"] = f"{plan.width}x{plan.height}"
    section.notes += [*plan.image.conversions, *plan.warnings]
    return section
