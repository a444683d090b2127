import numpy as np
from PIL import Image

import visualgen as vg
from visualgen.notebook import prompt_checker, save_gif


def test_the_widget_marks_findings_as_the_text_changes_and_escapes_it():
    box, nvidia, result = prompt_checker("a car", vg.Guardrail()).children
    assert "No findings" in result.value
    box.value = '{"<b>": "\\u00e9 gory 3 * 4"}'
    assert "<mark>gory</mark>" in result.value and "<b>" not in result.value and "<mark>*" not in result.value
    nvidia.value = True
    assert "<mark>*</mark>" in result.value


def test_a_gif_has_every_frame(tmp_path):
    clip = np.arange(5, dtype=np.uint8)[:, None, None, None] * np.full((64, 96, 3), 50, np.uint8)
    assert Image.open(save_gif({"a": clip, "b": clip}, tmp_path / "a.gif")).n_frames == 5
