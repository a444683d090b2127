"""Hub ids, through the real huggingface_hub and a mock Hub on loopback."""

import errno
import shutil
import socket
from pathlib import Path

import diffusers
import pytest
from huggingface_hub import constants, file_download
from typer.testing import CliRunner

import visualgen as vg
from tests.checkpoint.mock_hub import REPO
from tests.helpers import IMAGE, QUICK, copy_model, run_cli
from visualgen.check.configs import check_config
from visualgen.checkpoint.reader import open_checkpoint
from visualgen.cli import app
from visualgen.execution.devices import find_gpu
from visualgen.request.demand import Demand

PLAIN = "diffusion_pytorch_model.safetensors"
WEIGHTS = {f"transformer/{PLAIN}", f"vae/{PLAIN}"}
SMALL = vg.VisualGenParams(seed=0, width=48, height=32, extra_params=IMAGE)
GATED = {"X-Error-Code": "GatedRepo"}


@pytest.fixture
def model(tmp_path):
    return copy_model("pocket-4step", tmp_path)


@pytest.fixture
def disconnect(hub, aim_at, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and not listening

        def cut(how):
            if how == "offline mode":
                monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
            elif how == "no network":
                aim_at(f"http://127.0.0.1:{closed.getsockname()[1]}")
            else:
                hub.refusal = (401, GATED)
                hub.refuses_only_files = True

        yield cut


def draw(model, **config):
    with vg.VisualGen(model, QUICK | config, device="cpu") as engine:
        return engine.generate("a red car", SMALL)


def add_variant(folder, part, variant, keep_plain=True):
    """A copy of the plain weights under a variant's name, which it returns."""
    name = f"{part}/diffusion_pytorch_model.{variant}.safetensors"
    shutil.copy(folder / part / PLAIN, folder / name)
    if not keep_plain:
        (folder / part / PLAIN).unlink()
    return name


def free_space(monkeypatch, size):
    usage = shutil.disk_usage(".")._replace(free=size)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)


def test_a_revision_is_checked_first_and_its_weights_come_from_the_same_commit(hub, model, student):
    hub.publish(vg.checkpoint_path("pocket"))
    commit = hub.publish(model, "fp8")
    checkpoint = open_checkpoint(REPO, "fp8")
    assert checkpoint.distilled and not hub.weights_sent()
    hub.publish(vg.checkpoint_path("pocket"), "fp8")  # the branch moves on
    fetched = checkpoint.location.with_weights() / "transformer" / PLAIN
    assert fetched.read_bytes() == (model / "transformer" / PLAIN).read_bytes()
    hub.branches["fp8"] = commit
    output = draw(REPO, revision="fp8")
    assert output.image.equal(student.generate("a red car", SMALL).image)
    assert output.receipt["model"] == {
        "name": REPO,
        "revision": commit,
        "fingerprint": commit,
        "distilled": True,
        "family": "Cosmos3",
    }


def test_a_replay_takes_the_originals_commit_after_the_branch_has_moved_on(hub, model, tmp_path):
    hub.publish(model)
    draw(REPO).save(tmp_path / "a.png")
    hub.publish(vg.checkpoint_path("pocket"))
    replay = ["generate", "--replay", str(tmp_path / "a.png"), "-o", str(tmp_path / "b.png"), "--device", "cpu"]
    result = CliRunner().invoke(app, replay, catch_exceptions=False)
    assert (tmp_path / "b.png").read_bytes() == (tmp_path / "a.png").read_bytes() and "differ" not in result.stderr


def test_only_the_weights_that_are_used_are_fetched(hub, model):
    add_variant(model, "transformer", "fp16")
    used = add_variant(model, "transformer", "bf16", keep_plain=False)
    add_variant(model, "vae", "fp16")
    for spare in ("vae/diffusion_pytorch_model.bin", f"transformer_ema/{PLAIN}", f"sound_tokenizer/{PLAIN}"):
        (model / spare).parent.mkdir(exist_ok=True)
        (model / spare).write_bytes(spare.encode())
    hub.publish(model)
    folder = vg.checkpoint_path(REPO)
    assert {path.relative_to(folder).as_posix() for path in folder.glob("*/diffusion*")} == {used, f"vae/{PLAIN}"}


def test_a_repository_without_weights_says_so(hub, model):
    (model / "vae" / PLAIN).unlink()
    hub.publish(model)
    with pytest.raises(vg.CheckpointError, match="no whole set of weights in vae/"):
        vg.checkpoint_path(REPO)
    assert not hub.weights_sent()


@pytest.mark.parametrize("how", ["offline mode", "no network", "logged out"])
def test_a_cache_that_diffusers_filled_runs_without_the_hub(hub, model, disconnect, student, caplog, how):
    """It lacks the files that only we read, and holds a variant where the Hub has plain weights too."""
    for part in ("transformer", "vae"):
        add_variant(model, part, "fp16")
    (model / "checkpoint.json").write_text("{}")
    hub.publish(model)
    snapshot = Path(diffusers.DiffusionPipeline.download(REPO, variant="fp16"))
    assert not (snapshot / "checkpoint.json").exists() and not (snapshot / "vae" / PLAIN).exists()
    disconnect(how)
    assert draw(REPO).image.equal(student.generate("a red car", SMALL).image)
    assert "checkpoint.json that is not in the cache" in caplog.text


