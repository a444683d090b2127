"""A form that sends requests to a server, stays usable while they run, and shows each as code to paste elsewhere.

In that code the user's text is quoted, so it stays text there.
"""

import contextlib
import json
import secrets
import shlex
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ipywidgets as widgets
from IPython import get_ipython

from visualgen.client.http import Client, Job, Prompt
from visualgen.client.results import Clip, Picture
from visualgen.errors import RequestError, VisualGenError
from visualgen.files import compact
from visualgen.notebook.widgets import CopyButton, FirstFrame, as_text

LARGEST_SEED = 2**53 - 1  # a browser holds no larger whole number exactly
HEALTH_SECONDS = 2  # between two looks at the server
WRAPPING = {"flex_flow": "row wrap"}
NARROW_LABEL = {"description_width": "50px"}
KEY_HEADER = '-H "Authorization: Bearer $VISUALGEN_API_KEY"'

# The reply goes to a side file, and replaces the output only once it is known to be good. Otherwise grep prints it,
# unless it is missing or binary. `false` sets the status: `exit` would close the shell that this is pasted into.
SAVE_CLIP = """\
if {curl} \\
    -o clip.part
then mv clip.part clip.mp4
else grep -sI . clip.part >&2; rm -f clip.part; false
fi
"""
SAVE_IMAGE = """\
if {curl} \\
    -o reply.part &&
    grep -o '"b64_json": *"[^"]*' reply.part | cut -d '"' -f 4 | base64 -d > image.part &&
    test -s image.part
then rm reply.part; mv image.part image.png
else grep -sI . reply.part >&2; rm -f reply.part image.part; false
fi
"""


@dataclass(frozen=True)
class FormRequest:
    """What the playground's fields ask for."""

    prompt: str
    seed: int
    still: bool  # an image, and not a clip
    first_frame: Path | None


def as_python(url: str, request: FormRequest, *, keyed: bool) -> str:
    """Write a script that saves image.png or clip.mp4. With `keyed`, it says where the key comes from."""
    arguments = [repr(request.prompt)]
    if request.first_frame:
        arguments.append(f"image={str(request.first_frame)!r}")
    arguments.append(f"seed={request.seed}")

    connect = f"client = vg.Client({url!r})"
    if keyed:
        connect += "  # it reads the key from VISUALGEN_API_KEY"
    if request.still:
        generate = f"picture = client.image({', '.join(arguments)})\npicture.save('image.png')"
    else:
        generate = f"clip = client.video({', '.join(arguments)})\nclip.save('clip.mp4')"
    return f"import visualgen as vg\n\n{connect}\n{generate}\n"


def as_curl(url: str, request: FormRequest, *, keyed: bool) -> str:
    """Write a shell command that saves image.png or clip.mp4, or else prints the server's message and fails."""
    if request.still:
        route = "images/generations"
        options = image_options(request)
        template = SAVE_IMAGE
    else:
        route = "videos/sync"
        options = clip_options(request)
        template = SAVE_CLIP
    lines = [f"curl -sS --fail-with-body {shlex.quote(f'{url}/v1/{route}')}"]
    if keyed:
        lines.append(KEY_HEADER)
    lines += options
    return template.format(curl=" \\\n    ".join(lines))


def image_options(request: FormRequest) -> list[str]:
    body = {
        "prompt": request.prompt,
        "seed": request.seed,
        "response_format": "b64_json",
        "extra_params": {"output_type": "image"},
    }
    return ["-H 'Content-Type: application/json'", f"--data-raw {shlex.quote(json.dumps(body, ensure_ascii=False))}"]


def clip_options(request: FormRequest) -> list[str]:
    # -F would read a prompt that starts with @ or < as a file's name, and cut it at a semicolon.
    options = [f"--form-string {shlex.quote(f'prompt={request.prompt}')}", f"--form-string seed={request.seed}"]
    if request.first_frame:
        path = str(request.first_frame).replace("\\", "\\\\").replace('"', '\\"')
        options.append("-F " + shlex.quote(f'image_reference=@"{path}"'))
    return options


class FormCancelledError(Exception):
    """Ends the wait for a job, once the reader has pressed Cancel or the form has closed."""


