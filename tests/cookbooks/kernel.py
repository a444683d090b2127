"""Runs a notebook as a reader does, and keeps its kernel open so that a test can look inside."""

import json
import os
import pickle
import re
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import nbformat
import psutil
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient

from tests.helpers import ROOT

NOTEBOOKS = {path.name[:2]: path for path in sorted((ROOT / "cookbooks").glob("*.ipynb"))}
CELL_SECONDS = 600
TORCH_CACHE = re.compile(r"torchinductor_\w+")  # torch makes it as it is imported, and means it to last
NOISE = re.compile(r"\x1b|Traceback \(most recent|\w+Warning: ")


def skip_unless_it_can_run(number):
    if number == "11":  # the only one that downloads anything
        from tests.upsample.plain import fetch_small_model

        fetch_small_model()


def code_cells(document):
    return [cell for cell in document.cells if cell.cell_type == "code"]


def with_parameters(document, parameters):
    """As papermill does it: a cell of assignments follows the one tagged `parameters`."""
    (place,) = (n for n, cell in enumerate(document.cells) if "parameters" in cell.metadata.get("tags", []))
    for name in parameters:
        assert re.search(rf"^{name} = ", document.cells[place].source, re.MULTILINE), f"{name} is not a parameter"
    source = "\n".join(f"{name} = {value!r}" for name, value in parameters.items())
    document.cells.insert(place + 1, nbformat.v4.new_code_cell(source, metadata={"tags": ["injected-parameters"]}))
    return document


def pasted(document):
    """A bare notebook with the same code, and nothing else."""
    cells = [nbformat.v4.new_code_cell(cell.source) for cell in code_cells(document)]
    return nbformat.v4.new_notebook(cells=cells)


def shown_by(cell):
    return "".join(output.get("text") or output.get("data", {}).get("text/plain", "") for output in cell.outputs)


def processes_using(temporary):
    """Those that inherited this kernel's temporary folder, even if their parent has gone."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("TMPDIR") == str(temporary) and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


class Notebook:
    def __init__(self, client, folder, scratch):
        self.client = client
        self.document = client.nb
        self.folder = folder
        self.scratch = scratch

    def execute(self, cell):
        self.client.execute_cell(cell, self.document.cells.index(cell))
        assert not NOISE.search(shown_by(cell)), f"{cell.source}\n\nprinted\n\n{shown_by(cell)!r}"
        assert len(self.servers()) <= 1, f"a second server runs after\n\n{cell.source}"

    def run_all(self):
        for cell in code_cells(self.document):
            self.execute(cell)

    def run_in_reverse(self):
        for cell in reversed(code_cells(self.document)):
            self.execute(cell)

    def cell(self, piece):
        found = [cell for cell in code_cells(self.document) if piece in cell.source]
        assert len(found) == 1, f"{len(found)} cells hold {piece!r}"
        return found[0]

    def text(self, piece):
        """What the one cell whose source holds `piece` printed or showed."""
        return shown_by(self.cell(piece))

    def rerun(self, piece):
        self.execute(self.cell(piece))
        return self.text(piece)

    def run(self, code):
        """Run more code in the kernel, and return what it printed."""
        cell = nbformat.v4.new_code_cell(code)
        self.document.cells.append(cell)
        try:
            self.client.execute_cell(cell, len(self.document.cells) - 1)
        finally:
            self.document.cells.pop()
        return shown_by(cell)

    def value(self, expression):
        path = self.scratch / "value.pickle"
        self.run(f"__import__('pathlib').Path({str(path)!r}).write_bytes(__import__('pickle').dumps(({expression})))")
        return pickle.loads(path.read_bytes())

    def servers(self):
        found = []
        for process in processes_using(self.scratch / "tmp"):
            with suppress(psutil.Error):
                if "--tied_to_stdin" in process.cmdline():
                    found.append(process.pid)
        return found

    def kill(self):
        """End the kernel as running out of memory would: none of its own clean-up runs."""
        psutil.Process(self.value("__import__('os').getpid()")).kill()


def kernel_manager(python, scratch):
    """For this very Python, whatever kernels the machine has."""
    spec = {"argv": [str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}"], "language": "python"}
    (scratch / "kernels/under-test").mkdir(parents=True)
    (scratch / "kernels/under-test/kernel.json").write_text(json.dumps(spec | {"display_name": "Python"}))
    specs = KernelSpecManager(kernel_dirs=[str(scratch / "kernels")])
    return AsyncKernelManager(kernel_name="under-test", kernel_spec_manager=specs)


def check_nothing_is_left(temporary, seconds=30):
    deadline = time.monotonic() + seconds
    while processes_using(temporary) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert [process.cmdline() for process in processes_using(temporary)] == []
    assert [path.name for path in temporary.iterdir() if not TORCH_CACHE.fullmatch(path.name)] == []


@contextmanager
def open_notebook(document, tmp_path, *, folder=None, python=sys.executable, variables=None):
    """A kernel in an empty folder, unless one is given. When it has ended, no process or temporary file may be left."""
    scratch = tmp_path / "kernel"
    temporary = scratch / "tmp"
    temporary.mkdir(parents=True)
    folder = Path(folder or tmp_path / "project")
    folder.mkdir(exist_ok=True)
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "TRITON_INTERPRET")}
    environment |= {"TMPDIR": str(temporary), "IPYTHONDIR": str(scratch / "ipython")} | (variables or {})
    client = NotebookClient(document, km=kernel_manager(python, scratch), timeout=CELL_SECONDS, record_timing=False)
    client.reset_execution_trackers()
    with client.setup_kernel(cwd=str(folder), env=environment, cleanup_kc=True):
        yield Notebook(client, folder, scratch)
    check_nothing_is_left(temporary)
