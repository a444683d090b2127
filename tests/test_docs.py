"""Whatever the README, the docs and the notebooks' prose tell a reader to type, open or follow is there."""

import ast
import re
import runpy
from functools import cache
from urllib.parse import unquote, urlsplit

import pytest

import visualgen as vg
from tests import shell
from tests.helpers import ROOT
from tests.pages import PAGES, parse_page, read_page
from visualgen.config.quantization import READ
from visualgen.config.support import refuse_unsupported
from visualgen.files import parse_yaml

SOURCES = sorted((ROOT / "visualgen").rglob("*.py"))
OUR_PATH = (
    r"(?<![\w/.-])(?:\.\./)*(?:\.ci|\.github|assets|benchmarks|configs|cookbooks|docs|site|tests|visualgen)/[\w./*-]*"
)
OTHERS_FLAGS = {"nproc_per_node", "nnodes", "node_rank", "rdzv_endpoint"}  # torchrun's


@cache
def source_text():
    return "".join(path.read_text() for path in [*SOURCES, ROOT / "tests/conftest.py"])


@cache
def every_flag():
    scripts = [*(ROOT / "benchmarks").glob("*.py"), *(path for path in SOURCES if path.name == "__main__.py")]
    return OTHERS_FLAGS.union(*map(shell.flags_of, shell.CLI.commands.values()), *map(shell.names_in, scripts))


def link_problems(page):
    for link in page.links:
        url = urlsplit(link)
        target = (page.path.parent / unquote(url.path)).resolve() if url.path else page.path
        if url.scheme:
            continue
        if not target.exists() or target.is_relative_to(ROOT / "outputs"):
            yield f"{link} leads nowhere"
        elif url.fragment and url.fragment not in (read_page(target) if url.path else page).anchors:
            yield f"{link}: there is no such heading"


def name_problems(code):
    paths = [path.rstrip(".") for path in re.findall(OUR_PATH, code)]
    yield from (f"there is no {path}" for path in paths if not shell.exists(path))
    yield from (f"there is no vg.{name}" for name in re.findall(r"\bvg\.(\w+)", code) if name not in vg.__all__)
    for variable in re.findall(r"\bVISUALGEN_\w+", code):
        if re.sub(r"_(T2I|I2V)$", "", variable) not in source_text():
            yield f"nothing reads {variable}"
    for file, test in re.findall(r"(tests/\S+\.py)::(\w+)", code):
        if shell.exists(file) and test not in shell.names_in(ROOT / file):
            yield f"{file} has no {test}"


def span_problems(span):
    words = span.split() or [""]
    if words[0] in shell.CLI.commands and shell.flags_in(words):
        words.insert(0, "visualgen")
    if re.match(r"--[a-z]", span):
        for flag in shell.flags_in(words):  # a flag's first words may stand for a family of flags
            if not any(f"{known}_".startswith(f"{shell.spelling(flag)}_") for known in every_flag()):
                yield f"no command has {flag}"
    yield from shell.program_problems([word.strip("[]\"'") for word in words], whole=False)
    yield from shell.pip_problems(words) if words[0] == "pip" else ()


def config_problems(text):
    try:
        refuse_unsupported(vg.VisualGenArgs.from_dict(parse_yaml(text)))
    except (ValueError, vg.ConfigError) as error:
        yield str(error)


def problems(page):
    yield from link_problems(page)
    yield from name_problems("\n".join(page.spans + [text for text, _ in page.blocks]))
    yield from shell.script_problems("".join(text for text, kind in page.blocks if kind in ("bash", "sh", "shell")))
    for span in page.spans:
        yield from span_problems(span)
    for text, language in page.blocks:
        if language in ("yaml", "yml"):
            yield from config_problems(text)
        elif not language:
            yield f"a block names no language, so it cannot be checked: {text[:40]}"


