from visualgen.pocket.judge import judge

THREADS = "sorted(t.name for t in __import__('threading').enumerate() if t.name.startswith('playground'))"

# The form's part of release 1's notebook, of which readers have copies.
RELEASE_1_CANCEL = """
import time

playground = Playground(client, "a blue robot jumps at sunset")
playground.generate.click()
while playground.status.value in ("Sending", "Queued"):
    time.sleep(0.01)
playground.cancel.click()
"""


def test_claims(notebook):
    assert judge(notebook.value("result.frames")).matches(subject="truck", colour="blue", time="sunset")
    assert notebook.value("playground.progress.value") == 100, notebook.value("playground.status.value")
    assert "client.video('a blue truck drives right at sunset', seed=0)" in notebook.text("python.value")
    assert "'prompt=a blue truck drives right at sunset'" in notebook.text("curl.value")
    assert "was last seen" in notebook.text("timeout=0.1")
    assert "not found" in notebook.text("job.cancel()")
    assert notebook.value("len(client.jobs())") == 0

    # The cancel cells do not depend on the form.
    notebook.run("playground.kind.value = 'Image'; playground.prompt.value = ''")
    assert "was last seen" in notebook.rerun("timeout=0.1")
    assert notebook.value("job.refresh().status") != "failed"
    assert "not found" in notebook.rerun("job.cancel()")

    notebook.run(RELEASE_1_CANCEL)
    assert notebook.value("playground.wait(), playground.status.value") == (None, "Cancelled")
    assert notebook.value("len(client.jobs())") == 0
    assert notebook.value(THREADS) == ["playground-health"]
