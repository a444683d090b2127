"""Clips and rollouts of several chunks."""

import os
import shutil
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given
from hypothesis import strategies as st

import visualgen as vg
from tests.helpers import levels_apart
from tests.modes.oracles import as_levels, load_stock, pictures
from tests.modes.requests import DROID, EACH_MODE, IMAGE, LONG, MOVES, OTHER, PROMPT, VIDEO, request
from visualgen.engine import long_clip
from visualgen.media.formats import decode, decode_extras
from visualgen.media.hints import compute_hint
from visualgen.request.modes import Chunks
from visualgen.request.seams import crossfade, measure_seam, seam_warnings

EXTEND = {"video_reference": VIDEO, "condition_video_keep": "last", **LONG}


class Stopped(Exception):
    pass


def stop_in_chunk(number):
    def on_step(step):
        if step.chunk == number:
            raise Stopped

    return on_step


@pytest.fixture
def engine(engines):
    return engines["base"]


@pytest.fixture
def to_file(engine):
    """Make a request's safetensors and receipt, with its chunks in a folder."""

    def make(keys, folder, on_step=None):
        generation = engine._executor.generate(engine._service.admit(PROMPT, request(**keys)), on_step, folder=folder)
        data, receipt = engine._executor.encode(generation, "safetensors", embed_receipt=False)
        tensors = {name: array.tobytes() for name, array in safetensors.numpy.load(data).items()}
        return tensors, receipt | {"id": None, "created": None, "seconds": list(receipt["seconds"])}

    return make


def test_a_long_clip_is_stocks_continuation_of_each_chunks_last_frames(engine, omni):
    out = engine.generate(
        PROMPT, request(num_frames=27, use_duration_template=False, use_resolution_template=False, **EXTEND)
    )
    stock = load_stock(omni["base"], flow_shift=10.0)
    call = {"prompt": PROMPT, "negative_prompt": "blue", "width": 96, "height": 64, "num_frames": 13, "fps": 24.0}
    call |= {"add_duration_template": False, "add_resolution_template": False, "use_system_prompt": True}
    call |= {"num_inference_steps": 4, "generator": torch.Generator().manual_seed(3), "condition_video_keep": "last"}
    chunks = [stock(video=pictures(VIDEO), output_type="np", **call).video]
    for _ in range(2):
        chunks.append(stock(video=np.asarray(chunks[-1]), output_type="np", **call).video)
    wanted = as_levels(np.concatenate([chunks[0], chunks[1][5:], chunks[2][5:]]))[:27]
    assert out.video.shape == (1, 27, 64, 96, 3) and levels_apart(out.video[0], wanted) <= 1
    assert out.receipt["request"]["chunks"] == {"frames": 13, "overlap": 5, "count": 3}


