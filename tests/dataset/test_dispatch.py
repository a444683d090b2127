"""Spreading rows over servers that fail on command, in this process."""

import contextlib
import threading

import pytest

import visualgen as vg
from tests.client.stand_in import StandIn
from visualgen.client.retries import TurnedAwayError
from visualgen.dataset import dispatch
from visualgen.dataset import run as run_module
from visualgen.dataset.checking import RemoteChecker
from visualgen.dataset.dispatch import Servers
from visualgen.dataset.endpoints import Endpoint, ServedModel
from visualgen.dataset.entries import ModelIdentity
from visualgen.dataset.manifest import RowResult
from visualgen.dataset.pools import Pool
from visualgen.dataset.rows import read_rows
from visualgen.dataset.setups import check_same_model
from visualgen.dataset.stored import read_set
from visualgen.dataset.table import read_table

MODEL = ModelIdentity(name="pocket", fingerprint="a")
RESULT = RowResult(b"a clip", "mp4", {"flags": []}, None)


class FakeEndpoint:
    """Raises `error` for every row, if there is one."""

    url = "a server"

    def __init__(self, error=None, model=MODEL):
        self.error = error
        self.identity = model
        self.asked = []

    def ping(self):
        return True

    def model(self):
        return ServedModel(self.identity, None)

    def make(self, row):
        self.asked.append(row.number)
        if self.error:
            raise self.error
        return RESULT


@pytest.fixture
def rows(tmp_path):
    (tmp_path / "table.csv").write_text("prompt\na car\na robot\n")
    return list(read_rows(read_table(tmp_path / "table.csv"), tmp_path, "mp4", []))


@pytest.fixture
def run(rows, tmp_path, monkeypatch):
    monkeypatch.setattr(dispatch, "PAUSE_SECONDS", 0.001)

    def run(*endpoints, patience=60, say=print):
        pool = Pool(ServedModel(MODEL, None), lambda row: [], lambda: contextlib.nullcontext(Servers(list(endpoints))))
        monkeypatch.setattr(run_module, "open_pool", lambda settings: pool)
        monkeypatch.setattr(run_module, "say", say)
        vg.batch(tmp_path / "table.csv", tmp_path, patience=patience)
        return [(entry.status, entry.error) for entry in read_set(tmp_path)]

    return run


@pytest.mark.parametrize(
    ("error", "status", "tries"),
    [
        (vg.GenerationError("why"), "failed", 3),
        (vg.RequestError("why"), "invalid", 1),
        (vg.GuardrailError("why"), "blocked", 1),
    ],
)
def test_only_a_servers_failure_is_tried_again(run, error, status, tries):
    endpoint = FakeEndpoint(error)
    assert run(endpoint) == [(status, "why")] * 2
    assert sorted(endpoint.asked) == [1] * tries + [2] * tries


def test_a_row_that_failed_is_left_to_the_other_server(run):
    good_is_busy = threading.Event()
    bad_has_failed = threading.Event()

    class Good(FakeEndpoint):
        def make(self, row):
            good_is_busy.set()
            bad_has_failed.wait(60)
            return super().make(row)

    class Bad(FakeEndpoint):
        def ping(self):
            return good_is_busy.wait(60)

    bad = Bad(vg.ServerError("down"))
    assert run(Good(), bad, say=lambda text: bad_has_failed.set()) == [("done", None)] * 2
    assert bad.asked == [2]


def test_a_server_that_falls_silent_loses_its_row(run, monkeypatch):
    monkeypatch.setattr(dispatch, "PING_SECONDS", 0.001)
    silent = threading.Event()
    released = threading.Event()

    class Unplugged(FakeEndpoint):
        def ping(self):
            if silent.is_set():
                raise vg.ServerError("no answer")
            return True

        def make(self, row):
            silent.set()
            released.wait(60)

    class Late(FakeEndpoint):
        def ping(self):
            return silent.is_set()

    try:
        assert run(Unplugged(), Late()) == [("done", None)] * 2
    finally:
        released.set()


def test_a_server_with_another_model_gets_no_rows_and_is_named_once(run):
    other = FakeEndpoint(model=ModelIdentity(name="pocket", fingerprint="b"))
    said = []
    with pytest.raises(vg.ServerError, match=r"no server has been ready for 0\.5 s"):
        run(other, patience=0.5, say=said.append)
    assert other.asked == []
    assert len(said) == 1 and "takes one model" in said[0]


def test_a_fault_of_our_own_stops_the_run(run):
    with pytest.raises(OSError, match="disk"):
        run(FakeEndpoint(OSError("disk")))


def test_the_manifest_is_saved_while_rows_are_under_way(run, tmp_path, monkeypatch):
    monkeypatch.setattr(run_module, "SAVE_SECONDS", 0)
    saved = threading.Event()

    class Slow(FakeEndpoint):
        def make(self, row):
            saved.wait(60)
            return RESULT

    said = []
    run(Slow(), say=lambda text: (said.append(text), saved.set()))
    assert said[0] == "2 rows: 2 pending"


def test_a_row_that_a_draining_server_turns_away_uses_up_no_tries(run):
    class Draining(FakeEndpoint):
        def make(self, row):
            self.error = TurnedAwayError("draining") if len(self.asked) < 5 else None
            return super().make(row)

    endpoint = Draining()
    assert run(endpoint) == [("done", None)] * 2
    assert endpoint.asked == [1] * 6 + [2]


def test_a_server_that_is_ready_and_turns_all_away_does_not_hold_up_the_end(run, monkeypatch):
    monkeypatch.setattr(dispatch, "LONGEST_PAUSE_SECONDS", 0)
    assert run(FakeEndpoint(TurnedAwayError("draining"))) == [("failed", "draining")] * 2


def test_trtllm_serve_is_known_by_name_and_checks_no_rows(rows):
    with StandIn(engine=None) as server:
        model = Endpoint(server.url, None, None).model().identity
        assert RemoteChecker(server.url, None, None).check_row(rows[0]) is None
    check_same_model(model, "it", ModelIdentity(name="pocket-4step", fingerprint="a"), "we run")
    with pytest.raises(vg.CheckpointError, match=r"it runs /models/pocket-4step \(fingerprint unknown\), but we run"):
        check_same_model(model, "it", MODEL, "we run")


def test_a_wrong_address_is_not_the_rows_fault(rows):
    with StandIn(engine=None) as server:
        endpoint = Endpoint(f"{server.url}/elsewhere", None, None)
        with pytest.raises(vg.ServerError, match="answered 404"):
            endpoint.make(rows[0])
        with pytest.raises(vg.ServerError, match="does not list its model"):
            endpoint.model()
