"""The static site and the workflows. No notebook is executed here: `make test` has done that."""

import base64
import io
import os
import re
import shutil
import subprocess
import sys
from urllib.parse import quote, unquote, urlsplit

import nbformat
import pytest
from matplotlib.figure import Figure
from nbformat.v4 import new_code_cell, new_output

from tests.browser import needs_browser, open_browser
from tests.cookbooks.kernel import NOTEBOOKS
from tests.helpers import ROOT

pytestmark = pytest.mark.slow

CLIP = '<video src="data:video/mp4;base64,AAAA" title="{}" controls></video>'
EXECUTED = ROOT / "outputs/notebooks"
PHONE = {"width": 390, "height": 844}
DESKTOP = {"width": 1280, "height": 900}
TROUBLESHOOTING = "docs/guides/troubleshooting"
DOCS = sorted(path.relative_to(ROOT).with_suffix("") for path in (ROOT / "docs").rglob("*.md"))
PAGES = [*(f"cookbooks/{path.stem}" for path in NOTEBOOKS.values()), "cookbooks/README", *map(str, DOCS)]
PRINTED_TABLE = f"recipe  {'-' * 60}  seconds\nint8    {'-' * 60}  1.5\n"

# How many lines each element's text takes.
COUNT_LINES = """elements => elements.map(element => {
  const range = document.createRange();
  range.selectNodeContents(element);
  return Math.round(range.getBoundingClientRect().height / parseFloat(getComputedStyle(element).lineHeight));
})"""


def build(source, out, *flags):
    command = [sys.executable, "-m", "sphinx", "--quiet", "--fail-on-warning", "--conf-dir", ROOT / "site", *flags]
    environment = os.environ | {"GITHUB_REPOSITORY": "owner/visualgen"}
    return subprocess.run([*command, source, out], env=environment, capture_output=True, text=True, timeout=300)


def showing(data, alt):
    return new_code_cell(
        "...", outputs=[new_output("display_data", data)], metadata={"mystnb": {"image": {"alt": alt}}}
    )


def plot(inches):
    file = io.BytesIO()
    Figure(figsize=(inches, 1)).savefig(file, dpi=200)
    return showing(
        {"image/png": base64.b64encode(file.getvalue()).decode()}, f"A plot of {inches} inches, for the test"
    )


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Built from the notebooks as `make test` executed them. The first also gets outputs of known sizes."""
    folder = tmp_path_factory.mktemp("site")
    for number, path in NOTEBOOKS.items():
        executed = EXECUTED / path.name
        notebook = nbformat.read(executed if executed.exists() else path, 4)
        if number == "01":
            clip = showing({"text/html": CLIP.format("its prompt")}, "A clip, for the test")
            printed = new_code_cell("...", outputs=[new_output("stream", name="stdout", text=PRINTED_TABLE)])
            enlarged = plot(1)
            enlarged.outputs[0].metadata = {"image/png": {"width": 300}}
            notebook.cells += [plot(7), plot(14), enlarged, clip, printed]
        nbformat.write(notebook, folder / path.name)
    result = build(ROOT, folder / "site", "--define", f"executed_notebooks={folder}")
    assert result.returncode == 0, result.stderr
    return folder / "site"


@pytest.fixture(scope="module")
def visit(site):
    """A function that opens one of the site's pages in Chromium."""
    with open_browser() as context:
        page = context.new_page()

        def open_page(name, screen=PHONE, query=""):
            page.set_viewport_size(screen)
            page.goto(f"{(site / name).as_uri()}.html{query}")
            return page

        yield open_page


def notebook_page(number):
    return f"cookbooks/{NOTEBOOKS[number].stem}"


def test_every_page_is_one_click_away_and_its_links_lead_somewhere(site):
    front = (site / "index.html").read_text()
    for name in PAGES:
        path = site / f"{name}.html"
        assert f'href="{name}.html"' in front
        for link in map(urlsplit, re.findall(r'(?:href|src)="([^"]+)"', path.read_text())):
            assert link.scheme or (path.parent / unquote(link.path)).exists(), (name, link.path)


def test_each_notebook_can_be_downloaded_as_it_is_in_the_repository(site):
    for number, path in NOTEBOOKS.items():
        page = (site / f"{notebook_page(number)}.html").read_text()
        (link,) = re.findall(r'<a [^>]*download="" href="([^"]+\.ipynb)"', page)
        assert link.endswith(f"/{path.name}") and (site / "cookbooks" / link).read_bytes() == path.read_bytes()


def test_every_picture_says_what_it_shows(site):
    assert CLIP.format("A clip, for the test") in (site / f"{notebook_page('01')}.html").read_text()
    for name in ["index", *PAGES]:
        for tag in re.findall(r"<img [^>]*>", (site / f"{name}.html").read_text()):
            alt = re.search(r'alt="([^"]*)"', tag)
            assert alt and len(alt[1].split()) >= 3, (name, tag[:100])


@needs_browser
def test_the_sidebar_numbers_the_notebooks_and_groups_the_docs(visit):
    sidebar = visit("index", DESKTOP).locator(".sidebar-tree")
    captions = sidebar.locator(".caption").all_text_contents()
    groups = dict(zip(captions, sidebar.locator(".caption + ul").all(), strict=True))
    assert list(groups) == ["Notebooks", "Manual", "Guides", "Reference", "Internals"]
    assert [title.split()[0] for title in groups["Notebooks"].locator("a").all_inner_texts()[1:]] == list(NOTEBOOKS)
    for group in ("Guides", "Reference", "Internals"):
        links = {link.get_attribute("href") for link in groups[group].locator("a").all()}
        assert links == {f"{name}.html" for name in DOCS if name.parent.name == group.lower()}


