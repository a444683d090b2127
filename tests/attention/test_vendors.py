"""flash-attn-4 and SageAttention 2, played by stand-ins: our calls, the fall-backs, and what users are told."""

import ast
import inspect
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import visualgen as vg
from tests.attention import stand_in_vendors
from tests.attention.stand_in_vendors import PACKAGES, calls, write_package
from tests.helpers import IMAGE
from tests.kernels.oracle import draw, exact, l1
from visualgen.attention import api, attend
from visualgen.attention.dispatch import Attention, run_kernel
from visualgen.attention.self_test import self_test, verified_kernel
from visualgen.attention.sparse import AttentionContext
from visualgen.checkpoint.family import Heads
from visualgen.checkpoint.reader import open_checkpoint
from visualgen.doctor import trials
from visualgen.execution import plan
from visualgen.execution.devices import find_gpu
from visualgen.execution.fast import list_candidates
from visualgen.execution.kernels import attention_choices, choose_attention
from visualgen.execution.vendors import installed_vendors
from visualgen.kernels import vendors
from visualgen.media.compare import psnr

FA4 = {"backend": "FA4"}
HEADS = Heads(16, 4, 2)
STILL = vg.VisualGenParams(seed=0, extra_params=IMAGE)
each_vendor = pytest.mark.parametrize("name", PACKAGES)


def h100():
    return find_gpu("H100").as_device()


def find_kernel(name):
    return next((kernel for kernel in attention_choices(h100(), 128, "bfloat16") if kernel.name == name), None)


