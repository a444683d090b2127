"""Whatever the README, the docs and the notebooks' prose tell a reader to type, open or follow is there."""

import ast
import re
import runpy
from collections import defaultdict
from functools import cache
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

import visualgen as vg
from tests import shell
from tests.helpers import ROOT
from tests.pages import PAGES, parse_page, read_page
from visualgen.config.quantization import READ
from visualgen.execution.rules import refuse_unsupported
from visualgen.files import parse_yaml

SOURCES = sorted((ROOT / "visualgen").rglob("*.py"))
OUR_PATH = (
    r"(?<![\w/.-])(?:\.\./)*(?:\.ci|\.github|assets|benchmarks|configs|cookbooks|docs|site|tests|visualgen)/[\w./*-]*"
)
INDEX = ROOT / "docs/README.md"
MANUAL = sorted(set((ROOT / "docs").rglob("*.md")) - {INDEX})
FIGURE = re.compile(r"(?<![\w.,])(\d[\d,]*(?:\.\d+)?)\s?(GB|MB|dB|ms|s|x|%)(?!\w)")
EQUAL_BY_CHANCE = {"1.15 x"}  # different measurements that came out the same
OTHERS_FLAGS = {"shutdown_timeout", "nproc_per_node", "nnodes", "node_rank", "rdzv_endpoint"}  # torchrun's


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
    paths = [path.rstrip(".") for path in re.findall(OUR_PATH, code) if "/outputs/" not in path]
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


def test_a_folder_that_init_made_has_the_clones_files():
    script = "cd book && visualgen check configs/quick-start.yaml"
    assert list(shell.script_problems(script)) == ["there is no configs/quick-start.yaml"]
    assert list(shell.script_problems(f"visualgen init book && {script}")) == []


def test_the_readme_says_how_a_fresh_shell_finds_the_commands():
    assert ".venv/bin/activate" in (ROOT / "README.md").read_text()


def test_the_readme_leads_to_the_cookbook_and_to_each_group_of_the_index():
    groups = {f"docs/README.md#{group}" for group in ("guides", "reference", "internals")}
    assert {"cookbooks/README.md", *groups} <= set(read_page(ROOT / "README.md").links)


def test_every_page_has_one_line_in_the_index_under_its_group():
    listed = []
    for section in INDEX.read_text().split("\n## ")[1:]:
        group = section.partition("\n")[0].lower()
        for link in re.findall(r"^- \[.+?\]\((.+?)\): \w", section, re.MULTILINE):
            listed.append(INDEX.parent / link)
            assert listed[-1].parent.name == group, link
    assert sorted(listed) == MANUAL


def opening_problems(text):
    """A page says what it is for, and shows an example, before its first table or section."""
    tokens = MarkdownIt().enable("table").parse(text)
    parts = [token.type for token in tokens if token.level == 0 and token.nesting >= 0 and token.type != "html_block"]
    if parts[:2] != ["heading_open", "paragraph_open"]:
        yield "it does not open with a title and a paragraph"
    landmarks = [part for part in parts[1:] if part in ("fence", "table_open", "heading_open")]
    if landmarks[:1] != ["fence"]:
        yield "it has no example before its first table or section"


@pytest.mark.parametrize("path", MANUAL, ids=lambda path: path.name)
def test_a_page_opens_with_its_purpose_and_an_example(path):
    assert list(opening_problems(path.read_text())) == []


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("# A\n\n```bash\nmake\n```\n\nWhy.", "a title and a paragraph"),
        ("# A\n\nWhy.\n\n| a |\n|---|\n| b |\n\n```bash\nmake\n```", "no example"),
        ("# A\n\nWhy.\n\n## B\n\n```bash\nmake\n```", "no example"),
    ],
)
def test_a_poor_opening_would_be_found(text, problem):
    (found,) = opening_problems(text)
    assert problem in found


