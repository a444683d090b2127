import html
import shutil

import pytest

import visualgen as vg
from tests.helpers import write_lists
from visualgen.notebook import prompt_checker
from visualgen.notebook.highlight import DEFAULT, FOLDER, TYPED


def shown(form):
    return html.unescape(form.result.value)


def test_it_marks_findings_as_the_text_changes_and_escapes_it():
    form = prompt_checker("a car", vg.Guardrail())
    assert "No findings" in shown(form)
    form.text.value = '{"<b>": "\\u00e9 gory 3 * 4"}'
    assert "<mark>gory</mark>" in form.result.value
    assert "<b>" not in form.result.value
    assert "<mark>*" not in form.result.value
    form.nvidia.value = True
    assert "<mark>*</mark>" in form.result.value
    assert "Only NVIDIA's own list gives its verdict" in shown(form)


def test_it_starts_with_the_default_list_and_explains_a_negative_prompt():
    form = prompt_checker("gore, nsfw")
    assert "<mark>gore</mark>" in shown(form)
    assert "category 'graphic-violence'; no rewording: " in shown(form)
    assert "simply drop" not in shown(form)
    form.role.value = "negative_prompt"
    assert "negative_prompt: 'nsfw'" in shown(form)
    assert shown(form).count("simply drop") == 1


def test_typed_words_go_into_either_list():
    form = prompt_checker("gore, two ponies, road marks")
    assert form.words.layout.display == "none"
    form.source.value = TYPED
    assert form.words.layout.display is None
    assert form.text.layout.display is None
    assert "Not checked" in shown(form)
    form.words.value = "pony,\n\n mars\n"
    assert shown(form).count("<mark>") == 1
    assert "<mark>ponies</mark>" in shown(form)
    form.exact.value = True
    assert "No findings" in shown(form)
    form.nvidia.value = True
    assert "<mark>marks</mark>" in shown(form)
    assert "built-in list" in shown(form)


def test_a_folder_is_read_and_read_again(tmp_path):
    form = prompt_checker("a pony on slate")
    form.source.value = FOLDER
    form.folder.value = str(write_lists(tmp_path, ["pony"]))
    assert "<mark>pony</mark>" in shown(form)
    write_lists(tmp_path, ["slate"])
    form.read.click()
    assert "a pony on <mark>slate</mark>" in shown(form)


@pytest.mark.parametrize("folder", ["", "absent<i>", "~nobody-has-this-name/lists"])
def test_a_list_that_cannot_be_read_never_looks_like_a_pass(folder):
    form = prompt_checker("a car")
    form.source.value = FOLDER
    form.folder.value = folder
    form.text.value = "gore"
    assert "Not checked" in form.result.value
    assert "<i>" not in form.result.value


def test_a_given_guardrail_is_used_though_its_folder_has_gone(tmp_path):
    guardrail = vg.Guardrail(blocklist=write_lists(tmp_path, ["pony"], ["1"]))
    shutil.rmtree(tmp_path / "blocklist")
    form = prompt_checker("pony gore", guardrail)
    assert "<mark>pony</mark> gore" in shown(form)
    form.nvidia.value = True
    form.text.value = "[1]"  # JSON with no string in it
    assert "[<mark>1</mark>]" in shown(form)
    form.text.value = "pony gore"
    form.source.value = DEFAULT
    assert "pony <mark>gore</mark>" in shown(form)
