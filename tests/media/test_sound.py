"""Sound and actions in files, and encoding from frames that are not in memory."""

import io
import tracemalloc

import av
import numpy as np
import pytest
import safetensors

import visualgen as vg
from tests.media.videos import numbered, numbers_in
from visualgen.media.formats import decode, decode_extras, encode
from visualgen.media.output_check import check_output, check_sound

RATE = 48000
FRAMES = numbered(17)
TIME = np.arange(34560) / RATE  # as the model makes it: a little longer than 17 frames at 24 fps
SWEEPS = np.stack([0.5 * np.sin(2 * np.pi * (200 + 900 * TIME) * TIME), 0.3 * np.sin(9000 * TIME**2)]).astype("f4")


def with_sound(format, audio=SWEEPS, **options):
    return encode(FRAMES, format, 24, audio=audio, **{"sample_rate": RATE} | options)


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize(("format", "error"), [("mp4", 0.01), ("avi", 2e-5), ("safetensors", 0)])
def test_sound_comes_back_sample_for_sample(format, error, channels):
    data = with_sound(format, SWEEPS[:channels])
    audio, sample_rate, action = decode_extras(data, format)
    assert (audio.shape, audio.dtype, sample_rate, action) == ((channels, 34560), np.float32, RATE, None)
    assert np.abs(audio - SWEEPS[:channels]).mean() <= error  # one sample late would be 0.03
    assert np.array_equal(decode(data, format), decode(encode(FRAMES, format, 24), format))


def test_aac_starts_with_the_picture():
    data = with_sound("mp4")
    assert data.index(b"moov") < data.index(b"mdat")
    with av.open(io.BytesIO(data)) as container:
        sound = container.streams.audio[0]
        assert (sound.codec_context.name, sound.profile, sound.layout.name) == ("aac", "LC", "stereo")
        assert (sound.start_time, container.streams.video[0].start_time) == (0, 0)
        assert sound.duration * sound.time_base == pytest.approx(0.72)


@pytest.mark.parametrize("format", ["mp4", "avi", "safetensors"])
def test_the_same_sound_gives_the_same_file(format):
    assert len({with_sound(format) for _ in range(8)}) == 1


@pytest.mark.parametrize("format", ["mp4", "avi", "safetensors"])
def test_a_file_without_sound_has_none(format):
    assert decode_extras(encode(FRAMES, format, 24), format) == (None, None, None)


def test_tensors_have_upstreams_names(tmp_path):
    action = np.random.default_rng(0).normal(size=(9, 16)).T
    data = with_sound("safetensors", np.asfortranarray(SWEEPS), action=action)
    (tmp_path / "reply").write_bytes(data)
    with safetensors.safe_open(tmp_path / "reply", "np") as file:
        assert set(file.keys()) == {"video", "frame_rate", "audio", "audio_sample_rate", "action"}
        assert file.metadata() == {"frame_rate": "24", "audio_sample_rate": "48000"}
        assert file.get_tensor("audio_sample_rate").shape == ()
        assert np.array_equal(file.get_tensor("audio"), SWEEPS)
    assert np.array_equal(decode_extras(data, "safetensors").action, action.astype(np.float32))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: with_sound("mp4", SWEEPS.T), r"got float32 \(34560, 2\)"),
        (lambda: with_sound("avi", SWEEPS.astype(np.int16)), "must be float"),
        (lambda: with_sound("mp4", sample_rate=None), "needs a positive sample rate"),
        (lambda: with_sound("safetensors", sample_rate=None), "needs a positive sample rate"),
        (lambda: with_sound("mp4", sample_rate=12345), "cannot hold sound at 12345 Hz"),
        (lambda: decode_extras(b"junk", "mp4"), "could not be decoded"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(vg.RequestError, match=message):
        call()


def test_silence_and_clipping_are_flagged():
    assert list(check_sound(SWEEPS)) == list(check_sound(SWEEPS / 100)) == []
    assert dict(check_sound(SWEEPS / 1000)) == {"silent": "the sound is silent"}
    assert list(check_sound(np.c_[np.zeros((2, 600_000)), np.ones((2, 50))])) == []
    half_clipped = (2**0.5 * np.sin(1000 * TIME)).clip(-1, 1)[None]
    assert "50% of its samples" in dict(check_sound(half_clipped))["clipped"]


class FramesOnDemand:
    """Makes each frame as it is asked for, as a long clip's are read from disk."""

    def __init__(self, count):
        self.shape = (count, *FRAMES.shape[1:])

    def __len__(self):
        return self.shape[0]

    def __getitem__(self, number):
        return FRAMES[range(len(self))[number] % 17].copy()

    def __iter__(self):
        return (self[number] for number in range(len(self)))


@pytest.mark.parametrize("format", ["mp4", "avi", "safetensors"])
def test_frames_on_demand_give_the_same_file(format):
    assert encode(FramesOnDemand(17), format, 24) == encode(FRAMES, format, 24)


def test_a_long_clip_is_checked_and_encoded_without_being_in_memory(tmp_path):
    frames = FramesOnDemand(600)
    np.save(tmp_path / "sound.npy", np.tile(SWEEPS.T, (35, 1)))
    audio = np.load(tmp_path / "sound.npy", mmap_mode="r").T
    tracemalloc.start()
    flags = [*check_output(frames), *check_sound(audio)]
    data = encode(frames, "mp4", 24, audio=audio, sample_rate=RATE)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert flags == [] and peak < 2 * len(data) + audio.nbytes / 8 < audio.nbytes / 2
    assert numbers_in(decode(data, "mp4")) == [number % 17 for number in range(600)]
    with av.open(io.BytesIO(data)) as container:
        times = [float(packet.dts * packet.time_base) for packet in sorted_by_place(container)]
    assert (np.maximum.accumulate(times) - times).max() < 1  # interleaved, so it plays while it downloads


def sorted_by_place(container):
    return sorted((packet for packet in container.demux() if packet.size), key=lambda packet: packet.pos)
