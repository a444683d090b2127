"""What the client sends again, and for how long, against servers that drop replies, drain and go away."""

import contextlib
import pickle

import pytest

import visualgen as vg
from tests.client.scripted import (
    BAD_GATEWAY,
    DRAINING,
    DROP,
    GATEWAY_TIMEOUT,
    HANG,
    IMAGE,
    JOB,
    MODELS,
    Clock,
    Reply,
    Scripted,
)
from visualgen.client.retries import TurnedAwayError
from visualgen.dataset.endpoints import connect

LOST = {
    "reset": DROP,
    "timeout": HANG,
    "502": BAD_GATEWAY,
    "504": GATEWAY_TIMEOUT,
    "a proxy's 503": Reply(503, "upstream connect error or disconnect/reset before headers"),
    "half a reply": JOB._replace(headers={"Content-Length": 500}),
}


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = Clock()
    for module in ("retries", "transport", "jobs"):
        monkeypatch.setattr(f"visualgen.client.{module}.time", clock)
    return clock


def keys_of(server):
    return [request.headers["idempotency-key"] for request in server.seen]


@pytest.mark.parametrize("loss", LOST)
def test_a_job_whose_reply_is_lost_is_sent_again_with_its_key(loss):
    with Scripted(LOST[loss], JOB, idempotent=True) as server:
        client = vg.Client(server.url, timeout=0.5 if loss == "timeout" else None)
        assert client.submit("a car", seed=0).id == client.submit("a car", seed=0).id == "video_1"
    first, again, other_call = keys_of(server)
    assert first == again != other_call


@pytest.mark.parametrize("loss", LOST)
def test_but_never_to_a_server_that_would_make_it_twice(loss):
    with Scripted(LOST[loss], JOB) as server, pytest.raises(vg.ServerError, match="may have been made") as caught:
        vg.Client(server.url, timeout=0.5 if loss == "timeout" else None).submit("a car")
    assert len(server.seen) == 1
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)  # as Ray sends it


def test_nor_when_a_companys_proxy_hangs_up(monkeypatch):
    with Scripted(DROP, JOB) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "localhost")
        with pytest.raises(vg.ServerError, match="may have been made"):
            vg.Client("http://gpu.invalid").submit("a car")
    assert len(proxy.seen) == 1


def test_a_job_is_sent_where_a_proxy_hides_the_version():
    with Scripted(JOB) as server:
        server.version = Reply(403, "Forbidden")
        assert vg.Client(server.url).submit("a car").id == "video_1"


def test_what_is_too_slow_for_a_proxy_is_not_sent_for_ever():
    with Scripted(GATEWAY_TIMEOUT, idempotent=True) as server:
        client = vg.Client(server.url)
        for call, tries_so_far in ((client.video, 1), (client.submit, 4)):
            with pytest.raises(vg.ServerError, match="504"):
                call("a car")
            assert len(server.seen) == tries_so_far


def test_a_drain_and_a_long_restart_are_waited_out(clock):
    with Scripted(DRAINING, DRAINING, DROP, *[BAD_GATEWAY] * 30, IMAGE) as server:
        assert vg.Client(server.url).image("a car").format == "png"
    assert clock.slept > 60


@pytest.mark.parametrize(
    ("script", "timeout", "seconds"),
    [
        ([DRAINING], 42, 42),
        ([DRAINING, BAD_GATEWAY], 42, 42),
        ([DRAINING, DROP], None, 305),
        ([DRAINING._replace(headers={"Retry-After": "9999"})], None, 1800),
    ],
)
def test_the_wait_for_a_restart_is_bounded(clock, script, timeout, seconds):
    with Scripted(*script) as server, pytest.raises(vg.ServerError):
        vg.Client(server.url, timeout=timeout).image("a car")
    assert clock.slept == pytest.approx(seconds)


@pytest.mark.parametrize("reply", [Reply(503, {"message": "the server is shutting down"}), Reply(500, "a fault")])
def test_a_servers_last_word_is_not_waited_on(clock, reply):
    with Scripted(MODELS, reply, IMAGE) as server:
        client = vg.Client(server.url)
        client.models()
        with pytest.raises(vg.VisualGenError, match=str(reply.status)):
            client.image("a car")
    assert clock.slept == 0


def test_an_address_that_has_never_answered_fails_at_once(clock):
    with Scripted(BAD_GATEWAY) as server, pytest.raises(vg.ServerError, match="502"):
        vg.Client(server.url).image("a car")
    with pytest.raises(vg.ServerError, match="cannot reach") as caught:
        vg.Client(server.url).submit("a car")
    assert clock.slept == 0 and not hasattr(caught.value, "__notes__")


def test_a_call_between_two_processes_waits_even_with_a_job_for_trtllm_serve(clock):
    with Scripted(MODELS) as first:
        client = vg.Client(first.url)
        client.models()
    with contextlib.ExitStack() as stack:
        started = []

        def start_after_3_seconds():
            if clock.slept > 3 and not started:
                started.append(stack.enter_context(Scripted(JOB, port=first.server_port)))

        clock.on_sleep = start_after_3_seconds
        assert client.submit("a car").id == "video_1"
    assert len(started[0].seen) == 1


def test_a_server_that_has_gone_for_good_is_waited_for_once(clock):
    with Scripted(MODELS) as server:
        client = vg.Client(server.url)
        client.models()
    assert not client.health() and clock.slept == 0
    for call in (client.image, client.video, client.submit):
        with pytest.raises(vg.ServerError, match="cannot reach"):
            call("a car")
    assert clock.slept == pytest.approx(10)


def test_a_receipt_is_fetched_from_the_next_process_and_its_loss_costs_no_result():
    image = IMAGE._replace(headers={"X-Receipt-Id": "r"})
    with Scripted(image, DROP, BAD_GATEWAY, Reply(200, {"warnings": ["the server's"]}), image, DROP) as server:
        client = vg.Client(server.url)
        assert client.image("a car").receipt["warnings"] == ["the server's"]
        assert "could not be fetched" in client.image("a car").receipt["warnings"][0]


def test_a_job_reports_and_keeps_to_its_timeout_during_an_outage(clock):
    seen = []
    with Scripted(JOB, BAD_GATEWAY) as server, pytest.raises((TimeoutError, vg.ServerError)):
        vg.Client(server.url).submit("a car").result(timeout=1, on_progress=seen.append)
    assert len(seen) > 10 and clock.slept < 1.1


def test_a_batch_gets_back_only_what_no_server_has(clock):
    with Scripted(DRAINING, DROP, DROP, JOB, idempotent=True) as server:
        client = connect(server.url, None, None)
        with pytest.raises(TurnedAwayError):
            client.image("a car")
        with pytest.raises(vg.ServerError) as caught:
            client.image("a car")
        assert not isinstance(caught.value, TurnedAwayError) and clock.slept == 0
        assert client.submit("a car").id == "video_1"
    with pytest.raises(TurnedAwayError):
        client.image("a car")
