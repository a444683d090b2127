import base64
import io
import json
import os
import signal
from html.parser import HTMLParser
from pathlib import Path
from statistics import median
from typing import ClassVar

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

import visualgen as vg
from tests.browser import needs_browser, open_browser
from tests.helpers import FIRST_FRAME, IMAGE, INT8, QUICK, plan_on_cpu, run_cli, wait_until, write_lists
from visualgen.cli import app
from visualgen.compare import memory, rounds
from visualgen.compare.process import SideProcess, SideWorker
from visualgen.compare.report import CompareReport, SideRecord, choose_winner, format_psnr
from visualgen.compare.sides import parse_side
from visualgen.errors import GenerationError, OutOfMemoryError, WorkerLostError
from visualgen.execution.devices import Device
from visualgen.execution.memory import plan_for_memory
from visualgen.media.compare import psnr
from visualgen.media.formats import decode
from visualgen.models.cosmos3.transformer import Cosmos3Transformer
from visualgen.request.resolve import resolve

PROMPT = "a red car by day"
SMALL = ["--prompt", PROMPT, "--size", "48x32"]
STILL = [*SMALL, "--num_frames", "1"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def files(self, tag):
        return [base64.b64decode(each["src"].partition(",")[2]) for name, each in self.tags if name == tag]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("fp8.yaml").write_text("quant_config: {quant_algo: FP8}")


@pytest.fixture
def processes(monkeypatch):
    """Runs each side in this process, which saves seconds. `fault` may raise in place of a run."""

    class InProcess:
        events: ClassVar = []  # (what happened, the side's weight format)
        alive: ClassVar = set()
        fault = staticmethod(lambda algo: None)

        def __init__(self):
            self.worker = SideWorker()
            self.algo = None

        def call(self, method, *arguments):
            if method is SideWorker.load:
                self.algo = dict(arguments[0].args.quant_config).get("quant_algo", "plain")
                self.alive.add(self)
            if method in (SideWorker.load, SideWorker.run):
                self.events.append((method.__name__, self.algo))
            if method is SideWorker.run:
                self.fault(self.algo)
            return method(self.worker, *arguments)

        def close(self):
            self.alive.discard(self)

    monkeypatch.setattr(rounds, "SideProcess", InProcess)
    yield InProcess
    assert not InProcess.alive


def compare(*arguments):
    return CliRunner().invoke(app, ["compare", *map(str, arguments)], catch_exceptions=False)


def report_of(*arguments):
    return json.loads(compare(*arguments, "--json").stdout)


def generate(config, seed=0, **options):
    with vg.VisualGen("pocket-4step", config, **options) as engine:
        return engine.generate(PROMPT, vg.VisualGenParams(seed=seed, width=48, height=32, extra_params=IMAGE)).image[0]


def test_the_figures_and_pictures_are_those_of_each_config_on_its_own(processes):
    report = report_of("default", "fp8.yaml", *STILL, "--seed", 7, "--seeds", 2, "--repeats", 3)
    wanted = [generate(config, seed) for seed in (7, 8) for config in (QUICK, "fp8.yaml")]
    plain, fp8 = report["sides"]
    assert CompareReport.model_validate(report).format == 1
    assert [request["seed"] for request in report["requests"]] == [7, 8]
    assert plain["psnr"] == [100, 100] and fp8["psnr"] == pytest.approx([psnr(*wanted[:2]), psnr(*wanted[2:])])
    assert len(fp8["seconds"]) == 3
    assert fp8["speed_up"] == pytest.approx(median(plain["seconds"]) / median(fp8["seconds"]))
    assert fp8["kernels"]["linear"] == "emulated-fp8" and fp8["config"] == {"quant_config": {"quant_algo": "FP8"}}

    page = Page("compare.html")
    reference, other, difference = (np.array(Image.open(io.BytesIO(data))) for data in page.files("img")[:3])
    assert np.array_equal(reference, wanted[0]) and np.array_equal(other, wanted[1])
    assert np.array_equal(difference, np.minimum(8 * np.abs(reference.astype(int) - other), 255))
    (warning,) = set(fp8["warnings"]) - set(plain["warnings"])
    assert warning in page.text and report["verdict"] in page.text


def test_sides_warm_up_and_then_take_turns_and_no_prompt_is_kept(processes, monkeypatch):
    prompts_read = []
    read_prompt = Cosmos3Transformer.read_prompt
    monkeypatch.setattr(Cosmos3Transformer, "read_prompt", lambda *given: prompts_read.append(1) or read_prompt(*given))
    result = compare("default", "fp8.yaml", *STILL, "--repeats", 2)
    warm_up = [("load", "plain"), ("run", "plain"), ("load", "FP8"), ("run", "FP8")]
    assert processes.events == warm_up + [("run", algo) for algo in ("plain", "FP8", "FP8", "plain")]
    assert len(prompts_read) == 6
    assert "warning: FP8 arithmetic is emulated" in result.stdout and "3 rounds or more" in result.stdout


@pytest.mark.parametrize("flags", [[], ["--one_at_a_time"]])
def test_sides_that_do_not_fit_together_are_loaded_one_at_a_time(processes, monkeypatch, flags):
    if not flags:
        monkeypatch.setattr(memory, "free_host_memory", lambda pinned: 1.5 * memory.PROCESS_BYTES)
    loaded = []
    processes.fault = staticmethod(lambda algo: loaded.append(len(processes.alive)))
    result = compare("default", "default", *STILL, "--repeats", 1, *flags)
    assert set(loaded) == {1} and result.stdout.count("timed alone") == 2


def test_a_side_that_runs_out_of_memory_loses_no_others_results(processes):
    def fail_in_the_second_round(algo):
        if algo == "FP8" and processes.events.count(("run", "FP8")) > 2:
            raise OutOfMemoryError("out of <memory>")

    processes.fault = staticmethod(fail_in_the_second_round)
    result = compare("fp8.yaml", "default", INT8, *STILL, "--repeats", 2, "--json")
    report = json.loads(result.stdout)
    failed, plain, int8 = report["sides"]
    assert (result.exit_code, report["reference"], failed["failure"], failed["seconds"]) == (
        1,
        1,
        "out of <memory>",
        [],
    )
    assert plain["psnr"] == [100] and 20 < int8["psnr"][0] < 100 and len(int8["seconds"]) == 2
    assert "out of <memory>" in Page("compare.html").text


def test_a_side_that_lacked_memory_only_beside_the_others_is_timed_alone(processes):
    def fail_in_company(algo):
        if algo == "FP8" and len(processes.alive) > 1:
            raise WorkerLostError("killed")

    processes.fault = staticmethod(fail_in_company)
    _, fp8 = report_of("default", "fp8.yaml", *STILL, "--repeats", 1)["sides"]
    assert (fp8["failure"], fp8["interleaved"], len(fp8["seconds"])) == ("", False, 1)


def test_if_every_side_fails_the_page_says_why(processes):
    def fail(algo):
        raise GenerationError(f"NaN in {algo}")

    processes.fault = staticmethod(fail)
    result = compare("default", "fp8.yaml", *STILL)
    assert result.exit_code == 1 and "fp8.yaml failed: NaN in FP8" in result.stdout
    assert "NaN in plain" in Page("compare.html").text


def test_a_request_file_with_an_image_gives_clips_and_users_text_stays_text(processes):
    markup = '</p><script>alert("a car")</script><img src=x>{{ 7 * 7 }}'
    request = {"prompt": markup, "image": str(FIRST_FRAME), "seed": 3, "num_frames": 5, "size": "48x32"}
    Path("request.json").write_text(json.dumps(request))
    name = '"><iframe>[bold].yaml'
    Path(name).write_text(json.dumps({"model": markup}))
    report = report_of("default", name, "--prompt", "request.json", "--repeats", 1)
    assert [report["requests"][0][key] for key in ("task", "seed")] == ["image-to-video", 3]

    page = Page("compare.html")
    assert [decode(data, "mp4").shape for data in page.files("video")] == [(5, 32, 48, 3)] * 2
    assert markup in page.text and name in page.text
    tags = [tag for tag, _ in page.tags]
    assert tags.count("script") == 1 and not {"iframe", "img", "link", "a"} & set(tags)
    assert all(each["src"].startswith("data:") for _, each in page.tags if "src" in each)


def test_a_dtype_or_fast_reaches_only_its_own_side(monkeypatch):
    def stop(sides, *arguments, **keywords):
        raise SystemExit(
            [(side.service.dtype, side.service.fast, bool(side.service.args.quant_config)) for side in sides]
        )

    monkeypatch.setattr(rounds, "time_sides", stop)
    with pytest.raises(SystemExit) as stopped:
        app(["compare", "default", "fast", "fp8.yaml+bfloat16+fast", "--dtype", "float32"], standalone_mode=False)
    assert stopped.value.code == [("float32", False, False), ("float32", True, False), ("bfloat16", True, True)]


def test_a_file_may_have_a_plus_or_the_name_of_a_word():
    for name in ("a+b.yaml", "fast"):
        Path(name).touch()
    assert parse_side("a+b.yaml+fast").config == Path("a+b.yaml")
    assert (parse_side("./fast").config, parse_side("./fast").fast, parse_side("fast").config) == (
        Path("fast"),
        False,
        None,
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["default", "fp9.yaml"], "did you mean 'fp8.yaml'"),
        (["default", "fp8.yaml+fsat"], "did you mean 'fast'"),
        (["default", ""], "is not a side"),
        (["default", "float32+bfloat16"], "more than one dtype"),
        (["default", "fast", "--dtype", "half"], "^the dtype must be"),
        (["default", "typo.yaml"], "^typo.yaml: quant_confg: unknown key"),
        (["default", "ranks.yaml"], "^ranks.yaml: .*no negative pass"),
        (["default", "fast", "--size", "50x30"], "50"),
        (["default", "fast", "--seed", str(2**64 - 1), "--seeds", "2"], "^2 seeds from .* would pass the largest"),
        (["default", "fast", "--prompt", "absent.txt"], "there is no file"),
        (["default", "fast", "--prompt", "a teapot", "--blocklist", "blocklist"], "guardrail blocked"),
        (
            ["default", "fast", "--model", "pocket", "--negative_prompt", "teapot", "--blocklist", "blocklist"],
            "blocked",
        ),
        (["default", "fast", "-o", "mine.html"], "not a page from compare"),
    ],
)
def test_a_mistake_is_refused_before_anything_loads(processes, tmp_path, arguments, message):
    Path("typo.yaml").write_text("quant_confg: {}")
    Path("ranks.yaml").write_text("parallel_config: {cfg_size: 2}")
    Path("mine.html").write_text("mine")
    write_lists(tmp_path, custom=["teapot"])
    with pytest.raises(vg.VisualGenError, match=message):
        compare(*arguments)
    assert processes.events == [] and Path("mine.html").read_text() == "mine" and not Path("compare.html").exists()


