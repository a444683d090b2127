import visualgen as vg
from visualgen.pocket.judge import judge

EDITS = {"CONFIG": {"compilation_config": {"skip_warmup": True}}, "SIZE": "128x64"}


def test_claims(notebook):
    assert judge(notebook.value("image.pixels")).matches(subject="car", colour="red", time="sunset")
    assert notebook.text("/health") == "200"
    assert notebook.text("client.health()") == "(True, ['pocket-4step'])"
    assert "qk_dtype: int8" in notebook.text("read_text()")
    receipt = notebook.value("image.receipt")
    assert receipt["kernels"]["attention"].startswith("int8"), receipt["warnings"]
    assert f"there is no file {notebook.folder}/my-configs/int8-attention.yaml" in notebook.text("my-configs")
    assert "did you mean 'backend'" in notebook.text("backnd")
    log = notebook.text("server.logs")
    assert "Distilled Cosmos3 checkpoint: fixed 4-step schedule" in log
    assert "int8" in log and "Warmed up" not in log and "POST /v1/images/generations" in log

    (first,) = notebook.servers()
    notebook.rerun("start_server(")
    assert notebook.servers() == [first]

    url = notebook.value("server.url")
    notebook.run("server.stop()")
    assert not vg.Client(url).health() and not notebook.servers()
