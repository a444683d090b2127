"""How `tune` and `compare` turn a `--prompt`, which may name a request file, and their flags into requests."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from visualgen.errors import RequestError

if TYPE_CHECKING:
    from visualgen.checkpoint.reader import Checkpoint
    from visualgen.request.params import VisualGenParams
    from visualgen.request.prompt_files import PromptFile


def refuse_other_modes(extra_params: dict[str, Any], checkpoint: "Checkpoint") -> None:
    """Refuse what the measurements would leave out: they time one chunk, and compare only its frames."""
    from visualgen.request.mode_keys import MODE_KEYS, asks_for_nothing

    plain_only = "tune and compare measure only a still or a clip from text or an image"
    if checkpoint.policy:
        raise RequestError(f"{checkpoint.name} is a robot policy, and {plain_only}")
    for key in ("enable_audio", *MODE_KEYS):
        if not asks_for_nothing(key, extra_params.get(key)):
            raise RequestError(f"the request file has {key}, and {plain_only}")


def params_for(
    request: "PromptFile", flags: dict[str, Any], image: Path | None, seeds: int, checkpoint: "Checkpoint"
) -> list["VisualGenParams"]:
    """Write the request once for each seed, counting up from its own or from 0. Flags win over a file's settings."""
    from visualgen.request.params import SEED_LIMIT, MediaRef, VisualGenParams

    fields = request.under(flags)
    if flags["num_frames"] is None and request.output_type:
        output_type = request.output_type
    elif "num_frames" in fields:
        output_type = "image" if fields["num_frames"] == 1 else "video"
    else:
        output_type = "image" if checkpoint.tasks == ("text-to-image",) else "video"
    fields["extra_params"] = fields.get("extra_params", {}) | {"output_type": output_type}
    refuse_other_modes(fields["extra_params"], checkpoint)
    first_frame = request.first_frame(image)
    if first_frame:
        fields["image_reference"] = MediaRef(str(first_frame), "path")
    try:
        first_seed = VisualGenParams(**fields).seed or 0
    except ValueError as error:
        raise RequestError(str(error)) from None
    if first_seed + seeds > SEED_LIMIT:
        raise RequestError(f"{seeds} seeds from {first_seed} on would pass the largest, which is {SEED_LIMIT - 1}")
    return [VisualGenParams(**fields | {"seed": first_seed + offset}) for offset in range(seeds)]
