import re

from visualgen.pocket.judge import judge

EDITS = {"PROMPT": {"caption": "a tractor at night"}, "SUBJECTS": ["a tractor"], "TIMES": ["in fog", "at night"]}


def test_claims(notebook):
    assert notebook.value("image.data") == notebook.value("png") == (notebook.folder / "outputs/image.png").read_bytes()
    assert notebook.text("guidance_scale=6.0").startswith("400 ")
    assert "guidance_scale must be 1.0 or left unset" in notebook.text("guidance_scale=6.0")

    noise_levels = notebook.text("t_list").split(",")
    ran = notebook.value("image.receipt['request']")
    assert (ran["num_inference_steps"], ran["guidance_scale"]) == (len(noise_levels), 1.0) == (4, 1.0)
    sigmas = notebook.value("[step.sigma for step in steps]")
    assert len(sigmas) == 4 and sigmas == sorted(sigmas, reverse=True)

    assert set(notebook.value("robot.receipt['prompt']['understood']")) == {"blue", "robot", "day"}
    for picture in ("image", "robot"):
        assert judge(notebook.value(f"{picture}.pixels")).matches(subject="robot", colour="blue", time="day")

    student, teacher = map(int, re.findall(r"(\d+) of 30 right", notebook.text("import judge")))
    assert student > teacher