def forget_packages():
    for module in ("flash_attn", "flash_attn.cute", "sageattention"):
        sys.modules.pop(module, None)
    installed_vendors.cache_clear()
    api.verified_once.cache_clear()
    calls.clear()


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Give a function that installs a stand-in, and returns its kernel on an H100."""

    def install(name, **how):
        write_package(tmp_path, name, **how)
        monkeypatch.syspath_prepend(tmp_path)
        forget_packages()
        return find_kernel(name)

    yield install
    forget_packages()


def halves(queries=20, keys=30, dim=16, **more):
    return [x.bfloat16() for x in draw(queries, keys, dim, **more)]


@each_vendor
@pytest.mark.parametrize(
    ("queries", "options"), [(20, {}), (20, {"scale": 0.7}), (30, {"is_causal": True}), (20, {"attn_mask": None})]
)
@pytest.mark.parametrize("axes", [(0, 0), (1, 2), (2, 3)])
def test_a_call_is_float64s_in_any_layout(install, name, queries, options, axes):
    kernel = install(name)
    q, k, v = (x.transpose(*axes).contiguous().transpose(*axes) for x in halves(queries, batch=2))
    k = k + 1  # so that centring it would show in the log-sum-exp
    wanted, wanted_lse = exact(q, k, v, **options)
    out, lse = run_kernel(kernel, q, k, v, return_lse=True, **options)
    assert out.dtype == q.dtype and l1(out, wanted) < 0.003
    torch.testing.assert_close(lse, wanted_lse.float())
    assert torch.equal(run_kernel(kernel, q, k, v, **options), out)
    assert calls == [name, name]


@each_vendor
@pytest.mark.parametrize(
    ("inputs", "options", "feature"),
    [
        (halves(), {"attn_mask": torch.arange(30) % 3 > 0}, "a mask"),
        (halves(), {"is_causal": True}, "not square"),
        (halves(), {"scale": -0.2}, "not positive"),
        (draw(20, 30, 16), {}, "float32"),
        (halves(dim=12), {}, "head sizes of 12"),
        (halves(dim=160), {}, "head sizes of 160"),
        (halves(value_dim=32), {}, "head sizes of 16 and 32"),
        ([x.requires_grad_() for x in halves()], {}, "backward"),
    ],
)
def test_what_a_package_cannot_take_goes_to_sdpa_and_is_noted(install, name, inputs, options, feature):
    attention = Attention(install(name))
    out = attention.attend(AttentionContext(), *inputs, **options)
    assert l1(out.detach(), exact(*inputs, **options)[0].detach()) < 0.005
    assert not calls and feature in attention.sent_to_sdpa


def test_sage_attention_never_runs_on_a_stream_that_it_would_ignore(install, monkeypatch):
    kernels = [install(name) for name in PACKAGES]
    monkeypatch.setattr(vendors, "on_side_stream", lambda x: True)
    for kernel in kernels:
        run_kernel(kernel, *halves())
    assert calls == ["flash-attn-4"]


@each_vendor
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("import", "undefined symbol"),
        ("with_lse_in_base_2", "log-sum-exp is out by"),
        ("centring_k_in_place", "changes its inputs"),
        ("with_heads_paired_wrongly", "against dense attention"),
    ],
)
def test_a_faulty_package_fails_its_self_test_and_sdpa_runs(install, name, fault, reason):
    kernel = verified_kernel(install(name, fault=fault), HEADS, "cpu", torch.bfloat16)
    assert kernel.name == "sdpa"
    assert kernel.fallback.startswith(f"SDPA runs in place of {name}, as it failed its self-test")
    assert reason in kernel.fallback


@each_vendor
def test_a_self_test_that_sdpa_would_take_does_not_count(install, name):
    kernel = install(name)
    assert verified_kernel(kernel, HEADS, "cpu", torch.bfloat16) == kernel
    with pytest.raises(vg.ConfigError, match=r"cannot take torch\.float32"):
        self_test(kernel, HEADS, "cpu", torch.float32)


def test_sage_attention_1_is_not_taken_for_2(install, monkeypatch):
    assert install("sageattention-2", version="1.0.6") is None
    monkeypatch.setattr(trials, "probe", lambda asked: h100())
    flash, sage = trials.check_vendors(None)
    assert flash.status == "skip" and "pip install --pre flash-attn-4" in flash.text
    assert sage.status == "skip" and "1.0.6 is another kernel" in sage.text


def test_the_doctor_tests_each_package_that_is_installed(install, monkeypatch):
    install("flash-attn-4")
    install("sageattention-2", fault="import")
    assert [found.text for found in trials.check_vendors("cpu")] == ["it needs a GPU"] * 2
    monkeypatch.setattr(trials, "probe", lambda asked: h100())
    monkeypatch.setattr(
        trials, "try_attention", lambda kernel, device: str(self_test(kernel, HEADS, "cpu", torch.bfloat16))
    )
    flash, sage = trials.check_vendors(None)
    assert flash.status == "ok" and flash.text.startswith("4.0.0b43, cosine 1.0")
    assert sage.status == "FAIL" and "undefined symbol" in sage.text


def test_attend_tests_a_package_once_and_warns_if_it_cannot_use_it(install, monkeypatch):
    monkeypatch.setattr(api, "probe_device", lambda device: h100())
    with pytest.warns(RuntimeWarning, match="not installed"):
        attend(*halves(), FA4)
    install("flash-attn-4")
    attend(*halves(), FA4)
    calls.clear()
    assert l1(attend(*halves(), FA4), exact(*halves())[0]) < 0.003 and calls == ["flash-attn-4"]
    with pytest.warns(RuntimeWarning, match="16-bit floats, not float32"):
        attend(*draw(20, 30, 16), FA4)


@pytest.mark.parametrize("fault", [None, "import"])
def test_a_model_starts_and_its_receipt_says_what_ran(install, monkeypatch, student, fault):
    install("flash-attn-4", fault=fault)
    monkeypatch.setattr(
        plan, "choose_attention", lambda config, cpu, *more, **named: choose_attention(config, h100(), *more, **named)
    )
    config = {"attention_config": FA4, "compilation_config": {"skip_warmup": True}}
    with vg.VisualGen("pocket-4step", config, dtype="bfloat16") as engine:
        calls.clear()
        got = engine.generate("a red car by day", STILL)
    warnings = [warning for warning in got.receipt["warnings"] if "flash-attn-4" in warning]
    assert psnr(got.image, student.generate("a red car by day", STILL).image) > 25
    if fault:
        assert got.receipt["kernels"]["attention"] == "sdpa" and "undefined symbol" in warnings[0] and not calls
    else:
        assert got.receipt["kernels"]["attention"] == "flash-attn-4" and not warnings and calls


def test_the_receipt_warns_of_calls_that_went_to_sdpa(install, monkeypatch):
    install("sageattention-2")
    monkeypatch.setattr(plan, "choose_attention", lambda *arguments, **named: find_kernel("sageattention-2"))
    with vg.VisualGen("pocket-4step", {"compilation_config": {"skip_warmup": True}}, dtype="bfloat16") as engine:
        monkeypatch.setattr(vendors, "on_side_stream", lambda x: True)
        warnings = engine.generate("a red car by day", STILL).receipt["warnings"]
    assert "sageattention-2 cannot take a CUDA graph or stream, so SDPA ran such calls" in warnings


@pytest.mark.parametrize("graphs", [False, True])
def test_fast_times_both_packages_but_not_sage_attention_beside_cuda_graphs(install, family, graphs):
    for name in PACKAGES:
        install(name)
    args = vg.VisualGenArgs.from_dict({"cuda_graph_config": {"enable": graphs}})
    candidates = list_candidates(args, open_checkpoint(family("FLUX.1-dev")), h100(), "bfloat16", dtype_is_given=False)
    timed = [name for name in candidates.names()["attention"] if name in PACKAGES]
    assert timed == (["flash-attn-4"] if graphs else ["flash-attn-4", "sageattention-2"])


def real_flash_attn_func(source, forward):
    """Take the wheel's public function and its autograd wrapper out of a module that would import CUDA."""
    wanted = ("flash_attn_func", "FlashAttnFunc", "_validate_gather_bwd_kwargs")
    parts = [ast.unparse(node) for node in ast.parse(source).body if getattr(node, "name", "") in wanted]
    namespace = {"torch": torch, "_flash_attn_fwd": forward}
    exec("\n".join(["from __future__ import annotations", *parts]), namespace)
    return namespace["flash_attn_func"]


@pytest.mark.slow
def test_our_call_binds_to_the_real_flash_attn_4(install, tmp_path, monkeypatch):
    wheel = tmp_path / "wheel"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", wheel]
    subprocess.run([*pip, f"flash-attn-4=={PACKAGES['flash-attn-4'][1]}"], check=True)

    def forward(q, k, v, *, softmax_scale, causal, return_lse, **others):
        options = {"softmax_scale": softmax_scale, "causal": causal, "return_lse": return_lse}
        return *stand_in_vendors.flash_attn_func(q, k, v, **options), None, None, None

    def defaults(function):
        return [(each.name, each.default) for each in inspect.signature(function).parameters.values()]

    real = real_flash_attn_func((wheel / "flash_attn/cute/interface.py").read_text(), forward)
    assert defaults(real) == defaults(stand_in_vendors.flash_attn_func)
    assert "flash_attn_func" in (wheel / "flash_attn/cute/__init__.py").read_text()

    kernel = install("flash-attn-4")
    monkeypatch.setitem(sys.modules, "flash_attn.cute", SimpleNamespace(flash_attn_func=real))
    assert verified_kernel(kernel, HEADS, "cpu", torch.bfloat16) == kernel
    options = {"is_causal": True, "scale": 0.7}
    assert l1(run_kernel(kernel, *halves(30), **options), exact(*halves(30), **options)[0]) < 0.003