@needs_browser
@pytest.mark.parametrize("screen", [PHONE, DESKTOP], ids=["phone", "desktop"])
def test_no_page_scrolls_sideways(visit, screen):
    widths = {name: visit(name, screen).evaluate("document.documentElement.scrollWidth") for name in ["index", *PAGES]}
    assert {name: width for name, width in widths.items() if width > screen["width"]} == {}


@needs_browser
def test_on_a_phone_a_plot_fills_the_screen_or_scrolls_and_opens_at_full_size(visit):
    page = visit(notebook_page("01"))
    usual, wide = (page.get_by_alt_text(f"A plot of {inches} inches") for inches in (7, 14))
    box = usual.bounding_box()
    assert box["x"] >= 0 and box["width"] >= 378 and box["x"] + box["width"] <= 390
    assert wide.bounding_box()["width"] >= 2 * 378
    assert page.get_by_alt_text("A plot of 1 inches").bounding_box()["width"] == 300
    usual.click()
    page.wait_for_url("**/*.png")


@needs_browser
def test_on_a_phone_no_table_is_squeezed(visit):
    printed = visit(notebook_page("01")).locator(".cell_output pre").last
    assert printed.evaluate_all(COUNT_LINES) == [2]
    for name in PAGES:
        page = visit(name)
        assert max(page.locator("table:not(.stacked) td:not(.prose) p").evaluate_all(COUNT_LINES), default=1) == 1, name
        widths = page.locator("td.prose").evaluate_all("cells => cells.map(cell => cell.offsetWidth)")
        assert min(widths, default=300) >= 300, name
    rows = visit(TROUBLESHOOTING).locator("td")
    assert max(rows.evaluate_all("cells => cells.map(cell => cell.getBoundingClientRect().right)")) <= 390


@needs_browser
def test_widgets_show_their_real_state(visit):
    if not all((EXECUTED / NOTEBOOKS[number].name).exists() for number in ("04", "07")):
        pytest.skip("`make test` has not executed notebooks 04 and 07")
    checker = visit(notebook_page("04")).locator(".widget").first
    assert checker.locator("mark").first.inner_text() in checker.locator(".widget-text").first.inner_text()
    assert "Match as NVIDIA does" in checker.inner_text()

    page = visit(notebook_page("07"))
    playground = page.locator(".widget")
    assert playground.get_by_role("button", name="Generate").is_visible()
    assert "Done, with seed 0" in playground.inner_text() and "vg.Client(" in playground.inner_text()
    page.wait_for_function("document.querySelector('.widget video').videoWidth == 96")


@needs_browser
@pytest.mark.parametrize(
    ("query", "row"),
    [
        ("ConfigError: there is no file /home/me/my configs/fp8.yaml (did you mean 'fp8.yml'?)", "there is no file"),
        ("cannot reach http://localhost:8000 (ConnectionError): is the server running?", "cannot reach"),
        ("the device is cuda, but torch 2.13.0+cpu finds no GPU", "the device is cuda"),
        ("Text guardrail blocked prompt", "Text guardrail blocked"),
        ("guidance_scale must be 1.0", "guidance_scale must be"),
        ("Out of memory", "out of memory"),
        ("Video generation failed", "Video generation failed"),
    ],
)
def test_an_errors_text_finds_its_row_of_troubleshooting_first(visit, query, row):
    page = visit("search", query=f"?q={quote(query)}")
    page.locator(".search-summary", has_text=re.compile("finished|did not match")).wait_for(state="attached")
    assert "did not match" not in page.locator("article").inner_text()
    page.locator("ul.search a").first.click()
    page.wait_for_url(f"**/{TROUBLESHOOTING}.html#*")
    assert row in page.locator("tr:target").inner_text()


@needs_browser
def test_a_topic_still_finds_its_guide(visit):
    page = visit("search", query="?q=guardrail")
    assert "guardrail" in page.locator("ul.search a").first.get_attribute("href")


def test_a_broken_link_fails_the_build(tmp_path):
    broken = "[a page](docs/absent.md), [a heading](docs/a.md#absent), ![a picture](absent.png)"
    for name in ("docs/a.md", "docs/README.md", "cookbooks/README.md"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("# A page\n")
    (tmp_path / "README.md").write_text(f"# Front\n\n[a](docs/a.md#a-page), [a folder](docs) and {broken}\n")
    result = build(tmp_path, tmp_path / "outputs/site")
    assert result.returncode and ["absent" in line for line in result.stderr.splitlines()] == [True] * 3, result.stderr
    assert "github.com/owner/visualgen/tree/HEAD/docs" in (tmp_path / "outputs/site/README.html").read_text()


@pytest.mark.skipif(
    not shutil.which("actionlint"), reason="needs actionlint, which .ci/install-tools gets with micromamba"
)
def test_the_workflows_pass_actionlint():
    workflows = (ROOT / ".github/workflows").glob("*.yml")
    result = subprocess.run(["actionlint", *workflows], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
