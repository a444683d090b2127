"""Makes the file on a running server."""

import warnings
from pathlib import Path
from typing import Any

from rich.progress import Progress

from visualgen.cli.generating.request import FinishedFile
from visualgen.client import Client
from visualgen.client.file_calls import call_for_clip
from visualgen.client.file_request import FileRequest
from visualgen.errors import RequestError
from visualgen.files import write_atomically
from visualgen.media.formats import encode
from visualgen.request.receipt import embedded_form


def generate_on_server(bar: Progress, request: FileRequest, url: str, output: Path) -> FinishedFile:
    """Have the server make the file, and write it."""
    if request.action_mode and request.format == "pt":
        raise RequestError("a server's actions come as safetensors: name an output that ends in .safetensors or .mp4")
    client = Client(url)
    task = bar.add_task("Waiting for the server", total=None)
    if request.extras["output_type"] == "image":
        picture = client.image(request.prompt, format=request.format, **request.fields)
        write_atomically(output, picture.data)
        return FinishedFile(picture.receipt)

    def show(job: Any) -> None:
        if job.chunks:
            total = job.chunks["total"]
            bar.update(task, description=f"Chunk {min(job.chunks['done'] + 1, total)} of {total}")
        if job.progress is not None:
            bar.update(task, completed=job.progress, total=100)

    with warnings.catch_warnings(action="ignore", category=UserWarning):  # the receipt has them, and they are shown
        clip = call_for_clip(client, request, show)
    if not request.action_mode:
        write_atomically(output, clip.data)
        return FinishedFile(clip.receipt)

    receipt = clip.receipt
    actions = clip.actions
    if request.space and actions is not None:
        actions = request.in_users_units(actions, request.space)
        receipt = receipt | {"units": request.space.record()}
    if clip.format == request.format == "mp4":  # a rollout too long for tensors, whose frames may not fit in memory
        data = clip.data
    else:
        note = embedded_form(receipt)
        labels = receipt.get("units")
        data = encode(clip.frames, request.format, clip._frame_rate(), note=note, action=actions, action_labels=labels)
    write_atomically(output, data)
    return FinishedFile(receipt, actions)
