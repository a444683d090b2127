"""The text that the model reads in a transfer and with actions. The quoted sentences are those of its training."""

import json

from visualgen.request.modes import Actions, Transfer
from visualgen.request.prompts import Templates, looks_like_json

VIEW_POINTS = {
    "ego_view": "This video is captured from a first-person perspective looking at the scene.",
    "third_person_view": (
        "This video is captured from a third-person perspective looking towards the agent from the front."
    ),
    "wrist_view": "This video is captured from a wrist-mounted camera.",
    "concat_view": "This video contains concatenated views from multiple camera perspectives.",
}


def transfer_text(prompt: str, transfer: Transfer) -> str:
    if not transfer.emphasize:
        return prompt
    hints = ", ".join(hint.kind for hint in transfer.hints)
    return (
        f"{prompt.rstrip()} Follow the {hints} control video precisely: shape, contour, silhouette, position, and "
        f"motion of every visible structure must align with the {hints} signal at every frame."
    )


def action_text(prompt: str, actions: Actions, frame_rate: float) -> str:
    """Wrap a plain prompt in the JSON caption of one chunk, if the request names a point of view."""
    if actions.view_point is None or looks_like_json(prompt):
        return prompt
    description = prompt.strip()
    if description and not description.endswith((".", "!", "?")):
        description += "."
    width, height = actions.canvas
    chunk = Templates("video", width, height, actions.chunk_size + 1, frame_rate, duration=True, resolution=True)
    minutes, seconds = divmod(round(chunk.seconds), 60)
    caption = {
        "cinematography": {"framing": VIEW_POINTS[actions.view_point]},
        "actions": [{"time": f"0:00-{minutes}:{seconds:02d}", "description": description}],
    }
    return json.dumps(caption | chunk.json_keys())
