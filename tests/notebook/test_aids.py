import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import visualgen as vg
from tests.helpers import FIRST_FRAME
from visualgen import notebook
from visualgen.notebook import filmstrip, run_command, sample, save_gif, sheet, show_differences


def test_importing_the_packages_loads_no_library():
    code = "import sys; before = set(sys.modules); import visualgen.notebook; print(*set(sys.modules) - before)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names == {"visualgen"}


@pytest.mark.parametrize("package", [vg, notebook])
def test_each_exported_name_is_listed_and_loads_and_no_other_does(package):
    assert len(package.__all__) > 15 and set(package.__all__) <= set(dir(package))
    for name in package.__all__:
        assert getattr(package, name) is not None
    assert "Any" not in package.__all__
    with pytest.raises(AttributeError, match="no attribute 'absent'"):
        package.absent  # noqa: B018


def test_a_filmstrip_runs_from_the_first_frame_to_the_last():
    clip = np.zeros((9, 64, 96, 3), np.uint8)
    clip[..., 0] = 200 + np.arange(9)[:, None, None]
    pixels = np.asarray(filmstrip({"a": clip}, count=3))
    red = pixels[(pixels[..., 0] >= 200) & (pixels[..., 1] == 0)]
    assert set(red[:, 0]) == {200, 204, 208}


def test_differences_wrap_onto_more_rows_and_are_brightened():
    reference = np.zeros((64, 96, 3), np.uint8)
    pictures = {str(level): reference + np.uint8([level, 0, 0]) for level in (0, 1, 2, 30)}
    three = show_differences(dict(list(pictures.items())[:3]), reference)
    four = show_differences(pictures, reference)
    assert four.size == (three.width, 2 * three.height)
    assert (240, 0, 0) in {colour for _, colour in four.getcolors(1 << 24)}
    with pytest.raises(ValueError, match="no pictures"):
        show_differences({}, reference)


def test_a_gif_has_every_frame(tmp_path):
    clip = np.arange(5, dtype=np.uint8)[:, None, None, None] * np.full((64, 96, 3), 50, np.uint8)
    assert Image.open(save_gif({"a": clip, "b": clip}, tmp_path / "new/a.gif")).n_frames == 5


@pytest.mark.parametrize(("show", "rows"), [(filmstrip, {}), (sheet, {}), (sheet, {"by day": []})])
def test_an_empty_list_is_named_as_the_cause(show, rows):
    with pytest.raises(ValueError, match="is one of your lists empty"):
        show(rows)


def test_samples_are_found_from_anywhere_and_a_wrong_name_gets_a_hint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert sample("assets/images/red_car.png") == FIRST_FRAME
    assert (sample("assets/super-outline") / "model_index.json").is_file()
    with pytest.raises(FileNotFoundError, match=r"give its plain path.*did you mean 'assets/images/red_car.png'"):
        sample("images/red_car.png")


def test_a_missing_extra_is_named_and_spares_the_aids_that_do_not_need_it():
    code = """
import sys
sys.modules.update(matplotlib=None, ipywidgets=None, anywidget=None, IPython=None, torch=None)
from visualgen.notebook import choose_model, filmstrip, record_drafts, run_command, sample, sheet, start_server
import visualgen.notebook
for name in ("plt", "Playground", "prompt_checker", "draw_tree"):
    try:
        getattr(visualgen.notebook, name)(None)
    except ImportError as error:
        print(error)
"""
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert said.count('pip install "visualgen[notebooks]"') == 4 and "plt cannot run without matplotlib" in said


def test_a_command_is_printed_as_typed_and_its_output_is_plain(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "Usage" in run_command("init", "--help").output
    assert run_command("init", "it's $HOME", cwd=tmp_path, show=False).exit_code == 0
    said = capsys.readouterr().out
    assert "Usage" in said and "\x1b" not in said and "Wrote" not in said
    assert """$ visualgen init 'it'"'"'s $HOME'""" in said and (tmp_path / "it's $HOME/cookbooks").is_dir()


def test_an_interrupted_command_ends_without_failing_the_cell(capsys):
    finished = run_command("init", "--help", interrupt_when=lambda: True)
    said = capsys.readouterr().out
    assert finished.exit_code != 0 and said.count("^C") == 1 and said.endswith(f"(exit code {finished.exit_code})\n")


def test_a_failed_command_fails_the_cell_unless_it_may(tmp_path, capsys):
    with pytest.raises(vg.VisualGenError, match="exit code 2: error: there is no file"):
        run_command("check", "absent.txt", cwd=tmp_path)
    assert run_command("check", "absent.txt", cwd=tmp_path, may_fail=True).exit_code == 2
    assert capsys.readouterr().out.endswith("(exit code 2)\n")
