"""A form that sends requests to a server, and stays usable while they run."""

import html
import secrets
import threading
from typing import Any

import ipywidgets as widgets

from visualgen.client import Client
from visualgen.client.jobs import Job
from visualgen.client.results import Clip, Picture
from visualgen.errors import VisualGenError
from visualgen.notebook.snippets import as_curl, as_python

LARGEST_SEED = 2**53 - 1  # a browser holds no larger whole number exactly


class CancelledError(Exception):
    pass


def as_text(text: str) -> str:
    return f'<div style="white-space: pre-wrap; line-height: 1.4">{html.escape(text)}</div>'


class Playground:
    """Display it in a cell. `result` is the last picture or clip."""

    def __init__(self, client: Client, prompt: str = "") -> None:
        self.client = client
        self.result: Picture | Clip | None = None
        self._worker: threading.Thread | None = None
        self._cancelled = threading.Event()

        self.prompt = widgets.Textarea(prompt, description="Prompt", layout={"width": "600px", "height": "60px"})
        self.kind = widgets.Dropdown(options=("Clip", "Image"), description="Make", layout={"width": "180px"})
        self.seed = widgets.BoundedIntText(0, max=LARGEST_SEED, description="Seed", layout={"width": "210px"})
        self.upload = widgets.FileUpload(accept="image/*", description="First frame")
        self.remove = widgets.Button(description="No first frame", layout={"width": "auto", "max_width": "300px"})
        self.shuffle = widgets.Button(description="New seed", icon="random")
        self.generate = widgets.Button(description="Generate", button_style="primary", icon="play")
        self.cancel = widgets.Button(description="Cancel", icon="stop", disabled=True)
        self.progress = widgets.IntProgress(layout={"width": "200px"})
        self.status, self.output = widgets.HTML(), widgets.HTML()
        self.python, self.curl = (widgets.Textarea(layout={"width": "98%", "height": "110px"}) for _ in range(2))
        code = widgets.Tab(
            [self.python, self.curl], titles=("Copy as Python", "Copy as curl"), layout={"width": "604px"}
        )
        indent = {"margin": "0 0 0 88px"}
        self._box = widgets.VBox(
            [
                self.prompt,
                widgets.HBox([self.kind, self.seed, self.shuffle]),
                widgets.HBox([self.upload, self.remove], layout=indent),
                widgets.HBox([self.generate, self.cancel, self.progress], layout=indent),
                widgets.VBox([self.status, self.output], layout=indent),
                code,
            ]
        )

        self.generate.on_click(self._start)
        self.cancel.on_click(lambda _: self._cancelled.set())
        self.remove.on_click(lambda _: setattr(self.upload, "value", ()))
        self.shuffle.on_click(lambda _: setattr(self.seed, "value", secrets.randbelow(1_000_000)))
        for field in (self.prompt, self.kind, self.seed, self.upload):
            field.observe(self._refresh, "value")
        self._refresh()

    def wait(self) -> Picture | Clip | None:
        """Block until the request ends. The result is None if it failed or was cancelled."""
        if self._worker:
            self._worker.join()
        return self.result

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return self._box._repr_mimebundle_(**options) | {"text/plain": "The playground needs a running kernel."}

    def _first_frame(self) -> Any:
        return self.upload.value[0] if self.upload.value and self.kind.value == "Clip" else None

    def _refresh(self, change: object = None) -> None:
        still, frame = self.kind.value == "Image", self._first_frame()
        self.upload.disabled, self.remove.disabled = still, frame is None
        self.remove.description = f"Remove {frame['name']}" if frame else "No first frame"
        request = (self.client.url, self.prompt.value, frame and frame["name"], {"seed": self.seed.value})
        self.python.value = as_python(*request, still=still)
        self.curl.value = as_curl(*request, still=still, keyed=bool(self.client._transport.key))

    def _start(self, button: object) -> None:
        if self.generate.disabled:  # a double click arrives before the browser knows
            return
        still, frame = self.kind.value == "Image", self._first_frame()
        self._cancelled.clear()
        self.generate.disabled, self.cancel.disabled = True, still  # only clips are jobs
        self.result, self.output.value, self.progress.value, self.status.value = None, "", 0, "Sending"
        # The kernel must stay free, or it would not see the click on Cancel.
        request = (self.prompt.value, frame and bytes(frame["content"]), self.seed.value, still)
        self._worker = threading.Thread(target=self._run, args=request, daemon=True)
        self._worker.start()

    def _run(self, prompt: str, image: bytes | None, seed: int, still: bool) -> None:
        try:
            self.result = self.client.image(prompt, seed=seed) if still else self._make_clip(prompt, image, seed)
            self.output.value, self.progress.value = self.result._repr_html_(), 100
            self.status.value = f"Done, with seed {seed}"
        except CancelledError:
            self.progress.value, self.status.value = 0, "Cancelled"
        except VisualGenError as error:
            self.status.value = as_text(f"Error: {error}")
        finally:
            self.generate.disabled, self.cancel.disabled = False, True

    def _make_clip(self, prompt: str, image: bytes | None, seed: int) -> Clip:
        def show(job: Job) -> None:
            if self._cancelled.is_set():
                job.cancel()
                raise CancelledError
            self.progress.value = job.progress or 0
            self.status.value = (
                "Queued" if job.status == "queued" else f"Generating: {job.progress}%" if job.progress else "Generating"
            )

        return self.client.submit(prompt, image=image, seed=seed).result(on_progress=show)
