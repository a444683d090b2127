"""The world's sound, and the decoder that learns to make it: a hum whose pitch follows speed, and a thud on landing.

The sound's latents are designed and not learnt: one token for each frame, which holds the speed and whether the
subject lands. So the checkpoint needs no encoder. A token also holds its frame's throttle and height, which are not
heard: a landing alone is too rare a signal to teach the transformer to keep time with the picture.
"""

import warnings
from typing import Any

import numpy as np
import torch
from diffusers import Cosmos3AVAEAudioTokenizer
from torch import Tensor

from visualgen.pocket.loop import Stage
from visualgen.pocket.omni.drivers import draw_world, drive_freely, join_midway
from visualgen.pocket.omni.world import FRAME_RATE, TOP_HEIGHT, Episode
from visualgen.pocket.world import FRAMES

CHANNELS = 4
SAMPLE_RATE = 12_000
SAMPLES_PER_FRAME = SAMPLE_RATE // FRAME_RATE
# A token has no phase, so the hum is mixed from pitches that fit whole cycles into a frame.
PITCHES = FRAME_RATE * np.arange(8, 17)  # in Hz, from standing still to the top speed
OVERTONES = (1.0, 0.6, 0.35)  # the strengths of a pitch and its multiples
THUD_PITCHES = (70, 155, 290, 520)
THUD_DECAY = 0.03  # seconds
LATENT_NOISE = (0.03, 0.2, 1.0, 1.0)  # in each channel. The decoder is to ignore the last two


def frame_speeds(episode: Episode) -> np.ndarray:
    """Return the speed in each frame, from 0 to 1. The first has that of the second."""
    speeds = np.abs(episode.actions[:, 0]).clip(0, 1)
    return np.concatenate([speeds[:1], speeds])


def sound_latents(episode: Episode) -> Tensor:
    """Return (CHANNELS, frames), scaled to about the noise's size."""
    speeds = frame_speeds(episode)
    lands = np.zeros_like(speeds)
    lands[episode.landings] = 1
    throttles = np.concatenate([episode.actions[:1, 0], episode.actions[:, 0]])
    channels = [3 * speeds - 1.5, 4 * lands - 0.25, throttles, episode.heights / TOP_HEIGHT]
    return torch.tensor(np.stack(channels), dtype=torch.float32)


def true_sound(episode: Episode) -> np.ndarray:
    """Return what the episode sounds like, as float32 (2, samples) at `SAMPLE_RATE`."""
    speeds = frame_speeds(episode)
    samples = np.arange(len(speeds) * SAMPLES_PER_FRAME)
    seconds = samples / SAMPLE_RATE
    speed = np.interp(samples / SAMPLES_PER_FRAME, np.arange(len(speeds)) + 0.5, speeds)
    sound = np.zeros(len(samples))
    for index, pitch in enumerate(PITCHES):
        share = (1 - np.abs(speed * (len(PITCHES) - 1) - index)).clip(0)
        if share.any():
            tone = sum(level * np.sin(2 * np.pi * n * pitch * seconds) for n, level in enumerate(OVERTONES, start=1))
            sound += (0.03 + 0.06 * speed) * share * tone
    for frame in episode.landings:
        since = (seconds - frame / FRAME_RATE).clip(0)
        sound += 0.2 * np.exp(-since / THUD_DECAY) * sum(np.sin(2 * np.pi * pitch * since) for pitch in THUD_PITCHES)
    return np.stack([sound, sound]).astype(np.float32)


def build_sound_tokenizer() -> Any:
    """Build diffusers' sound decoder at its smallest. Its last upsampling layer acts as a table of waveforms."""
    with warnings.catch_warnings():  # diffusers' business, and no user's
        warnings.filterwarnings("ignore", "`torch.nn.utils.weight_norm` is deprecated", FutureWarning)
        return Cosmos3AVAEAudioTokenizer(
            sampling_rate=SAMPLE_RATE,
            vocoder_input_dim=CHANNELS,
            dec_dim=2,
            dec_c_mults=(16, 16),
            dec_strides=(SAMPLES_PER_FRAME // 2, 2),
            encoder_enabled=False,
        )


def draw_sounds(rng: np.random.Generator, count: int) -> tuple[Tensor, Tensor]:
    """Draw latents with errors such as the transformer makes, and the true waveforms (count, 2, samples)."""
    episodes = [join_midway(draw_world(rng), drive_freely(rng, FRAMES).actions) for _ in range(count)]
    latents = torch.stack([sound_latents(episode) for episode in episodes])
    noise = torch.tensor(LATENT_NOISE)[:, None] * torch.randn_like(latents)
    return latents + noise, torch.from_numpy(np.stack([true_sound(episode) for episode in episodes]))


def train_sound(stage: Stage) -> None:
    """Train the sound decoder from random weights, on the waveform itself."""
    stage.stream(0)
    tokenizer = build_sound_tokenizer()
    tokenizer.decoder.conv2.weight_g.data *= 0.1  # it would start far too loud
    optimizer = torch.optim.AdamW(tokenizer.parameters(), 4e-3, betas=(0.9, 0.98), weight_decay=0)
    for step, rng in stage.run(tokenizer, optimizer):
        latents, waveforms = draw_sounds(rng, 4)
        loss = (tokenizer.decoder(latents) - waveforms).square().mean() / waveforms.square().mean()
        stage.descend(loss, [optimizer], stage.rate(step, cooldown=0.7))
