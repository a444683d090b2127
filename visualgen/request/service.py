"""A model with its config, checked as far as can be without torch.

The server's HTTP process and the Python API both start here, so they refuse the same things.
"""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass

from visualgen.checkpoint.cosmos3 import Checkpoint, open_checkpoint
from visualgen.checkpoint.locate import BUNDLED
from visualgen.config.args import ConfigLike, VisualGenArgs, load_config
from visualgen.config.support import refuse_unbuilt
from visualgen.errors import ConfigError, RequestError
from visualgen.files import PathLike
from visualgen.hints import quote
from visualgen.request.params import VisualGenParams
from visualgen.request.plan import Plan
from visualgen.request.resolve import resolve

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Service:
    checkpoint: Checkpoint
    args: VisualGenArgs
    device: str | None  # None: CUDA if torch finds it

    def admit(self, prompt: str, params: VisualGenParams) -> Plan:
        return resolve(prompt, params, self.checkpoint)

    def notes(self) -> Iterator[str]:
        name = self.checkpoint.name
        if self.args.model not in ("", name):
            yield f"model: {quote(self.args.model)} in the config is idle, as {name} was asked for"
        if self.args.revision and not self.checkpoint.location.commit:
            yield f"revision: {quote(self.args.revision)} is idle, as {name} is not a Hub id"

    def warm_up_plans(self) -> Iterator[Plan]:
        """Each resolution at each length. As upstream, a shape that the model refuses only warns."""
        config, default = self.args.compilation_config, self.checkpoint.profile.video.shape
        resolutions = [(default.height, default.width)] if config.resolutions is None else config.resolutions
        lengths = [default.num_frames] if config.num_frames is None else config.num_frames
        steps = None if self.checkpoint.distilled else 2
        for height, width in [] if config.skip_warmup else resolutions:
            for frames in lengths:
                try:
                    if min(width, height, frames) < 1:
                        raise RequestError("sizes must be positive")
                    params = VisualGenParams(
                        width=width, height=height, num_frames=frames, num_inference_steps=steps, seed=0
                    )
                    yield resolve("warm-up", params, self.checkpoint)
                except RequestError as error:
                    reason = str(error).rpartition("\n  - ")[2]
                    log.warning("Skipping the warm-up shape [%d, %d] x %d frames: %s", height, width, frames, reason)


def open_service(model: PathLike, config: ConfigLike = None, device: str | None = None) -> Service:
    args = load_config(config)
    device = device or os.environ.get("VISUALGEN_DEVICE") or ("cpu" if model in BUNDLED else None)
    if device not in ("cpu", "cuda", None):
        raise ConfigError(f"the device must be cpu or cuda (got {quote(device)}); CUDA_VISIBLE_DEVICES picks the GPU")
    refuse_unbuilt(args, device)
    return Service(open_checkpoint(model, args.revision), args, device)
