import numpy as np

from visualgen.notebook import draw_rewording
from visualgen.notebook.rewording import MOST_LINES, paragraphs


def write_folders(tmp_path, old, new):
    for name, text in (("before", old), ("after", new)):
        (tmp_path / name / ".ipynb_checkpoints").mkdir(parents=True)  # as JupyterLab's editor leaves it
        (tmp_path / name / "negative.txt").write_text(text)
    return tmp_path / "before", tmp_path / "after"


def test_only_the_changed_words_are_marked(tmp_path):
    folders = write_folders(tmp_path, '{"look": "color bleeding"}', '{"look": "color smearing", "more": "blur"}')
    assert list(paragraphs(*folders)) == [
        [("negative.txt:", "label")],
        [("color", "kept"), ("bleeding", "removed"), ("smearing", "added")],
        [("blur", "added")],
    ]


def test_a_long_prompt_leaves_room_for_the_picture(tmp_path):
    folders = write_folders(tmp_path, "blur " * 1000, "haze " * 1000)
    page = draw_rewording(*folders, np.full((64, 96, 3), (0, 0, 255), np.uint8))
    assert page.height < 400 + 40 * MOST_LINES
    assert page.getpixel((page.width // 2, page.height - 100)) == (0, 0, 255)
