"""The review page, as a person uses it in Chromium."""

import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from tests.browser import needs_browser, open_browser
from tests.dataset.sets import done_entry, put_input, squares
from visualgen.dataset.entries import Attempt
from visualgen.dataset.review import write_overview
from visualgen.dataset.stored import without_result
from visualgen.media.formats import encode

pytestmark = [pytest.mark.slow, needs_browser]

HOSTILE = [
    "</script><script>window.hit = 1</script>",
    "<!--<script>",
    '"\'><img src=x onerror="window.hit = 1">',
    "__proto__",
    "constructor",
    "&lt; {{ 7 }} ${7} \\u003c \u2028",
    "\u202egnp.exe",
    "lone \ud800",
    "W" * 190,
]


def changed(entry, **fields):
    return entry.model_copy(update=fields)


def reject(entry, reason):
    attempt = Attempt(seed=entry.seed, reason=reason, file=entry.file, scores=entry.scores)
    return changed(without_result(entry), status="rejected", history=[*entry.history, attempt])


@pytest.fixture(scope="module")
def browser():
    """With reduced motion no clip starts by itself, which keeps the tests quick."""
    with open_browser(viewport={"width": 1200, "height": 700}, has_touch=True, reduced_motion="reduce") as context:
        yield context


@pytest.fixture
def page(browser):
    """A tab, in which no script may fail and nothing may break the page's policy."""
    problems = []
    tab = browser.new_page()
    tab.on("pageerror", lambda error: problems.append(error))
    tab.on("console", lambda message: "Content Security Policy" in message.text and problems.append(message.text))
    yield tab
    tab.close()
    assert not problems


@pytest.fixture
def entries(tmp_path):
    """Rows 11 to 17 of some table, as a shard would hold them."""

    def make(row, id, time, judge, **fields):
        return done_entry(tmp_path, row, labels={"id": id, "time": time}, scores={"judge": judge}, **fields)

    first_frame = put_input(tmp_path, encode(squares(1, 1), "png", None), ".png")
    made = [
        make(11, "car-10", "day", 0.9, prompt="a Red car", inputs={"image": first_frame}),
        make(12, "car-9", "night", -2, format="avi", flags=["frozen"], score_errors={"objects": "no such label"}),
        make(13, "bus", "night", None, format="png", prompt="a red bus"),
        make(14, "van", "day", 10, history=reject(make(99, "van", "day", 0.1), "too dark").history),
        reject(make(15, "cab", "night", 0.2), "judge < 0.5"),
        changed(without_result(make(16, "tram", "day", 0)), status="blocked", error="a blocked word"),
        changed(without_result(make(17, "cart", "day", 0)), labels={"id": "cart"}),
    ]
    made[1].receipt["warnings"] = ["the clip is frozen"]
    made[3].scores["duplicate_of"] = 11
    tone = np.sin(np.arange(20_000, dtype=np.float32) / 20)[None] / 2
    (tmp_path / made[1].file).write_bytes(encode(squares(12), "avi", 12, audio=tone, sample_rate=48_000))
    return made


def show(page, folder, entries):
    write_overview(folder, entries)
    page.goto((folder / "index.html").as_uri())


def ids(page):
    return page.locator("#cards h2").all_text_contents()


def card(page, row):
    return page.locator(f'#cards [data-row="{row}"]')


def wait_until(locator, condition):
    """Wait for something to be true of an element, which the condition calls `it`."""
    locator.scroll_into_view_if_needed()
    locator.evaluate(
        f"""async (it) => {{
            for (let tries = 0; !({condition}); tries++) {{
                if (tries > 1200) throw new Error("it never came true");
                await new Promise((done) => setTimeout(done, 50));
            }}
        }}"""
    )


def wait_for_play(locator):
    locator.page.check("#play")
    wait_until(locator, "it.currentTime > 0 && it.videoWidth == 96")


def download(page):
    with page.expect_download() as started:
        page.click("#download")
    assert started.value.suggested_filename == "rejects.txt"
    return Path(started.value.path()).read_text().splitlines()


