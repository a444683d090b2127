"""What would stop a documented command in a fresh shell, at the repository's root, with .venv activated.

Nothing is run, as many commands need a GPU or hours. Ours are parsed by the real parser.
"""

import ast
import re
import shlex
import sys
import tomllib
from contextlib import suppress
from functools import cache
from pathlib import Path

import typer

from tests.helpers import ROOT
from visualgen.cli import app

CLI = typer.main.get_command(app)
SYSTEM = {"cd", "export", "source", ".", "curl", "git", "make", "cp", "cat", "mkdir", "printf", "sleep", "nvidia-smi"}
SYSTEM |= {"docker", "kubectl"}  # for deploying
TRTLLM_FLAGS = {"--host", "--port", "--log_level", "--visual_gen_args", "--enable_visual_gen"}
OUTPUT_FLAGS = {"-o", ">", "--output", "--out", "--report", "--receipt", "--storage", "--work", "--local-dir"}
SUFFIX = r"\.(ya?ml|json|jsonl|txt|md|csv|png|jpg|gif|mp4|py|sh|ipynb|safetensors)$"


def split_commands(text):
    for line in text.replace("\\\n", " ").splitlines():
        lexer, words = shlex.shlex(line, posix=True, punctuation_chars="&|;"), []
        lexer.whitespace_split = True
        for word in [*lexer, ";"]:
            if word.strip("&|;") or not word:
                words.append(word)
            elif words:
                yield words
                words = []


def flags_in(words):
    return [word.partition("=")[0] for word in words if re.match(r"--?[a-z]", word)]


def spelling(flag):
    return flag.lstrip("-").replace("-", "_")


def flags_of(command):
    return {"help", *(spelling(flag) for parameter in command.params for flag in parameter.opts)}


@cache
def names_in(script):
    """Its strings, functions and parameters. Importing it to ask its parser would load torch."""
    nodes = list(ast.walk(ast.parse(script.read_text())))
    names = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    names += [node.arg for node in nodes if isinstance(node, ast.arg)]
    return {"help", *map(spelling, names), *(node.name for node in nodes if isinstance(node, ast.FunctionDef))}


def visualgen_problems(words, whole):
    if not words or words[0].startswith("-") or (not whole and words[0].isupper()):
        return
    if not (command := CLI.commands.get(words[0])):
        yield f"visualgen has no command {words[0]}"
    elif unknown := [flag for flag in flags_in(words) if spelling(flag) not in flags_of(command)]:
        yield f"visualgen {words[0]} has no flag {unknown[0]}"
    elif whole and "--help" not in words:
        try:
            command.make_context(words[0], words[1:], parent=CLI.make_context("visualgen", words[:1]))
        except Exception as error:  # typer keeps its parser's error classes private
            yield f"visualgen {words[0]}: {error.format_message()}"


def python_problems(words, whole):
    """`words` follow python, or torchrun and its flags."""
    start = next((n for n, word in enumerate(words) if word == "-m" or word.endswith(".py")), None)
    if start is None or words[-1] == "-m":
        return
    name, *rest = words[start + (words[start] == "-m") :]
    if name == "visualgen":
        yield from visualgen_problems(rest, whole)
    elif (ROOT / re.split(r"[./]", name)[0]).is_dir():
        stem = name.removesuffix(".py").replace(".", "/")
        script = next((path for path in (ROOT / f"{stem}.py", ROOT / stem / "__main__.py") if path.is_file()), None)
        if not script:
            yield f"there is no {name} to run"
            return
        subcommand = [word for word in rest[:1] if word.isalpha() and word.islower()]
        yield from (f"{name} takes no {x}" for x in subcommand + flags_in(rest) if spelling(x) not in names_in(script))
    elif name not in {"pip", "pytest", *sys.stdlib_module_names} and not name.startswith(("http.", "tensorrt_llm.")):
        yield f"there is no {name} to run"


def make_problems(words):
    targets = re.findall(r"^([\w-]+):(?!=)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    yield from (
        f"make has no target {word}" for word in words if re.fullmatch(r"\w[\w-]*", word) and word not in targets
    )


def pip_problems(words):
    known = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for extras in re.findall(r"\[([\w,-]+)\]", " ".join(words)):
        yield from (f"there is no extra {extra}" for extra in extras.split(",") if extra not in known)


def program_problems(words, whole=True):
    """`whole` is false for a mention in a sentence, which may leave out arguments or hold placeholders."""
    program, *rest = words
    match program.removeprefix(".venv/bin/"):
        case "visualgen":
            yield from visualgen_problems(rest, whole)
        case "python" | "python3" | "torchrun":
            yield from python_problems(rest, whole)
        case "make":
            yield from make_problems(rest)
        case "pip":
            yield from pip_problems(rest)
        case "trtllm-serve":
            yield from (f"trtllm-serve has no flag {flag}" for flag in flags_in(rest) if flag not in TRTLLM_FLAGS)
        case name if whole and name not in SYSTEM:
            if not ((Path(sys.executable).parent / name).is_file() or (ROOT / name).is_file()):
                yield f"{program} is not a program that the install provides"


def exists(path, folder=ROOT):
    with suppress(ValueError):  # from a pattern that is only a dot
        return (folder / path).exists() or any(folder.glob(path))
    return False


def is_the_readers(path):
    """A bare name is the reader's own file, unless it is one of ours without its folder."""
    return not ("/" in path or exists(f"configs/{path}") or exists(f"assets/*/{path}"))


def file_problems(words, folder, made):
    for before, word in zip(["", *words], words, strict=False):
        path = re.sub(r"^[\w-]+=[@<]?|^@|::.*", "", word)
        if before in OUTPUT_FLAGS:
            made.add(path)
        elif any(f"{path}/".startswith(f"{output}/") for output in made) or re.search(r"^[/~]|[\s:$]", path):
            continue
        elif re.search(SUFFIX, path) and not exists(path, folder) and not is_the_readers(path):
            yield f"there is no {path}"


def script_problems(text):
    """For all of a page's shell blocks, in order: a later command may use what an earlier one has made or set."""
    folder, made, variables = ROOT, {"outputs", ".venv"}, {"HOME", "PWD", "PATH"}
    copies = set()  # the folders that `visualgen init` wrote, which have the clone's layout
    for words in split_commands(text):
        used = re.findall(r"\$\{?([A-Za-z_]\w*)", " ".join(words))
        yield from (f"${name} is not set" for name in used if name not in variables)
        command = words[words[0] == "export" :]
        while command and re.match(r"\w+=", command[0]):
            variables.add(command.pop(0).partition("=")[0])
        if command[:2] == ["visualgen", "init"]:
            copies.update(folder / name for name in command[2:3])
        if command[:1] == ["cd"]:
            folder /= command[-1]
        if folder in copies:
            folder = ROOT
        if command:
            yield from program_problems(command)
            yield from file_problems(command, folder, made)