@pytest.mark.parametrize("arguments", [["fp8.yaml"], ["default", "fp8.yaml", "-o", "fp8.yaml"]])
def test_wrong_use(arguments):
    assert compare(*arguments).exit_code == 2


def test_a_config_that_this_device_cannot_run_is_refused_before_anything_loads(processes, monkeypatch):
    monkeypatch.setattr("visualgen.device.probe_device", lambda device: Device("cuda", "T4", sm=75))
    with pytest.raises(vg.ConfigError, match=r"int8-attention\.yaml: .*no kernel for sm_75"):
        compare("default", INT8)
    assert processes.events == []


def test_only_a_page_of_ours_is_replaced_and_only_if_it_is_named(processes):
    Path("compare.html").write_text("mine")
    assert "Wrote compare-2.html" in compare("default", "default", *STILL, "--repeats", 1).stdout
    compare("default", "float32", *STILL, "--repeats", 1, "-o", "compare-2.html")
    assert Path("compare.html").read_text() == "mine" and "against float32" in Page("compare-2.html").text


def side(name, *seconds, interleaved=True):
    return SideRecord(
        name=name, config={}, fast=False, seconds=seconds, interleaved=interleaved, failure="" if seconds else "NaN"
    )


@pytest.mark.parametrize(
    ("sides", "winner", "why"),
    [
        ([side("a", 4, 5, 6), side("b"), side("c", 1, 2, 3)], 2, "c is the fastest: 2.50x as fast as a"),
        ([side("a", 3, 5, 6), side("b", 1, 2, 3)], None, "the spread of b overlaps that of a"),
        ([side("a", 2, 9, 9), side("b", 1, 2, 3), side("c", 4, 4, 4)], None, "overlaps that of a."),
        ([side("a", 100, 100, 100), side("b", 103, 103, 103)], None, "within 5%"),
        ([side("a", 1, 1), side("b", 9, 9)], None, "3 rounds"),
        ([side("a", 1, 1, 1), side("b")], None, "fewer than two"),
        ([side("a", 1, 1, 1), side("b", 2, 2, 2, interleaved=False)], 0, "Not all sides took turns"),
    ],
)
def test_a_winner_is_named_only_if_it_is_clear(sides, winner, why):
    found, verdict = choose_winner(sides)
    assert found == winner and why in verdict