@pytest.fixture
def server(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("served", [False, True])
def test_results_play_after_the_folder_has_moved(page, tmp_path, entries, server, served):
    write_overview(tmp_path, entries)
    moved = tmp_path / "moved"
    moved.mkdir()
    for name in ("index.html", "files", "inputs", "previews"):
        shutil.move(tmp_path / name, moved)
    base = f"{server}/moved/" if served else f"{moved.as_uri()}/"
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.emulate_media(reduced_motion="no-preference")
    page.goto(f"{base}index.html")
    assert page.is_checked("#play")
    for row in (11, 12, 15):  # an MP4, an AVI, and a rejected row's last attempt
        wait_for_play(card(page, row).locator("video"))
    wait_until(card(page, 12).locator("video"), "it.webkitAudioDecodedByteCount > 0")
    assert card(page, 12).get_by_text("avi file").get_attribute("href") == entries[1].file
    for row in (11, 13):  # a first frame, and a still
        wait_until(card(page, row).locator("img"), "it.naturalWidth == 96")
    assert all(url.startswith((base, "data:")) for url in asked)
    page.uncheck("#play")
    assert card(page, 11).locator("video").evaluate("(clip) => clip.paused")


def test_each_row_tells_its_story(page, tmp_path, entries):
    (tmp_path / entries[0].file).unlink()
    show(page, tmp_path, entries)
    counts = [" ".join(text.split()) for text in page.locator(".chip").all_text_contents()]
    assert ", ".join(counts) == (
        "7 all, 4 done, 1 pending, 1 rejected, 0 invalid, 1 blocked, 0 failed, 1 flagged, 0 marked"
    )
    for part in ("car-9", "line 13", "video", "seed 12", "night", "-2", "the clip is frozen", "no such label"):
        assert part in card(page, 12).inner_text()
    assert "judge < 0.5" in card(page, 15).inner_text()
    assert "a blocked word" in card(page, 16).inner_text()
    card(page, 11).get_by_text("This file is missing").wait_for()

    card(page, 14).get_by_text("1 earlier attempt").click()
    attempt = card(page, 14).locator(".attempt")
    wait_for_play(attempt.locator("video"))
    assert all(part in attempt.inner_text() for part in ("seed 99", "too dark", "0.1"))
    card(page, 14).get_by_role("button", name="row 11").click()
    assert page.locator("dialog[open] h2").all_text_contents() == ["van", "car-10"]


def test_filters_and_sorting(page, tmp_path, entries):
    show(page, tmp_path, entries)
    page.check("[name=status][value=done]")
    assert ids(page) == ["car-10", "car-9", "bus", "van"]
    page.select_option("[name='label time']", label="night (3)")
    assert ids(page) == ["car-9", "bus"]
    page.check("[name=flagged]")
    page.reload()
    assert ids(page) == ["car-9"]

    choices = [
        ("flag", "frozen (1)", ["car-9"]),
        ("flag", "was rejected before", ["van", "cab"]),
        ("label time", "not given (1)", ["cart"]),
    ]
    for name, label, expected in choices:
        page.click("#reset")
        page.select_option(f"[name='{name}']", label=label)
        assert ids(page) == expected
    page.click("#reset")
    page.fill("[name=search]", "RED day")
    assert ids(page) == ["car-10"]
    page.click("#reset")
    page.select_option("[name=score]", label="judge")
    page.fill("[name=most]", "0.9")
    assert ids(page) == ["car-10", "car-9", "cab"]
    page.fill("[name=least]", "0")
    assert ids(page) == ["car-10", "cab"]

    page.click("#reset")
    page.select_option("[name=sort]", "id")
    assert ids(page) == ["bus", "cab", "car-9", "car-10", "cart", "tram", "van"]
    page.select_option("[name=sort]", label="judge")
    assert ids(page) == ["car-9", "cab", "car-10", "van", "bus", "tram", "cart"]
    page.select_option("[name=order]", "descending")
    assert ids(page) == ["van", "car-10", "cab", "car-9", "bus", "tram", "cart"]


def test_marks_outlast_a_reload_but_not_their_clip(page, tmp_path, entries):
    names = [Path(entry.file).name for entry in entries[:4]]
    show(page, tmp_path, entries)
    card(page, 11).get_by_role("checkbox").check()
    page.select_option("[name='label time']", label="night (3)")
    page.click("#mark-all")
    page.click("#reset")
    page.click("#unmark-all")
    page.click("#undo")
    page.reload()
    assert download(page) == names[:3]
    assert page.inner_text("#command code") == "visualgen batch --out FOLDER --reject_list rejects.txt"
    page.check("[name=marked]")
    assert ids(page) == ["car-10", "car-9", "bus"]

    show(page, tmp_path / "another set", entries)
    assert page.inner_text("#count-marked") == "0"
    remade = changed(entries[0], file=done_entry(tmp_path, 50).file)
    show(page, tmp_path, [remade, *entries[1:]])
    assert download(page) == names[1:3]


def test_marks_download_where_storage_is_refused(page, tmp_path, entries):
    page.add_init_script("Storage.prototype.getItem = Storage.prototype.setItem = () => { throw new Error() }")
    show(page, tmp_path, entries)
    card(page, 13).get_by_role("checkbox").check()
    assert page.is_visible("#unsaved")
    assert download(page) == [Path(entries[2].file).name]


def test_the_keyboard_is_enough(page, tmp_path, entries):
    show(page, tmp_path, entries)
    for key in ("Tab", "ArrowRight"):
        page.keyboard.press(key)
    assert ids(page) == ["car-10", "car-9", "bus", "van"]
    page.keyboard.type("jjjmkm/jam")
    assert page.input_value("[name=search]") == "jam"
    assert download(page) == [Path(entry.file).name for entry in entries[1:3]]


def hostile_entries(folder):
    entry = done_entry(folder, 1)
    odd_file = "files/a #1?%20<b>'.mp4"
    shutil.copy(folder / entry.file, folder / odd_file)
    made = []
    for row, text in enumerate(HOSTILE, start=1):
        fields = {"prompt": text, "error": text, "flags": [text], "labels": {"id": text, text: text}}
        fields |= {"scores": {text: row}, "score_errors": {text: text}, "receipt": {"warnings": [text]}}
        history = [Attempt(seed=2**63 + 1, reason=text, file="javascript:window.hit=1")]
        made.append(changed(entry, row=row, file=odd_file, seed=2**64 - 1, history=history, **fields))
    return made


def test_whatever_a_user_wrote_stays_text(page, tmp_path):
    folder = tmp_path / "<i>&"
    show(page, folder, hostile_entries(folder))
    assert page.inner_text("h1") == "<i>&"
    # By code unit, since a lone surrogate would not survive the way from the browser.
    read = "(all) => all.map((one) => one.textContent.split('').map((unit) => unit.charCodeAt(0)))"
    for row, text in enumerate(HOSTILE, start=1):
        card(page, row).locator("summary").click()
        card(page, row).locator(".attempt").wait_for()
        places = card(page, row).locator("h2, .prompt p, .note p, .tag.flagged, .tag.label span, dt")
        found = ["".join(map(chr, units)) for units in places.evaluate_all(read)]
        assert sorted(found) == sorted([text] * 9 + [f"The scorer {text}: {text}"])
    assert f"seed {2**64 - 1}" in card(page, 1).inner_text()
    assert f"seed {2**63 + 1}" in card(page, 1).inner_text()
    assert page.locator("a").evaluate_all("(links) => links.every((link) => link.protocol == 'file:')")
    wait_for_play(card(page, 1).locator("video"))

    page.select_option("[name='label __proto__']", label="__proto__ (1)")
    page.select_option("[name=score]", label="__proto__")
    assert ids(page) == ["__proto__"]
    page.click("#mark-all")
    assert download(page) == ["a #1?%20<b>'.mp4"]
    assert page.evaluate("window.hit") is None


def test_the_policy_lets_no_other_script_run(browser, tmp_path, entries):
    write_overview(tmp_path, entries)
    path = tmp_path / "index.html"
    path.write_text(path.read_text() + "<script>window.hit = 1</script>")
    with browser.new_page() as page:
        page.goto(path.as_uri())
        assert len(ids(page)) == 7
        assert page.evaluate("window.hit") is None


def test_a_phone_needs_no_sideways_scroll_and_no_small_taps(page, tmp_path, entries):
    page.set_viewport_size({"width": 390, "height": 844})
    show(page, tmp_path, (entries + hostile_entries(tmp_path)) * 4)
    page.tap("#filters summary")
    page.locator(".mark").first.tap()
    page.tap("#command summary")
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    controls = page.locator("button, select, summary, a, .chip, .mark, .toggle, [type=search], [type=number]")
    boxes = controls.evaluate_all("(all) => all.map((one) => one.getBoundingClientRect().toJSON())")
    visible = [box for box in boxes if box["width"]]
    assert len(visible) > 100
    assert all(box["height"] >= 44 and box["width"] >= 44 and box["right"] <= 390 for box in visible)
    page.tap("#next")  # the bar of marks does not cover it
    assert page.inner_text("#shown") == "49 to 64 of 64 rows"


def test_ten_thousand_rows(page, tmp_path):
    entry = done_entry(tmp_path, 1)
    judged = np.random.default_rng(0).permutation(10_000).tolist()
    entries = []
    for row, judge in enumerate(judged, start=1):
        labels = {"id": f"clip-{row}", "site": f"site {row}."}
        entries.append(changed(entry, row=row, file=f"files/{row}.mp4", labels=labels, scores={"judge": judge}))
        (tmp_path / entries[-1].file).hardlink_to(tmp_path / entry.file)
    show(page, tmp_path, entries)
    assert (tmp_path / "index.html").stat().st_size < 4_000_000
    assert page.locator("video").count() == 48

    page.fill("#page", "9999")
    page.keyboard.press("Enter")
    assert page.inner_text("#shown") == "9,985 to 10,000 of 10,000 rows"
    wait_for_play(card(page, 10_000).locator("video"))
    page.select_option("[name=sort]", label="judge")
    assert ids(page) == [f"clip-{place + 1}" for place in np.argsort(judged)[:48]]
    page.click("#mark-all")
    page.fill("[name='label site']", "site 777.")
    assert ids(page) == ["clip-777"]
    page.click("#unmark-all")
    page.reload()
    assert download(page) == [f"{row}.mp4" for row in range(1, 10_001) if row != 777]