def test_steps_are_counted_through_all_chunks_and_the_receipt_has_each_seam(engine):
    steps = []
    out = engine.generate(PROMPT, request(num_frames=27, **EXTEND), on_step=steps.append)
    assert [(step.number, step.chunk) for step in steps] == [(number + 1, number // 4 + 1) for number in range(12)]
    assert {(step.total, step.chunks) for step in steps} == {(12, 3)}
    changes = np.abs(np.diff(out.video[0].numpy().astype(float), axis=0)).mean(axis=(1, 2, 3))
    seams = out.receipt["seams"]
    assert [seam["frame"] for seam in seams] == [13, 21]
    assert [seam["change"] for seam in seams] == pytest.approx(changes[[12, 20]], abs=0.006)
    assert out.receipt["skipped"]["of_blocks"] == 3 * 4 * 2 * 2  # chunks, steps, branches and layers


@pytest.mark.parametrize("source", [{}, {"image_reference": IMAGE}], ids=["text", "an image"])
def test_a_long_clip_from(engine, source):
    first = engine.generate(PROMPT, request(num_frames=13, **source)).video[0]
    longer = engine.generate(PROMPT, request(num_frames=22, **source, **LONG)).video[0]
    assert len(longer) == 22 and torch.equal(longer[:13], first)


@pytest.mark.parametrize(("frame_rate", "overlap"), [(24, 5), (29.97, 1), (25, 0)])
def test_sound_lasts_as_long_as_the_clip_and_is_the_first_chunks_until_the_overlap(
    engine, frame_rate, overlap, tmp_path
):
    keys = {"enable_audio": True, "frame_rate": frame_rate}
    first = engine.generate(PROMPT, request(num_frames=13, **keys)).audio[0]
    out = engine.generate(PROMPT, request(num_frames=31, num_conditional_frames=overlap, **keys, **LONG))
    assert out.audio.shape[2] == pytest.approx(31 / frame_rate * 48000, abs=2) and out.audio_sample_rate == 48000
    before_overlap = int((13 - overlap) / frame_rate * 48000)
    assert torch.equal(out.audio[0, :, :before_overlap], first[:, :before_overlap])
    data = out.save(tmp_path / "clip.mp4").read_bytes()
    assert len(decode(data, "mp4")) == 31
    assert decode_extras(data, "mp4").audio.shape[1] == pytest.approx(out.audio.shape[2], abs=1024)
    assert torch.equal(torch.load(out.save(tmp_path / "clip.pt"))["audio"], out.audio[0])


def test_a_crossfade_keeps_the_loudness_and_has_no_step():
    tail, head = np.random.default_rng(0).normal(0, 0.1, (2, 2, 40_000)).astype(np.float32)
    mixed = crossfade(tail[:, :30_000], head)
    assert np.array_equal(mixed[:, 0], tail[:, 0]) and np.array_equal(mixed[:, 30_000:], head[:, 30_000:])
    assert mixed.reshape(2, 8, -1).std(axis=(0, 2)) == pytest.approx([0.1] * 8, rel=0.03)


def test_only_a_jump_is_warned_of():
    ramp = np.arange(0, 40, 2, dtype=np.uint8)[:, None, None, None] * np.ones((4, 4, 3), np.uint8)
    smooth = measure_seam(ramp[:10], ramp[10:], frame=10)
    jump = measure_seam(ramp[:10], ramp[10:] + 30, frame=50)
    assert (smooth.change, smooth.usual, jump.change, jump.usual) == (2, 2, 32, 2)
    assert not list(seam_warnings([smooth]))
    assert "1 of 2 seams between chunks: at frame 50" in next(seam_warnings([smooth, jump]))


@given(st.integers(1, 500), st.integers(6, 100), st.integers(0, 5))
def test_chunks_cover_the_clip_and_none_is_spare(num_frames, frames, overlap):
    chunks = Chunks.covering(num_frames, frames, overlap)
    assert chunks.start(chunks.count - 1) + frames >= num_frames
    assert chunks.count == 1 or chunks.start(chunks.count - 2) + frames < num_frames


@pytest.mark.parametrize("mode", ["long clip", "transfer", "forward dynamics"])
def test_a_stopped_run_goes_on_from_its_last_chunk_to_the_same_result(to_file, tmp_path, mode):
    _, keys = EACH_MODE[mode]
    wanted = to_file(keys, tmp_path / "alone")
    folder = tmp_path / "stopped"
    with pytest.raises(Stopped):
        to_file(keys, folder, stop_in_chunk(2))
    for path in folder.glob("*.bin"):  # as if it had been killed while it wrote
        path.write_bytes(path.read_bytes() + b"torn")
    steps = []
    assert to_file(keys, folder, steps.append) == wanted
    assert {step.chunk for step in steps} == {2}
    assert to_file(keys, folder, stop_in_chunk(2)) == wanted  # nothing is left to make


@pytest.mark.parametrize("fault", ["another seed", "another video", "frames.bin", "progress.safetensors"])
def test_chunks_that_are_damaged_or_another_requests_are_made_again(to_file, tmp_path, fault):
    keys = EXTEND | {"num_frames": 20}
    changes = {"another seed": {"seed": 4}, "another video": {"video_reference": OTHER}}.get(fault, {})
    with pytest.raises(Stopped):
        to_file(keys | changes, tmp_path / "used", stop_in_chunk(2))
    if not changes:
        path = tmp_path / "used" / fault
        path.write_bytes(path.read_bytes()[:-1])
    assert to_file(keys, tmp_path / "used") == to_file(keys, tmp_path / "fresh")


@pytest.mark.parametrize("lose", [shutil.rmtree, lambda folder: os.truncate(folder / "frames.bin", 9)])
def test_chunks_that_are_lost_in_mid_run_are_an_error_and_not_black_frames(to_file, tmp_path, lose):
    def on_step(step):
        if step.chunk == 2 and (tmp_path / "chunks").exists():
            lose(tmp_path / "chunks")

    with pytest.raises(vg.GenerationError, match=r"finished chunks were removed or changed \(frames.bin\)"):
        to_file(EXTEND, tmp_path / "chunks", on_step)


def test_a_clip_that_the_disk_cannot_hold_is_refused_before_the_first_step(engine, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=10**9))
    with pytest.raises(vg.GenerationError, match=r"need 1\.8 GB of disk .* has 1\.0 GB free"):
        engine.generate(PROMPT, request(num_frames=100_000, **EXTEND), on_step=stop_in_chunk(1))


def test_neither_the_frames_nor_the_mp4_of_a_long_clip_is_held_in_memory(engine, monkeypatch, tmp_path):
    monkeypatch.setattr(long_clip.LongClip, "mapped", lambda self, name: frames if name == "frames" else None)
    frames = torch.empty(165, 64, 96, 3, device="meta")  # which cannot be read
    plan = engine._service.admit(PROMPT, request(num_frames=165, num_inference_steps=1, guidance_scale=1, **EXTEND))
    generation = engine._executor.generate(plan)
    data, _ = engine._executor.encode(generation, "mp4", embed_receipt=False)
    tracemalloc.start()
    engine._executor.encode_to_file(generation, "mp4", False, tmp_path / "clip.mp4")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(decode(data, "mp4")) == 165 and (tmp_path / "clip.mp4").read_bytes() == data
    assert peak < min(frames.numel() / 5, len(data))


def test_a_long_clips_sound_is_the_same_from_the_disk_as_from_its_tensor(engine, tmp_path):
    generation = engine._executor.generate(engine._service.admit(PROMPT, request(**EACH_MODE["long clip"][1])))
    engine._executor.encode_to_file(generation, "mp4", False, tmp_path / "clip.mp4")
    data, _ = engine._executor.encode(generation, "mp4", embed_receipt=False)
    assert (tmp_path / "clip.mp4").read_bytes() == data and decode_extras(data, "mp4").audio.any()


def test_forward_dynamics_plays_every_action_and_says_what_it_repeated(engine):
    keys = {"image_reference": IMAGE, "action_mode": "forward_dynamics", **DROID}
    out = engine.generate(PROMPT, request(action=MOVES[:19], **keys))
    assert out.video.shape[1] == 20 and np.array_equal(out.action[0], MOVES[:19])
    assert "19 actions do not fill chunks of 8, so the last was repeated 5 times" in str(out.receipt["warnings"])
    assert np.array_equal(out.receipt["request"]["actions"]["given"], MOVES[:19])

    changed = MOVES[:19].copy()
    changed[9] *= -1
    other = engine.generate(PROMPT, request(action=changed, **keys))
    assert torch.equal(other.video[0, :9], out.video[0, :9]) and not torch.equal(
        other.video[0, 9:17], out.video[0, 9:17]
    )


def test_inverse_dynamics_reads_a_whole_clip_and_its_last_chunk_has_only_real_frames(engine, monkeypatch):
    keys = {"action_mode": "inverse_dynamics", **DROID}
    first = engine.generate(PROMPT, request(video_reference=VIDEO, **keys))
    assert "only the first 9 of the video's 21 frames were read" in str(first.receipt["warnings"])
    chunks = []
    generate_chunk = engine._executor.generate_chunk
    monkeypatch.setattr(
        engine._executor, "generate_chunk", lambda *given: chunks.append(given[1]) or generate_chunk(*given)
    )
    whole = engine.generate(PROMPT, request(video_reference=VIDEO, chunked=True, **keys))
    assert whole.action.shape == (1, 20, 10) and whole.video.shape[1] == 21
    assert torch.equal(whole.action[0, :8], first.action[0])
    assert np.array_equal([chunk.opening for chunk in chunks], [VIDEO[:9], VIDEO[8:17], VIDEO[12:]])
    assert [chunk.new_frames for chunk in chunks] == [range(9), range(1, 9), range(5, 9)]


def test_a_policy_rolls_out(engine):
    keys = {"image_reference": IMAGE, "action_mode": "policy", **DROID}
    first = engine.generate(PROMPT, request(**keys))
    longer = engine.generate(PROMPT, request(chunked=True, num_frames=15, **keys))
    assert longer.action.shape == (1, 14, 10) and torch.equal(longer.action[0, :8], first.action[0])


def test_hints_and_the_source_are_shown_left_of_the_result(engine):
    _, keys = EACH_MODE["transfer"]
    plain = engine.generate(PROMPT, request(**keys))
    wide = engine.generate(PROMPT, request(show_control_condition=True, show_input=True, **keys))
    edges = [compute_hint("edge", frame, "medium") for frame in VIDEO[:12]]
    assert np.array_equal(wide.video[0], np.concatenate([edges, OTHER[:12], VIDEO[:12], plain.video[0]], axis=2))
    assert wide.receipt["seams"] == plain.receipt["seams"]