def test_a_psnr_is_never_rounded_up():
    assert format_psnr(34.99) == "34.9 dB"


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="only Linux can start a peak afresh")
def test_a_peak_counts_memory_that_has_been_freed_but_only_once():
    memory.take_peak_memory("cpu")
    before = psutil.Process().memory_info().rss
    np.ones(200_000_000, np.uint8)
    assert memory.take_peak_memory("cpu").host > before + 150e6 > memory.take_peak_memory("cpu").host


def test_a_gpus_free_memory_decides_whether_sides_fit_together(monkeypatch):
    outline = plan_on_cpu(FIRST_FRAME.parent.parent / "super-outline")
    fp8 = plan_for_memory(vg.VisualGenArgs.from_yaml("fp8.yaml"), outline.checkpoint)
    plans = [resolve(PROMPT, vg.VisualGenParams(image_reference=vg.MediaRef(FIRST_FRAME, "path")), outline.checkpoint)]
    monkeypatch.setattr(memory, "free_host_memory", lambda pinned: 100e9)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (141e9, 141e9))
    assert memory.fit_together([fp8], plans) and not memory.fit_together([fp8, fp8], plans)


def test_a_killed_process_is_an_error_that_says_so():
    process = SideProcess()
    os.kill(process.process.pid, signal.SIGKILL)
    with pytest.raises(WorkerLostError, match="lack of memory"):
        process.call(SideWorker.close)
    process.close()


