"""A clip's sound track, as AAC in an MP4 or as PCM in an AVI. A waveform is float (channels, samples), within -1..1."""

import math
from fractions import Fraction

import av
import numpy as np
from av.container import InputContainer, OutputContainer

from visualgen.errors import RequestError
from visualgen.media.frames import Waveform

LAYOUTS = {1: "mono", 2: "stereo"}
AAC_BITS_PER_CHANNEL = 96_000  # a second
BLOCK = 1024  # samples, as in one AAC packet


class SoundTrack:
    """Writes a waveform into a file a block at a time, so that it can keep pace with the picture."""

    def __init__(self, container: OutputContainer, codec: str, audio: Waveform, sample_rate: int | None) -> None:
        if len(audio.shape) != 2 or audio.shape[0] not in LAYOUTS or audio.dtype.kind != "f":
            raise RequestError(f"sound must be float (1 or 2 channels, samples) (got {audio.dtype} {audio.shape})")
        if not sample_rate or sample_rate < 0:
            raise RequestError(f"sound needs a positive sample rate (got {sample_rate})")
        rates = av.Codec(codec, "w").audio_rates
        if rates and sample_rate not in rates:
            choices = ", ".join(str(rate) for rate in sorted(rates))
            raise RequestError(f"an MP4 cannot hold sound at {sample_rate} Hz: use avi, or one of {choices}")
        self.container = container
        self.audio = audio
        self.sample_rate = int(sample_rate)
        self.layout = LAYOUTS[audio.shape[0]]
        self.written = 0
        stream = container.add_stream(codec, self.sample_rate, layout=self.layout)
        assert isinstance(stream, av.AudioStream)
        if codec == "aac":
            stream.bit_rate = AAC_BITS_PER_CHANNEL * audio.shape[0]
        self.stream = stream

    def write_until(self, seconds: float) -> None:
        while self.written < min(seconds * self.sample_rate, self.audio.shape[1]):
            block = np.array(self.audio[:, self.written : self.written + BLOCK], np.float32, order="C")
            frame = av.AudioFrame.from_ndarray(np.nan_to_num(block).clip(-1, 1), "fltp", self.layout)
            frame.sample_rate = self.sample_rate
            frame.time_base = Fraction(1, self.sample_rate)
            # AAC's encoder starts one block before 0, and the MP4's edit list then tells players to skip that block.
            frame.pts = self.written
            self.container.mux(self.stream.encode(frame))
            self.written += block.shape[1]

    def finish(self) -> None:
        self.write_until(math.inf)
        self.container.mux(self.stream.encode())


def read_sound_track(container: InputContainer) -> tuple[np.ndarray, int] | None:
    """Return a file's waveform as float32, and its sample rate, or None if it has no sound."""
    if not container.streams.audio:
        return None
    stream = container.streams.audio[0]
    to_float = av.AudioResampler("fltp")
    blocks = [block.to_ndarray() for frame in container.decode(stream) for block in to_float.resample(frame)]
    if not blocks:
        return None
    audio = np.concatenate(blocks, axis=1)
    if stream.codec_context.name == "aac" and stream.duration and stream.time_base:
        audio = audio[:, : round(stream.duration * stream.time_base * stream.rate)]  # the last packet is padded
    return audio.clip(-1, 1), stream.rate
