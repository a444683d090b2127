import pytest

import visualgen as vg
from tests.helpers import INT8, QUICK, write_lists
from visualgen.notebook import Target, choose_model, find_repository, sample, servers, start_server


class Started:
    """Stands for a server, so that the rules for keeping and replacing one can be tried in no time."""

    url = "http://127.0.0.1:1"
    logs = "Listening"

    def __init__(self, model, **options):
        self.model = model
        self.options = options
        self.running = True

    def stop(self):
        self.running = False


@pytest.fixture
def started(monkeypatch):
    all_started = []

    def serve(model, **options):
        all_started.append(Started(model, **options))
        return all_started[-1]

    monkeypatch.setattr(servers, "serve", serve)
    monkeypatch.setattr(vg.Client, "health", lambda client: all_started[-1].running)
    yield all_started
    servers.stop_kernel_server()


def test_the_same_call_keeps_the_server_and_another_replaces_it(started):
    first = start_server("pocket-4step", config=QUICK)
    assert start_server("pocket-4step", config=dict(QUICK)) is first
    start_server("pocket", config=QUICK)
    start_server("pocket", config=QUICK, guardrails="off")
    assert [server.running for server in started] == [False, False, True]


def test_an_edit_inside_a_file_replaces_it(started, tmp_path):
    config = tmp_path / "config.yaml"
    for text, words, count in [("", ["one"], 1), ("", ["one"], 1), ("", ["two"], 2), (INT8.read_text(), ["two"], 3)]:
        config.write_text(text or "{}")
        start_server("pocket", config=config, blocklist=write_lists(tmp_path / "lists", custom=words))
        assert len(started) == count


def test_it_warms_up_only_if_the_config_says_how(started):
    start_server("pocket", config=INT8)
    start_server("pocket", config={"compilation_config": {"num_frames": [1]}})
    assert [server.options["config"].compilation_config.skip_warmup for server in started] == [True, False]


def test_a_dead_server_is_replaced(started):
    start_server("pocket").stop()
    start_server("pocket")
    assert [server.running for server in started] == [False, True]


def test_a_restart_keeps_the_port_and_the_options(started):
    server = start_server("pocket", api_key="a-key")
    server.restart()
    first, second = started
    assert (first.running, second.running) == (False, True)
    assert second.options == first.options | {"port": 1}
    assert (server.logs, server.headers) == ("Listening", {"Authorization": "Bearer a-key"})


def test_a_typing_mistake_leaves_the_server_running(started):
    start_server("pocket")
    with pytest.raises(vg.CheckpointError):
        start_server("pockett")
    with pytest.raises(vg.ConfigError):
        start_server("pocket", config={"atention_config": {}})
    assert [server.running for server in started] == [True]


def test_a_url_starts_nothing_and_is_never_stopped(started, capsys, monkeypatch):
    monkeypatch.setenv("VISUALGEN_API_KEY", "a-key")
    start_server("pocket")
    other = start_server("pocket", url="http://127.0.0.1:8000/v1/", config=INT8)
    other.restart()
    assert (other.url, other.headers) == ("http://127.0.0.1:8000", {"Authorization": "Bearer a-key"})
    assert [server.running for server in started] == [False]
    said = capsys.readouterr().out
    assert "the settings that it was started with" in said and "leaves that server running" in said


def test_the_kernels_own_address_in_url_leaves_its_server_running(started):
    start_server("pocket", url=start_server("pocket", config="").url.replace("127.0.0.1", "localhost"))
    assert [server.running for server in started] == [True]


def test_variables_replace_a_bundled_model_and_a_tasks_own_wins(started, monkeypatch, capsys):
    other_model = str(vg.checkpoint_path("pocket"))
    monkeypatch.setenv("VISUALGEN_URL", "http://127.0.0.1:8000/v1")
    monkeypatch.setenv("VISUALGEN_MODEL_I2V", other_model)
    assert start_server("pocket-4step", task="T2I").url == "http://127.0.0.1:8000" and not started
    assert (choose_model("pocket-4step", task="T2I"), choose_model("pocket", task="I2V")) == (
        "pocket-4step",
        other_model,
    )

    start_server("pocket-4step", task="I2V", config=sample("configs/int8-attention.yaml"))
    assert started[0].model == other_model and started[0].options["config"] == vg.VisualGenArgs.from_dict(QUICK)
    start_server("pocket-4step", task="I2V", config={"attention_config": {"backend": "TRTLLM"}})
    assert started[1].options["config"].attention_config.backend == "TRTLLM"
    said = capsys.readouterr().out
    assert "VISUALGEN_MODEL_I2V is set, so" in said and "without the sample config" in said


def test_a_readers_edit_wins_over_a_variable_and_says_so(started, monkeypatch, capsys):
    monkeypatch.setenv("VISUALGEN_MODEL", "team/model")
    mine = vg.checkpoint_path("pocket")
    start_server(mine)
    assert started[0].model == choose_model(mine) == mine
    assert f"VISUALGEN_MODEL is set, but this notebook names {mine}" in capsys.readouterr().out


def test_release_1s_notebooks_still_find_their_files_and_their_server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert find_repository() / "configs/int8-attention.yaml" == INT8
    assert Target("T2I").pocket
    monkeypatch.setenv("VISUALGEN_URL", "http://127.0.0.1:8000/v1")
    monkeypatch.setenv("VISUALGEN_MODEL_I2V", "team/model")
    assert (Target("T2I").start(), Target("T2I").pocket) == ("http://127.0.0.1:8000", False)
    assert (Target("I2V").url, Target("I2V").model, Target("I2V").config) == ("", "team/model", None)


def test_release_1s_notebooks_start_one_server_and_stop_it(started):
    target = Target("T2I")
    assert target.start(guardrails="off") == target.start() == Started.url
    target.stop()
    (server,) = started
    assert (server.model, server.options) == ("pocket-4step", {"config": INT8, "guardrails": "off"})
    assert not server.running and target.url == ""