@pytest.mark.slow
def test_in_real_processes_each_side_has_its_own_memory_and_ranks_add_up():
    Path("ranks.yaml").write_text("parallel_config: {ulysses_size: 2}")
    result = run_cli("compare", "ranks.yaml", "default", "fast", *SMALL, "--num_frames", 5, "--repeats", 3, "--json")
    assert result.returncode == 0, result.stderr
    ranks, plain, fast = json.loads(result.stdout)["sides"]
    assert 1.5 * plain["peak_memory"]["host"] < ranks["peak_memory"]["host"] < 2.5 * plain["peak_memory"]["host"]
    assert plain["peak_memory"]["gpu"] is None and plain["psnr"][0] > 60
    assert (
        plain["fast_choice"] is None
        and fast["fast_choice"]["format"] == 1
        and "fast chose" in Page("compare.html").text
    )
    assert len(Page("compare.html").files("video")) == 3


@pytest.mark.slow
def test_another_family_is_compared_too(processes, family):
    model = ["--model", family("Qwen-Image"), "--size", "32x32", "--num_inference_steps", 2]
    report = report_of("float32", "bfloat16", *model, "--repeats", 1)
    assert [each["dtype"] for each in report["sides"]] == ["float32", "bfloat16"]
    assert report["requests"][0]["task"] == "text-to-image" and 10 < report["sides"][1]["psnr"][0] < 100


@pytest.mark.slow
@needs_browser
def test_in_a_browser_the_clips_move_together_and_a_phone_needs_no_sideways_scrolling(processes):
    name = "a_long_name_" * 8 + ".yaml"
    Path("fp8.yaml").rename(name)
    compare("default", name, *SMALL, "--repeats", 1)
    with open_browser(viewport={"width": 360, "height": 2000}) as browser:
        page = browser.new_page()
        page.goto(Path("compare.html").absolute().as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        first, second = page.locator("video").all()
        wait_until(
            lambda: second.evaluate("clip => clip.currentTime > 0") and not first.evaluate("clip => clip.paused")
        )
        first.evaluate("clip => { clip.pause(); clip.currentTime = 0.5 }")
        wait_until(lambda: second.evaluate("clip => clip.paused && clip.currentTime == 0.5"))
        second.evaluate("clip => clip.play()")
        wait_until(lambda: not first.evaluate("clip => clip.paused"))

        # A pause that comes just as the other clip starts its loop again, whose event is still on its way.
        pair = [first.element_handle(), second.element_handle()]
        page.evaluate("([one, two]) => { two.currentTime = 0; one.pause(); one.currentTime = 0.25 }", pair)
        wait_until(lambda: second.evaluate("clip => clip.paused && clip.currentTime == 0.25"), seconds=30)
