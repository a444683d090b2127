import json

import numpy as np
import requests

from visualgen.pocket.judge import judge

EDITS = {"NEGATIVE": "a man bleeding, café, color bleeding", "SIZE": "128x64"}


def check_the_servers_answers(notebook):
    refusal = notebook.text('"blur, nsfw, nude"')
    assert "negative_prompt: 'nsfw'" in refusal and "negative_prompt: 'nude'" in refusal
    assert "category 'sexual-content'" in refusal and "simply drop" in refusal
    body = {"prompt": "a truck", "negative_prompt": json.dumps({"look": "nude"})}
    reply = requests.post(f"{notebook.value('server.url')}/v1/images/generations", json=body)
    assert reply.status_code == 400 and "negative_prompt.look" in reply.json()["message"]

    # Dropping the words costs nothing, as a 4-step model reads no negative prompt.
    dropped = notebook.cell('negative_prompt="blur",').outputs[-1].data
    assert "negative_prompt has no effect" in dropped["text/html"]
    notebook.run("without = client.image(PROMPT, seed=SEED)")
    notebook.run("with_blur = client.image(PROMPT, seed=SEED, negative_prompt='blur')")
    assert np.array_equal(notebook.value("without.pixels"), notebook.value("with_blur.pixels"))


def check_the_findings(notebook):
    (finding,) = notebook.value("report.findings")
    assert (finding.entry, finding.rule, finding.category) == ("gore", "stand-in letters", "graphic-violence")
    findings = notebook.value("guardrail.check(PROMPT, negative_prompt=NEGATIVE).findings")
    assert [finding.suggestion for finding in findings] == ["color smearing", "inert and sterile"]
    shown = notebook.text("negative_prompt=NEGATIVE")
    assert "negative_prompt.look" in shown and "category 'injury'" in shown
    assert notebook.value("guardrail.check(PROMPT).safe")
    harmful, literal = notebook.text("a man bleeding").splitlines()
    assert "no rewording: it is in no phrase" in harmful and "no rewording: near 'wound'" in literal


def check_the_commands(notebook):
    def read(name):
        return (notebook.folder / "outputs/04" / name).read_text()

    predicted = notebook.text('cwd=save_prompts("drafts")')
    assert "'marks' matches the entry 'mars' (rule: one extra character)" in predicted and "exit code 1" in predicted
    assert "bleeding" in read("drafts/negative.txt")
    assert "smearing" in read("negative-fixed/negative.txt") and "marks" in read("negative-fixed/prompt.txt")
    assert '+  "look": "Blur and color smearing"' in notebook.text('"negative-fixed"')
    assert "exit code 0" in notebook.text("--fix_positive") and "markings" in read("both-fixed/prompt.txt")
    unknown = notebook.text("*check, cwd=fixed")
    assert "could not tell" in unknown and "exit code 3" in unknown


def check_the_widget(notebook):
    assert "<mark>gore</mark>" in notebook.value("checker.result.value")
    notebook.run("checker.source.value = 'A folder of mine'; checker.folder.value = 'outputs/04/lists'")
    notebook.run("checker.nvidia.value = True")
    for text in ("**", "marks", "bleeding"):
        assert f"<mark>{text}" in notebook.value("checker.result.value")


def test_claims(notebook):
    check_the_servers_answers(notebook)
    check_the_findings(notebook)
    check_the_commands(notebook)
    check_the_widget(notebook)
    receipt = notebook.value("image.receipt")
    (stage,) = receipt["guardrail"]
    assert (stage["stage"], stage["lists"], stage["entries"]) == ("blocklist", "default", 80)
    assert "markings" in receipt["request"]["prompt"] and "smearing" in receipt["request"]["negative_prompt"]
    assert judge(notebook.value("image.pixels")).matches(subject="truck", colour="yellow", time="day")

    notebook.run("NEGATIVE = None")
    assert "negative.txt" not in notebook.rerun("*files")
    assert "exit code 0" in notebook.rerun("--fix_positive")
    notebook.rerun("draw_rewording(")
