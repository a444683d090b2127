"""Each mode as a list of segments. This is all that the model's side knows of modes."""

import math
from dataclasses import replace
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from visualgen.models.cosmos3.segments import Segment, action_segment, sound_segment, video_segment
from visualgen.models.state import RequestState
from visualgen.request.modes import Actions


def make_targets(request: RequestState, opening: Tensor | None, config: Any) -> list[Segment]:
    """List the segments that are denoised. `opening` is the latents of the frames that the chunk starts with."""
    targets = [make_video(request, opening, config)]
    if request.plan.sound:
        targets.append(make_sound(request, config))
    if request.plan.actions:
        targets.append(make_actions(request, request.plan.actions, config))
    return targets


def follows_in_time(request: RequestState) -> bool:
    transfer = request.plan.transfer
    return transfer is not None and not transfer.share_positions


def make_hints(request: RequestState, encoded: list[Tensor]) -> tuple[Segment, ...]:
    """Make a clean video of each hint's latents."""
    videos = [video_segment(latents, request.plan.frame_rate, clean_frames=latents.shape[2]) for latents in encoded]
    return tuple(replace(video, follows=follows_in_time(request)) for video in videos)


def make_video(request: RequestState, opening: Tensor | None, config: Any) -> Segment:
    shape = request.plan.chunk_shape
    frames, rows, columns = request.execution.checkpoint.latent_grid(shape.num_frames, shape.height, shape.width)
    device = request.execution.device.type
    latents = torch.zeros(1, config.latent_channel, frames, rows, columns, dtype=torch.float32, device=device)
    video = video_segment(latents, request.plan.frame_rate)
    if opening is not None:
        for index in request.chunk.clean or range(opening.shape[2]):
            video.latents[:, :, index] = opening[:, :, index, :rows, :columns]  # without a canvas's padding
            video.noisy[:, :, index] = False
    return replace(video, follows=follows_in_time(request))


def make_sound(request: RequestState, config: Any) -> Segment:
    sound = request.execution.checkpoint.sound
    assert sound
    samples = int(request.plan.chunk_shape.num_frames / request.plan.frame_rate * sound.sample_rate)
    tokens = math.ceil(samples / sound.samples_per_token)
    return sound_segment(config.sound_dim, tokens, config.sound_latent_fps, request.execution.device.type)


def make_actions(request: RequestState, actions: Actions, config: Any) -> Segment:
    """Place each action on the frame that it leads to. A state comes before them, on the first frame."""
    rows = torch.zeros(actions.chunk_size, actions.width, dtype=torch.float32)
    given = 0
    if request.chunk.actions is not None:
        rows = torch.tensor(request.chunk.actions)
        given = len(rows)
    elif actions.state:
        rows = torch.cat([rows.new_tensor([actions.state]), rows])
        given = 1
    rows = rows.to(request.execution.device.type)
    rate = request.execution.checkpoint.frames_per_latent * actions.fps  # a video's rate counts latent frames
    return action_segment(rows, given, config.action_dim, rate, 0 if actions.state else 1, actions.domain_id)


def read_actions(latents: Tensor, actions: Actions) -> Tensor:
    """Take (steps, width) out of the finished segment, without any state or padding."""
    rows = rearrange(latents, "1 c t 1 1 -> t c")
    return rows[-actions.chunk_size :, : actions.width].cpu().contiguous()