def test_a_cached_variant_spares_a_download_and_its_snapshot_loads_as_a_folder(hub, model):
    for part in ("transformer", "vae"):
        add_variant(model, part, "fp16")
    hub.publish(model)
    snapshot = Path(diffusers.DiffusionPipeline.download(REPO, variant="fp16"))
    assert vg.checkpoint_path(REPO) == snapshot and not (snapshot / "vae" / PLAIN).exists()
    assert (snapshot / "vae/config.json").is_symlink() and draw(snapshot).image.equal(draw(REPO).image)


def test_a_cache_from_before_listings_were_kept(hub, model, disconnect):
    hub.publish(model)
    snapshot = vg.checkpoint_path(REPO)
    cache = shutil.copytree(constants.HF_HUB_CACHE, model.parent / "old", True, shutil.ignore_patterns("trees"))
    constants.HF_HUB_CACHE = str(cache)  # the fixture restores it
    disconnect("offline mode")
    folder = vg.checkpoint_path(REPO)
    assert folder.is_relative_to(cache) and folder.name == snapshot.name
    (folder / "vae" / PLAIN).unlink()
    with pytest.raises(vg.CheckpointError, match=r"offline mode is on .* does not hold all of it"):
        vg.checkpoint_path(REPO)


@pytest.mark.parametrize("lost", [f"vae/{PLAIN}", "text_tokenizer/tokenizer.json"])
def test_a_partial_cache_is_named_offline_and_completed_online(hub, model, disconnect, lost):
    hub.publish(model)
    folder = vg.checkpoint_path(REPO)
    (folder / lost).unlink()
    disconnect("offline mode")
    with pytest.raises(vg.CheckpointError, match=r"offline mode is on .* does not hold all of it"):
        vg.checkpoint_path(REPO)
    constants.HF_HUB_OFFLINE = False
    assert (vg.checkpoint_path(REPO) / lost).exists()


def failure(repo=REPO, revision=None):
    with pytest.raises(vg.CheckpointError) as raised:
        vg.checkpoint_path(repo, revision=revision)
    return str(raised.value)


@pytest.mark.parametrize(
    ("how", "cause"), [("offline mode", "offline mode is on"), ("no network", "the Hub cannot be reached")]
)
def test_being_offline_is_named(disconnect, how, cause):
    disconnect(how)
    message = failure()
    assert cause in message and "Nor is there a folder" in message and "gated" not in message


def test_wrong_names_are_named(hub, model, monkeypatch):
    hub.publish(model)
    vg.checkpoint_path(REPO)
    assert failure(revision="fp9").endswith("it has no revision 'fp9'")
    assert "there is no such repository" in failure("team/modle")
    monkeypatch.setenv("HF_TOKEN", "hf_good")
    assert "there is no such repository" in failure("team/modle")


@pytest.mark.parametrize(
    ("status", "headers", "token", "cause"),
    [
        (401, GATED, None, "it is gated"),
        (403, GATED, "hf_good", "it is gated"),
        (401, GATED, "hf_stale", "rejected your token"),
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "hf_stale", "rejected your token"),
        (403, {"X-Error-Message": "Not in this token's scope"}, "hf_narrow", "403 (Not in this token's scope)"),
        (503, {}, None, "busy or down"),
    ],
)
def test_a_refusal_is_named(hub, model, monkeypatch, status, headers, token, cause):
    hub.publish(model)
    hub.refusal = (status, headers)
    hub.refuses_only_files = headers == GATED
    if token:
        monkeypatch.setenv("HF_TOKEN", token)
    message = failure()
    assert cause in message and ("gated" in message) == ("gated" in cause) and str(token) not in message


@pytest.mark.filterwarnings("ignore:Not enough free disk space")
def test_a_download_that_the_disk_cannot_hold_is_not_begun(hub, model, monkeypatch):
    hub.publish(model)
    hub.publish(model, "v2")
    needed = sum((model / name).stat().st_size for name in WEIGHTS)
    free_space(monkeypatch, needed - 1)
    assert "GB more on the disk that holds" in failure() and not hub.weights_sent()
    free_space(monkeypatch, needed)
    vg.checkpoint_path(REPO)
    free_space(monkeypatch, 0)  # another revision of the same files takes no room
    assert (vg.checkpoint_path(REPO, revision="v2") / "vae" / PLAIN).exists()


def test_a_disk_that_fills_up_is_named(hub, model, monkeypatch):
    def write(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    hub.publish(model)
    open_checkpoint(REPO)
    monkeypatch.setattr(file_download, "http_get", write)
    message = failure()
    assert "is full" in message and "gated" not in message


@pytest.mark.slow
def test_check_reads_a_hub_model_without_its_weights(hub, model):
    hub.publish(model)
    assert run_cli("check", "--model", REPO).returncode == 0 and not hub.weights_sent()
    assert "there is no such repository" in run_cli("check", "--model", "team/modle").stderr


def test_a_config_whose_revision_cannot_be_opened_is_not_called_clean(hub, model, tmp_path):
    hub.publish(model)
    (config := tmp_path / "typo.yaml").write_text("revision: fp9")
    checkpoint = open_checkpoint(REPO)
    section = check_config(config, checkpoint, find_gpu("H100"), Demand(checkpoint.profile.video.shape))
    assert "it has no revision" in str(section.findings) and "command" not in section.facts.to_json()