def figures_in(text):
    """Each number with a unit and three digits that count. Rounder ones, such as 80 GB or 1.9x, recur by chance."""
    found = FIGURE.findall(text)
    return {f"{number} {unit}" for number, unit in found if len(re.sub(r"\D", "", number).strip("0")) >= 3}


def test_figures_are_told_from_sizes_and_round_numbers():
    text = "129\nGB on an 80 GB card: 2.33x, 1.9x or 96.5%, at 1280x720 for 189 steps and 1,800 s"
    assert figures_in(text) == {"129 GB", "2.33 x", "96.5 %"}


def test_a_figure_is_stated_in_one_place():
    places = defaultdict(list)
    for path in [*PAGES, *(ROOT / "configs").glob("*.yaml")]:
        if path != ROOT / "README.md":
            for figure in figures_in(path.read_text()):
                places[figure].append(str(path.relative_to(ROOT)))
    repeated = {figure: paths for figure, paths in places.items() if paths[1:] and figure not in EQUAL_BY_CHANCE}
    assert places and not repeated, "state each beside its method, and link to it from elsewhere"


def test_each_headline_figure_is_on_the_page_that_it_links_to():
    rows = re.findall(r"^\| \[.+?\]\((docs/[^#)]+).*\| (.+) \|$", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert rows
    for page, headline in rows:
        stated = [float(number.replace(",", "")) for number in re.findall(r"\d[\d,]*\.?\d*", (ROOT / page).read_text())]
        for number, _ in FIGURE.findall(headline):
            decimals = len(number.partition(".")[2])  # the README may round
            assert float(number.replace(",", "")) in {round(each, decimals) for each in stated}, (page, number)


def python_examples(path):
    return [text for text, language in read_page(path).blocks if language == "python"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "path",
    [path for path in MANUAL if python_examples(path) and path.name != "upsample.md"],  # that one downloads a model
    ids=lambda path: path.name,
)
def test_a_pages_python_examples_run_in_a_folder_that_init_made(path, tmp_path, monkeypatch):
    shell.CLI.main(["init", str(tmp_path)], standalone_mode=False)
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in python_examples(path):
        exec(example, names)


def test_the_pages_and_files_that_the_package_and_the_configs_cite_exist():
    text = source_text() + "".join(path.read_text() for path in (ROOT / "configs").glob("*.yaml"))
    cited = re.findall(r"(?<![\w/])((?:docs|configs|cookbooks)/[\w/-]+\.\w+)(#[\w-]+)?", text)
    links = parse_page(ROOT / "README.md", " ".join(f"[a]({path}{anchor})" for path, anchor in cited))
    assert cited and not list(link_problems(links))


def defined_in(body, prefix=""):
    """The names of a module's functions, classes and constants, and as `Class.name`, those of its classes."""
    for node in body:
        if isinstance(node, ast.Assign):
            yield prefix + ast.unparse(node.targets[0])
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield prefix + node.name
            yield from defined_in(node.body, f"{node.name}." if isinstance(node, ast.ClassDef) else "")


def test_each_name_on_the_architecture_page_is_defined_in_the_file_that_it_links_to():
    page = ROOT / "docs/internals/architecture.md"
    links = re.findall(r"\[`([\w.]+)`\]\((\S+?\.py)\)", page.read_text())
    missing = [name for name, file in links if name not in defined_in(ast.parse((page.parent / file).read_text()).body)]
    assert links and not missing


def test_the_config_reference_is_current_and_leaves_no_key_out():
    page = runpy.run_path(str(ROOT / "site/config_reference.py"))["write_page"]()
    assert page == (ROOT / "docs/reference/config-keys.md").read_text(), "run python site/config_reference.py"
    schema = vg.VisualGenArgs.model_json_schema()
    for key in [*READ, *(key for model in (schema, *schema["$defs"].values()) for key in model.get("properties", ()))]:
        assert re.search(rf"^- \*\*`{key}`\*\* \(.+; .+\)\. .+\. \*.+\*$", page, re.MULTILINE), key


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
