import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import visualgen as vg
from tests.helpers import FIRST_FRAME
from visualgen.notebook import filmstrip, run_command, sample, save_gif, sheet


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
sys.modules.update(matplotlib=None, ipywidgets=None, anywidget=None, torch=None)
from visualgen.notebook import choose_model, filmstrip, run_command, sample, sheet, start_server
import visualgen.notebook
for name in ("plt", "Playground", "prompt_checker"):
    try:
        getattr(visualgen.notebook, name)
    except ImportError as error:
        print(error)
"""
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert said.count('pip install "visualgen[notebooks]"') == 3 and "plt cannot run without matplotlib" in said


def test_a_command_is_printed_as_typed_and_its_output_is_plain(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "Usage" in run_command("init", "--help").output
    assert run_command("init", "it's $HOME", cwd=tmp_path, show=False).exit_code == 0
    said = capsys.readouterr().out
    assert "Usage" in said and "\x1b" not in said and "Wrote" not in said
    assert """$ visualgen init 'it'"'"'s $HOME'""" in said and (tmp_path / "it's $HOME/cookbooks").is_dir()


def test_a_failed_command_fails_the_cell_unless_it_may(tmp_path, capsys):
    with pytest.raises(vg.VisualGenError, match="exit code 2: error: there is no file"):
        run_command("check", "absent.txt", cwd=tmp_path)
    assert run_command("check", "absent.txt", cwd=tmp_path, may_fail=True).exit_code == 2
    assert capsys.readouterr().out.endswith("(exit code 2)\n")
