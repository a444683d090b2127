"""The aids of notebook 11, which is skipped without a network. tests/upsample checks the record of real drafts."""

import numpy as np
import pytest
from matplotlib.colors import to_rgba

from visualgen import notebook as aids
from visualgen.notebook import plt
from visualgen.notebook.upsampling import DraftTree

pytestmark = pytest.mark.usefixtures("no_figures")

PROMPT = {"subjects": [{"pose": "<b>parked</b>", "count": 1, "age": ""}], "mood": "It costs $5 or $6"}


def make_tree(paths, accepted, words=None):
    nodes = max((node for path in paths for node in path), default=0) + 1
    mask = np.eye(nodes, dtype=bool)
    for path in paths:
        for depth, node in enumerate(path):
            mask[node, path[:depth]] = True
    return DraftTree(words or ["word"] * nodes, paths, mask, np.zeros((nodes, 1)), accepted)


def test_the_chosen_leaves_are_drawn_under_their_paths():
    aids.draw_leaves("a car", PROMPT, ["mood", "subjects.0.pose"])
    texts = [text.get_text() for text in plt.gca().texts]
    assert texts == ["a car", "mood", "It costs $5 or $6", "subjects.0.pose", "<b>parked</b>"]


def test_the_table_has_each_leaf_of_either_prompt_as_text():
    table = aids.compare_leaves({"<first>": PROMPT, "second": {"mood": "calm", "light": "low"}}).data
    assert table.count("<code>") == 3 and "<code>subjects.0.pose</code>" in table and ">low<" in table
    assert "&lt;b&gt;parked" in table and "<b>" not in table and "<first>" not in table


def test_the_tree_to_show_is_legible_then_accepted_then_branched():
    too_deep = make_tree([list(range(8))], accepted=[0, 1, 2, 3])
    branched = make_tree([[0, 1], [0, 2], [0, 3]], accepted=[0])
    accepted = make_tree([[0, 1, 2]], accepted=[0, 1, 2])
    bare = make_tree([], accepted=[0])
    assert aids.pick_tree([[too_deep, branched], [accepted, bare]]) is accepted
    assert aids.pick_tree([[too_deep, bare, branched]]) is branched
    assert aids.pick_tree([[too_deep]]) is too_deep
    assert aids.tokens_per_step([[too_deep, branched], [], [accepted]]) == [4, 1, 3]


def test_a_tree_is_drawn_with_its_accepted_path_in_green():
    tree = make_tree([[0, 1, 2], [0, 3]], accepted=[0, 3], words=[" The", " ", "", "$"])
    aids.draw_tree(tree)
    nodes, mask = plt.gcf().axes
    places = {text.get_text(): text.get_position() for text in nodes.texts}
    assert places == {"0\nThe": (0, 0), "1\n(space)": (1, 0), "2\n(end)": (2, 0), "3\n\\$": (1, -1)}
    is_green = [text.get_bbox_patch().get_facecolor() == to_rgba("palegreen") for text in nodes.texts]
    assert is_green == [True, False, False, True]
    assert (mask.images[0].get_array() == tree.mask).all()


def test_the_histogram_counts_the_steps_with_each_gain():
    aids.draw_accepted({"revision": [1, 4, 1]})
    axis = plt.gca()
    assert {round(bar.get_center()[0]): bar.get_height() for bar in axis.patches} == {1: 2, 4: 1}
    assert axis.get_title() == "revision: 2.0 tokens a step"
