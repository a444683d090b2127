"""The watchdog's rules, look by look, and then whole servers with a frozen or a hung worker."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import visualgen as vg
from tests.helpers import wait_until
from tests.server.stub import Gate, Process
from visualgen.server import watchdog
from visualgen.server.worker import SharedState
from visualgen.vitals import MoveCounter

SYNC = "/v1/videos/sync"
LIMIT = 30
RANK = [sys.executable, "-m", "visualgen.engine.rank"]


class Scene:
    """A worker with a rank and a compiler, whose use of the CPU and the disk a test makes up."""

    def __init__(self, monkeypatch, tasks, on_gpu):
        commands = {"worker": ["python"], "rank": RANK, "compiler": ["ptxas"]}
        processes = [
            SimpleNamespace(pid=name, cmdline=command.copy, status=lambda name=name: self.status.get(name))
            for name, command in commands.items()
        ]
        self.status = {}
        self.usage = dict.fromkeys(commands, watchdog.Usage(100, 1 << 30))
        monkeypatch.setattr(watchdog, "measure_usage", lambda process: self.usage[process.pid])
        self.shared = SharedState(on_gpu=on_gpu)
        self.kills = []
        worker = SimpleNamespace(
            pid="worker", tasks=tasks, shared=self.shared, processes=processes.copy, kill_as_stalled=self.kills.append
        )
        self.watchdog = watchdog.Watchdog(worker, LIMIT, is_stopping=bool)

    def play(self, seconds, doing):
        for _ in range(seconds):
            for action in doing:
                if action in ("pulses", "steps", "moves"):
                    setattr(self.shared, action, getattr(self.shared, action) + 1)
                    continue
                name, _, verb = action.partition(" ")
                cpu_seconds, disk_bytes = {"computes": (1, 0), "polls": (0.04, 200), "reads": (0, 1 << 20)}[verb]
                before = self.usage[name]
                self.usage[name] = watchdog.Usage(before.cpu_seconds + cpu_seconds, before.disk_bytes + disk_bytes)
            self.watchdog.look(1)


@pytest.mark.parametrize(
    ("tasks", "on_gpu", "doing", "is_killed"),
    [
        ((), False, ["pulses"], False),
        ((), False, [], True),
        (["loading"], False, ["worker computes"], False),
        (["loading"], False, ["rank reads"], False),
        (["loading"], False, ["worker polls", "rank polls", "compiler polls"], True),
        (["generating"], False, ["pulses", "steps"], False),
        (["generating"], False, ["worker computes"], False),
        (["generating"], False, ["pulses", "rank computes"], False),
        (["generating"], False, ["pulses", "worker polls"], True),
        (["generating"], True, ["pulses", "moves"], False),
        (["generating"], True, ["pulses", "compiler computes"], False),
        (["generating"], True, ["pulses", "worker computes", "rank computes"], True),
        (["encoding"], True, ["pulses", "worker computes"], False),
        (["encoding"], True, ["pulses"], True),
    ],
)
def test_what_counts_as_progress(monkeypatch, tasks, on_gpu, doing, is_killed):
    scene = Scene(monkeypatch, set(tasks), on_gpu)
    scene.play(LIMIT - 1, doing)
    assert not scene.kills
    assert scene.watchdog.is_frozen == (is_killed and "pulses" not in doing)
    scene.play(1, doing)
    assert len(scene.kills) == is_killed


def test_a_request_that_is_sent_to_a_frozen_worker_does_not_start_the_count_again(monkeypatch):
    tasks = set()
    scene = Scene(monkeypatch, tasks, on_gpu=False)
    scene.play(LIMIT - 2, [])
    tasks.add("generating")
    scene.play(2, [])
    assert scene.kills == [f"the worker made no progress for {LIMIT} s while generating (--stall_seconds)"]


def test_a_stopped_rank_is_found_though_the_worker_has_its_pulse(monkeypatch):
    scene = Scene(monkeypatch, set(), on_gpu=True)
    scene.status["rank"] = "stopped"
    scene.play(LIMIT, ["pulses"])
    assert scene.watchdog.is_frozen
    assert len(scene.kills) == 1


def test_only_a_thread_that_gets_to_another_call_has_moved(monkeypatch):
    gates = [threading.Lock(), threading.Lock()]
    reached = []

    def two_calls():
        reached.append(1)
        gates[0].acquire()
        reached.append(2)
        gates[1].acquire()

    for gate in gates:
        gate.acquire()
    thread = threading.Thread(target=two_calls, daemon=True)
    thread.start()
    counter = MoveCounter()
    looks = []
    for number, gate in enumerate(gates, 1):
        wait_until(lambda number=number: number in reached)
        time.sleep(0.02)  # for it to get from there into the call
        with monkeypatch.context() as patch:
            patch.setattr(threading, "main_thread", lambda: thread)
            looks += [counter.look(), counter.look()]
        gate.release()
    assert looks == [1, 1, 2, 2]


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    with Process(tmp_path_factory.mktemp("storage"), "--stall_seconds", 1.5) as server:
        yield server


@pytest.mark.slow
def test_a_frozen_worker_is_reported_and_replaced_and_its_request_fails_with_the_cause(impatient, denoising):
    stalls = impatient.metrics()["worker_stalls_total"]
    with ThreadPoolExecutor() as pool:
        running = pool.submit(impatient.post, SYNC, prompt=denoising.prompt)
        denoising.wait_until_reached()
        frozen = impatient.worker
        frozen.suspend()
        wait_until(lambda: "makes no progress" in impatient.get("/health").text)
        assert impatient.get("/health/live").status_code == 200
    assert running.result().status_code == 500
    assert "made no progress for 1.5 s while generating" in running.result().json()["message"]
    assert impatient.post(SYNC).status_code == 200
    assert not frozen.is_running()
    assert impatient.metrics()["worker_stalls_total"] == stalls + 1


@pytest.mark.slow
def test_a_worker_that_freezes_while_idle_is_replaced_before_a_request_finds_it(impatient):
    started = impatient.metrics()["workers_started_total"]
    impatient.worker.suspend()
    wait_until(lambda: impatient.metrics()["workers_started_total"] == started + 1)
    assert "while idle" in impatient.logs
    assert impatient.post(SYNC).status_code == 200


@pytest.mark.slow
def test_a_request_too_long_for_the_pipe_to_a_frozen_worker_fails_too(impatient):
    impatient.worker.suspend()
    reply = impatient.post(SYNC, prompt="a car " * 10_000, negative_prompt="blur " * 12_000)
    assert "made no progress" in reply.json()["message"]
    wait_until(impatient.client.health)


@pytest.mark.slow
def test_a_job_that_hangs_each_worker_fails_with_the_cause(impatient, denoising):
    job = impatient.client.submit(denoising.prompt)
    with pytest.raises(vg.GenerationError, match=r"3 times.*made no progress for 1\.5 s"):
        job.result()
    assert impatient.get(f"/v1/videos/{job.id}").json()["error"]["code"] == "worker_stalled"
    wait_until(impatient.client.health)


@pytest.mark.slow
def test_a_frozen_process_of_the_worker_s_is_killed_with_it(impatient, tmp_path):
    with ThreadPoolExecutor() as pool:
        running = pool.submit(impatient.post, SYNC, prompt=Gate("compile", tmp_path / "work").prompt)
        wait_until(impatient.worker.children)
        (compiler,) = impatient.worker.children()
        compiler.suspend()
    assert "made no progress" in running.result().json()["message"]
    wait_until(lambda: not compiler.is_running() or compiler.status() == "zombie")
    wait_until(impatient.client.health)


@pytest.mark.slow
@pytest.mark.parametrize("work", ["compute", "compile"])
def test_a_step_that_is_long_but_busy_is_left_alone(impatient, tmp_path, work):
    gate = Gate(work, tmp_path / "work")
    threading.Timer(2.5, gate.open).start()
    assert impatient.post(SYNC, prompt=gate.prompt).status_code == 200