@pytest.mark.parametrize("path", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_every_command_path_link_and_config_resolves(path):
    assert not (found := list(dict.fromkeys(problems(read_page(path))))), "\n".join(found)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("[a](absent.md)", "leads nowhere"),
        ("[a](api.md#no-such-heading)", "no such heading"),
        ('<img src="absent.png">', "leads nowhere"),
        ("`configs/absent.yaml`", "there is no configs/absent.yaml"),
        ("`visualgen check --gpus H100`", "no flag --gpus"),
        ("`--allow_everything`", "no command has"),
        ("`make book`", "no target book"),
        ('`pip install ".[cuda]"`', "no extra cuda"),
        ("`vg.Server`", "no vg.Server"),
        ("`VISUALGEN_COLOUR`", "nothing reads"),
        ("`pytest tests/test_files.py::test_absent`", "has no test_absent"),
        ("```yaml\nattention_config: {backnd: CUDNN}\n```", "unknown key"),
        *(
            (f"```bash\n{command}\n```", problem)
            for command, problem in [
                ("visualgen paint", "no command paint"),
                ("visualgen generate 'a car'", "Missing option"),
                ("visualgen serve pocket \\\n  --port many", "Invalid value for '--port'"),
                ("visualgen serve pocket --visual_gen_args quick-start.yaml", "no quick-start.yaml"),
                ("cd cookbooks && visualgen check configs/quick-start.yaml", "no configs/quick-start.yaml"),
                ("trtllm-serve a/b --visual_gen_args $CONFIGS/a.yaml", "$CONFIGS is not set"),
                ("curl -F image_reference=@images/red_car.png localhost", "no images/red_car.png"),
                ("python -m visualgen.kernel", "no visualgen.kernel to run"),
                ("torchrun --nproc_per_node 2 -m visualgen.pocket pupil", "takes no pupil"),
                ("python benchmarks/upsample.py --fastest", "takes no --fastest"),
                ("ffmpeg -i a.mp4", "not a program"),
            ]
        ),
    ],
)
def test_a_mistake_would_be_found(text, problem):
    (found,) = set(problems(parse_page(ROOT / "docs/reference/new.md", text)))
    assert problem in found


def test_the_readme_says_how_a_fresh_shell_finds_the_commands():
    assert ".venv/bin/activate" in (ROOT / "README.md").read_text()


def test_every_page_is_in_the_readme():
    linked = {urlsplit(link).path for link in read_page(ROOT / "README.md").links}
    assert {str(path.relative_to(ROOT)) for path in (ROOT / "docs").rglob("*.md")} - linked == set()


def test_the_pages_and_files_that_the_package_and_the_configs_cite_exist():
    text = source_text() + "".join(path.read_text() for path in (ROOT / "configs").glob("*.yaml"))
    cited = re.findall(r"(?<![\w/])((?:docs|configs|cookbooks)/[\w/-]+\.\w+)(#[\w-]+)?", text)
    links = parse_page(ROOT / "README.md", " ".join(f"[a]({path}{anchor})" for path, anchor in cited))
    assert cited and not list(link_problems(links))


def test_the_config_reference_is_current_and_leaves_no_key_out():
    page = runpy.run_path(str(ROOT / "site/config_reference.py"))["write_page"]()
    assert page == (ROOT / "docs/reference/config-keys.md").read_text(), "run python site/config_reference.py"
    schema = vg.VisualGenArgs.model_json_schema()
    for key in [*READ, *(key for model in (schema, *schema["$defs"].values()) for key in model.get("properties", ()))]:
        assert re.search(rf"^\| `{key}` \| .+ \| .+ \| .+\. \|", page, re.MULTILINE), key


def messages_in(path):
    """Each string of a module, with ... for whatever is filled in."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.JoinedStr):
            yield "".join(part.value if isinstance(part, ast.Constant) else "..." for part in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def test_each_message_in_the_troubleshooting_page_is_one_of_ours():
    ours = (ROOT / "docs/guides/troubleshooting.md").read_text().partition("## On `trtllm-serve`")[0]
    rows = re.findall(r"^\| (?!Message)(.*?) \| ", ours, re.MULTILINE)
    messages = "\0".join(message for path in SOURCES for message in messages_in(path))
    quoted = [re.findall(r"`(.+?)`", row) for row in rows]
    assert rows and all(quoted)
    assert [message for row in quoted for message in row if message not in messages] == []