@dataclass(frozen=True)
class CellRun:
    """One run of one notebook cell. Front ends that do not name their cells leave `cell` as None."""

    cell: str | None
    run: str


def current_run() -> CellRun:
    """Identify the run that the kernel is executing now. Outside a kernel, each call counts as a new run."""
    request = getattr(get_ipython(), "parent_header", None)
    if not request:
        return CellRun(None, secrets.token_hex())
    return CellRun(request["metadata"].get("cellId"), request["header"]["msg_id"])


# Jupyter keeps every value that a cell has shown, so a form that has been replaced is never collected.
_open_forms: dict["Playground", CellRun] = {}


def close_earlier_forms(now: CellRun) -> None:
    """Close the forms that earlier runs of this cell made. Those of other cells go on."""
    for form, made in list(_open_forms.items()):
        if made.cell == now.cell and made.run != now.run:
            form.close()


def copy_button(code: widgets.Textarea, label: str) -> CopyButton:
    """Make a button that copies whatever the box holds."""
    button = CopyButton(description=label)
    widgets.dlink((code, "value"), (button, "text"))
    return button


class Playground:
    """A form for trying prompts: display it in a cell. Running the cell again closes the old form.

    `result` is the last picture or clip.
    """

    def __init__(self, client: Client, prompt: Prompt = "", *, seed: int = 0) -> None:
        if not 0 <= seed <= LARGEST_SEED:
            raise RequestError(f"the playground's seed must be from 0 to {LARGEST_SEED} (got {seed})")
        self.client = client
        self.result: Picture | Clip | None = None
        self._worker: threading.Thread | None = None
        self._cancelled = threading.Event()
        self._closed = threading.Event()
        self._make_fields(compact(prompt), seed)
        self._box = self._lay_out()

        self.generate.on_click(self._start)
        self.cancel.on_click(lambda _: self._cancelled.set())
        self.shuffle.on_click(self._shuffle)
        for field in (self.prompt, self.kind, self.seed):
            field.observe(self._refresh, "value")
        self._refresh()

        now = current_run()
        close_earlier_forms(now)
        _open_forms[self] = now
        threading.Thread(target=self._watch_server, name="playground-health", daemon=True).start()

    def wait(self) -> Picture | Clip | None:
        """Block until the request ends. The result is None if it failed or was cancelled."""
        if self._worker:
            self._worker.join()
        return self.result

    def close(self) -> None:
        """Cancel the form's job, and end its threads."""
        _open_forms.pop(self, None)
        self._closed.set()
        self._cancelled.set()
        self.generate.disabled = True
        self.notice.value = as_text("This form is closed. Run its cell again for a new one.")

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return self._box._repr_mimebundle_(**options) | {"text/plain": "The playground needs a running kernel."}

    def _make_fields(self, prompt: str, seed: int) -> None:
        """Make the form's widgets. `_lay_out` arranges them."""
        self.prompt = widgets.Textarea(prompt, description="Prompt", style=NARROW_LABEL, layout={"width": "98%"})
        self.kind = widgets.Dropdown(
            options=("Clip", "Image"), description="Make", style=NARROW_LABEL, layout={"width": "148px"}
        )
        self.seed = widgets.BoundedIntText(
            seed, max=LARGEST_SEED, description="Seed", style=NARROW_LABEL, layout={"width": "148px"}
        )
        self.shuffle = widgets.Button(description="New seed", icon="random")
        self.first_frame = FirstFrame(self._refresh)
        self.upload = self.first_frame.upload
        self.remove = self.first_frame.remove
        self.generate = widgets.Button(description="Generate", button_style="primary", icon="play")
        self.cancel = widgets.Button(description="Cancel", icon="stop", disabled=True)
        self.progress = widgets.IntProgress(layout={"width": "148px"})
        self.notice = widgets.HTML()  # about the server, where `status` is about the last request
        self.status = widgets.HTML()
        self.output = widgets.HTML()
        self.python = widgets.Textarea(rows=6, layout={"width": "98%"})
        self.curl = widgets.Textarea(rows=7, layout={"width": "98%"})

    def _lay_out(self) -> widgets.VBox:
        copy_buttons = [copy_button(self.python, "Copy as Python"), copy_button(self.curl, "Copy as curl")]
        rows = [
            self.prompt,
            widgets.HBox([self.kind, self.seed, self.shuffle], layout=WRAPPING),
            self.first_frame.box,
            widgets.HBox([self.generate, self.cancel, self.progress], layout=WRAPPING),
            self.notice,
            self.status,
            self.output,
            widgets.HBox(copy_buttons, layout=WRAPPING),
            self.python,
            self.curl,
        ]
        return widgets.VBox(rows, layout={"max_width": "600px"})

    def _request(self) -> FormRequest:
        still = self.kind.value == "Image"
        first_frame = None if still else self.first_frame.path
        return FormRequest(self.prompt.value, self.seed.value, still, first_frame)

    def _refresh(self, change: object = None) -> None:
        """Bring the code boxes up to date, and hide the first frame while it would not be used."""
        request = self._request()
        keyed = bool(self.client._transport.key)
        self.first_frame.box.layout.display = "none" if request.still else None
        self.python.value = as_python(self.client.url, request, keyed=keyed)
        self.curl.value = as_curl(self.client.url, request, keyed=keyed)

    def _shuffle(self, button: object) -> None:
        self.seed.value = secrets.randbelow(1_000_000)

    def _watch_server(self) -> None:
        """Show a notice for as long as the server does not answer, until the form is closed."""
        warning = as_text(
            f"The server at {self.client.url} is not answering: it has stopped, or is loading its model. "
            "If it has stopped, run the notebook's cells again, from the one that starts it."
        )
        notice = f'<strong role="alert" style="color: var(--jp-error-color1, #d32f2f)">{warning}</strong>'
        while not self._closed.wait(HEALTH_SECONDS):
            healthy = self.client.health()
            if not self._closed.is_set():
                self.notice.value = "" if healthy else notice

    def _start(self, button: object) -> None:
        """Send the form's request from another thread, unless one is under way."""
        if self.generate.disabled:  # a double click arrives before the browser knows
            return
        request = self._request()
        self.result = None
        self.output.value = ""
        self.progress.value = 0
        if self.upload.arriving and not request.still:
            self.status.value = "The first frame is still uploading: press Generate again when you see it"
            return
        self._cancelled.clear()
        self.generate.disabled = True
        self.cancel.disabled = request.still  # only clips are jobs
        self.status.value = "Sending"
        # The kernel must stay free, or it would not see the click on Cancel.
        self._worker = threading.Thread(target=self._run, args=(request,), name="playground-request", daemon=True)
        self._worker.start()

    def _run(self, request: FormRequest) -> None:
        """Make the picture or clip, and show it or the reason why there is none."""
        try:
            if request.still:
                self.result = self.client.image(request.prompt, seed=request.seed)
            else:
                self.result = self._make_clip(request)
            shown = self.result._repr_html_()
            if not shown:  # a format that browsers cannot play
                shown = as_text(repr(self.result))
            self.output.value = shown
            self.progress.value = 100
            self.status.value = f"Done, with seed {request.seed}"
        except FormCancelledError:
            self.progress.value = 0
            self.status.value = "Cancelled"
        except VisualGenError as error:
            self.progress.value = 0
            self.status.value = as_text(f"Error: {error}")
        finally:
            self.cancel.disabled = True
            self.generate.disabled = self._closed.is_set()

    def _make_clip(self, request: FormRequest) -> Clip:
        """Run a job, and leave nothing of it on the server."""
        job = self.client.submit(request.prompt, image=request.first_frame, seed=request.seed)
        try:
            return job.result(on_progress=self._show_progress)
        finally:
            with contextlib.suppress(VisualGenError):  # the clip, or the first error, matters more
                job.cancel()

    def _show_progress(self, job: Job) -> None:
        if self._cancelled.is_set():
            job.cancel()  # if this fails, the form must not say "Cancelled"
            raise FormCancelledError
        self.progress.value = job.progress or 0
        if self.notice.value:  # a job outlives a dropped connection, and the restart of a server with --storage
            self.status.value = "Waiting for the server to come back. Cancel gives up"
        elif job.status == "queued":
            self.status.value = "Queued"
        elif job.progress:
            self.status.value = f"Generating: {job.progress}%"
        else:
            self.status.value = "Generating"
