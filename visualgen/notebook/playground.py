"""A form that sends requests to a server, stays usable while they run, and shows each as code to paste elsewhere."""

import contextlib
import secrets
import threading
from dataclasses import dataclass, replace
from typing import Any

import ipywidgets as widgets
from IPython import get_ipython

from visualgen.client.chunks import LoopProgress
from visualgen.client.http import Client, Job, Prompt
from visualgen.client.results import Clip, Picture
from visualgen.client.transport import ServerFacts
from visualgen.errors import RequestError, VisualGenError
from visualgen.files import compact
from visualgen.media.images import encode_image
from visualgen.notebook.form_code import as_curl, as_python
from visualgen.notebook.form_fields import NARROW_LABEL, WRAPPING, ModeFields
from visualgen.notebook.form_requests import KINDS, FormRequest, client_call, offered_kinds
from visualgen.notebook.widgets import CopyButton, FirstFrame, SourceClip, as_text

LARGEST_SEED = 2**53 - 1  # a browser holds no larger whole number exactly
HEALTH_SECONDS = 2  # between two looks at the server
UNKNOWN_MODES = "This server does not say which modes its model has, so all are offered."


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

    It offers the modes that the server's model has. `result` is the last picture or clip.
    """

    def __init__(self, client: Client, prompt: Prompt = "", *, seed: int = 0) -> None:
        if not 0 <= seed <= LARGEST_SEED:
            raise RequestError(f"the playground's seed must be from 0 to {LARGEST_SEED} (got {seed})")
        self.client = client
        self.result: Picture | Clip | None = None
        self._last_made: Picture | Clip | None = None  # unlike `result`, it outlasts a request that fails
        self._facts: ServerFacts | None = None
        self._worker: threading.Thread | None = None
        self._cancelled = threading.Event()
        self._closed = threading.Event()
        self._has_asked = threading.Event()
        self._make_fields(compact(prompt), seed)
        self._box = self._lay_out()

        self.generate.on_click(self._start)
        self.cancel.on_click(lambda _: self._cancelled.set())
        self.shuffle.on_click(self._shuffle)
        self.reuse.on_click(self._reuse_result)
        for field in (self.prompt, self.kind, self.seed):
            field.observe(self._refresh, "value")
        self._refresh()

        now = current_run()
        close_earlier_forms(now)
        _open_forms[self] = now
        threading.Thread(target=self._watch_server, name="playground-health", daemon=True).start()
        self._has_asked.wait(HEALTH_SECONDS)  # a server that answers at once has its modes in the form's first view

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
            options=("Clip", "Image"), description="Make", style=NARROW_LABEL, layout={"width": "220px"}
        )
        self.about = widgets.HTML()
        self.seed = widgets.BoundedIntText(
            seed, max=LARGEST_SEED, description="Seed", style=NARROW_LABEL, layout={"width": "148px"}
        )
        self.shuffle = widgets.Button(description="New seed", icon="random")
        self.first_frame = FirstFrame(self._refresh)
        self.upload = self.first_frame.upload
        self.remove = self.first_frame.remove
        self.source = SourceClip(self._refresh)
        self.reuse = widgets.Button(description="Use the last result", disabled=True)
        self.settings = ModeFields(self._refresh)
        self.generate = widgets.Button(description="Generate", button_style="primary", icon="play")
        self.cancel = widgets.Button(description="Cancel", icon="stop", disabled=True)
        self.progress = widgets.IntProgress(layout={"width": "148px"})
        self.notice = widgets.HTML()  # about the server, where `status` is about the last request
        self.status = widgets.HTML()
        self.output = widgets.HTML()
        self.python = widgets.Textarea(rows=6, layout={"width": "98%"})
        self.curl = widgets.Textarea(rows=7, layout={"width": "98%"})

    def _lay_out(self) -> widgets.VBox:
        """Stack the fields, the buttons, the result and the code."""
        copy_buttons = [copy_button(self.python, "Copy as Python"), copy_button(self.curl, "Copy as curl")]
        rows = [
            self.prompt,
            widgets.HBox([self.kind, self.seed, self.shuffle], layout=WRAPPING),
            self.about,
            self.first_frame.box,
            self.source.box,
            self.reuse,
            self.settings.box,
            widgets.HBox([self.generate, self.cancel, self.progress], layout=WRAPPING),
            self.notice,
            self.status,
            self.output,
            widgets.HBox(copy_buttons, layout=WRAPPING),
            self.python,
            self.curl,
        ]
        return widgets.VBox(rows, layout={"max_width": "600px"})

    def _offer_modes(self) -> None:
        """Ask the server what its model can do, unless it has said so. If it is down, the next look tries again."""
        if self._facts is not None:
            return
        try:
            self._facts = self.client._transport.facts
        except VisualGenError:
            return
        self.settings.offer(self._facts)
        chosen = self.kind.value
        self.kind.options = offered_kinds(self._facts)
        if chosen in self.kind.options:
            self.kind.value = chosen
        self._refresh()

    def _request(self) -> FormRequest:
        """Gather the fields that the chosen kind uses. Raises RequestError if one is missing or wrong."""
        kind = KINDS[self.kind.value]
        request = FormRequest(self.prompt.value, self.seed.value, kind.method)
        if kind.takes == "picture":
            if kind.needs_input and not self.first_frame.path:
                raise RequestError("this needs a first frame: upload one, or use the last result")
            request = replace(request, first_frame=self.first_frame.path)
        if kind.takes == "clip":
            if not self.source.path:
                raise RequestError("this needs a clip: upload one, or use the last result")
            request = replace(request, source=self.source.path, source_facts=self.source.facts)
        return self.settings.fill_in(request)

    def _refresh(self, change: object = None) -> None:
        """Show the fields that the chosen kind uses, and bring the code boxes up to date."""
        kind = KINDS[self.kind.value]
        is_guess = self._facts is not None and self._facts.modes is None and kind.mode
        self.about.value = as_text(f"{kind.about} {UNKNOWN_MODES}" if is_guess else kind.about)
        self.first_frame.box.layout.display = None if kind.takes == "picture" else "none"
        self.source.box.layout.display = None if kind.takes == "clip" else "none"
        self.reuse.layout.display = None if kind.takes else "none"
        self.reuse.disabled = not isinstance(self._last_made, Clip if kind.takes == "clip" else Clip | Picture)
        self.settings.show_for(kind.method)
        try:
            request = self._request()
        except RequestError as error:
            self.python.value = self.curl.value = f"# {error}".replace("\n", " ")
            return
        keyed = bool(self.client._transport.key)
        self.python.value = as_python(self.client.url, request, keyed=keyed)
        output_type = not self.client._transport.refuses_output_type
        self.curl.value = as_curl(self.client.url, request, keyed=keyed, facts=self._facts, output_type=output_type)

    def _reuse_result(self, button: object) -> None:
        """Make the last result the input: the clip itself, or else its last frame."""
        made = self._last_made
        if isinstance(made, Clip) and KINDS[self.kind.value].takes == "clip":
            self.source.upload.choose(f"result.{made.format}", made.data)
        elif made:
            pixels = made.frames[-1] if isinstance(made, Clip) else made.pixels
            self.upload.choose("result.png", encode_image(pixels, "png"))

    def _shuffle(self, button: object) -> None:
        self.seed.value = secrets.randbelow(1_000_000)

    def _watch_server(self) -> None:
        """Show a notice for as long as the server does not answer, until the form is closed."""
        warning = as_text(
            f"The server at {self.client.url} is not answering: it has stopped, or is loading its model. "
            "If it has stopped, run the notebook's cells again, from the one that starts it."
        )
        notice = f'<strong role="alert" style="color: var(--jp-error-color1, #d32f2f)">{warning}</strong>'
        self._offer_modes()
        self._has_asked.set()
        while not self._closed.wait(HEALTH_SECONDS):
            healthy = self.client.health()
            if not self._closed.is_set():
                self.notice.value = "" if healthy else notice
            if healthy:
                self._offer_modes()

    def _start(self, button: object) -> None:
        """Send the form's request from another thread, unless one is under way."""
        if self.generate.disabled:  # a double click arrives before the browser knows
            return
        kind = KINDS[self.kind.value]
        self.result = None
        self.output.value = ""
        self.progress.value = 0
        if kind.takes == "picture" and self.upload.arriving:
            self.status.value = "The first frame is still uploading: press Generate again when you see it"
            return
        if kind.takes == "clip" and self.source.upload.arriving:
            self.status.value = "The clip is still uploading: press Generate again when you see it"
            return
        try:
            request = self._request()
        except RequestError as error:
            self.status.value = as_text(f"Error: {error}")
            return
        self._cancelled.clear()
        self.generate.disabled = True
        self.cancel.disabled = not kind.is_job
        self.status.value = "Sending"
        # The kernel must stay free, or it would not see the click on Cancel.
        self._worker = threading.Thread(target=self._run, args=(request,), name="playground-request", daemon=True)
        self._worker.start()

    def _run(self, request: FormRequest) -> None:
        """Make the picture or clip, and show it or the reason why there is none."""
        try:
            self.result = self._make(request)
            self._last_made = self.result
            self._refresh()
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

    def _make(self, request: FormRequest) -> Picture | Clip:
        """Make the call that the Python box shows, with progress if it is a job, and leave no job on the server."""
        call = client_call(request)
        jobs: dict[str, Job] = {}

        def follow(job: Job | LoopProgress) -> None:
            if isinstance(job, Job):  # for trtllm-serve, the client makes a long clip's chunks itself
                jobs[job.id] = job
            self._show_progress(job)

        try:
            if call.method == "video":
                job = self.client.submit(*call.arguments, **call.keywords)
                jobs[job.id] = job
                return job.result(on_progress=follow)
            progress = {"on_progress": follow} if call.method in ("extend", "transfer") else {}
            return getattr(self.client, call.method)(*call.arguments, **call.keywords, **progress)
        finally:
            for job in jobs.values():
                with contextlib.suppress(VisualGenError):  # the clip, or the first error, matters more
                    job.cancel()

    def _show_progress(self, job: Job | LoopProgress) -> None:
        if self._cancelled.is_set():
            if isinstance(job, Job):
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
