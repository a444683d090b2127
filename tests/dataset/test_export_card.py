"""An export's data card, as a Markdown renderer and the Hub's own parser read it."""

import html
import re

from huggingface_hub import DatasetCard
from markdown_it import MarkdownIt

from tests.dataset.exports import ALL_TRAIN, export
from tests.dataset.sets import RUNTIME, done_entry, write_manifest
from visualgen import __version__
from visualgen.dataset.entries import Attempt, ModelIdentity, ScorerRun
from visualgen.dataset.stored import without_result

MARKUP = [
    "<script>alert(1)</script>",
    "` <img src=x onerror=alert(1)> `",
    "a``b ![x](y.png) [z](w) **bold** $x$ &amp;",
    "a \\| b | <b>c</b> \\",
    "---\nlicense: mit\n---\n# Title\n\n```\n<hr>",
    " \u202e\x1b[31m\ud800 ",
]


def read_card(out):
    """Return the front matter, and the rest as HTML."""
    card = DatasetCard.load(out / "README.md")
    return card.data.to_dict(), MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(card.text)


def test_the_card_says_what_the_clips_are_and_how_they_were_made(tmp_path):
    folder = tmp_path / "set"
    scorers = {"motion": ScorerRun(version="1", names=["speed"])}
    entries = [
        done_entry(folder, row, labels={"time": time, "n": row}, scores={"speed": row / 4}, scorers=scorers)
        for row, time in enumerate(["day"] * 7 + ["night"] * 4)
    ]
    entries[0].receipt["runtime"] = RUNTIME | {"dtype": "bfloat16"}
    entries[1].history = [Attempt(seed=1, reason="speed < 0.1", file="files/a.mp4")]
    entries[10] = without_result(entries[10]).model_copy(update={"status": "rejected"})
    entries[10].history = [*entries[1].history, Attempt(seed=2, reason="blurred", file="files/b.mp4")]
    export(write_manifest(folder, entries), tmp_path / "out", splits=ALL_TRAIN)

    header, page = read_card(tmp_path / "out")
    assert "synthetic" in header["tags"] and header["size_categories"] == ["n<1K"]
    text = " ".join(html.unescape(re.sub("<[^>]*>", "", page)).split())
    for fact in [
        "10 synthetic clips Every clip here is synthetic.",
        "Model: pocket-4step (fingerprint e0df1c5c) (10)",
        "(9): dtype: float32",
        "(1): dtype: bfloat16",
        f"Exported with visualgen {__version__}",
        "Modes: video (10) Sizes: 96x64 (10)",
        "train 100% 10 10",
        "People have not checked",
        "time: day (7), night (3)",
        "7 (1), and 2 others",
        "speed: 0 to 2.25 in 10 rows, by motion",
        "Rejected: 3 results of 2 rows, for these reasons: speed < 0.1 (2) blurred (1)",
        "Made again with another seed, and included: 1 row Left out as rejected: 1 row",
        'load_dataset("videofolder"',
    ]:
        assert fact in text


def card_with(text, tmp_path):
    """Return the card of a set that has `text` wherever a user can put some."""
    folder = tmp_path / "set"
    entry = done_entry(
        folder,
        0,
        format="png",
        prompt=text,
        labels={"id": text, text: text},
        scores={text: 1},
        scorers={text: ScorerRun(version="1", names=[text])},
        flags=[text],
        history=[Attempt(seed=1, reason=text, file="files/a.png")],
        model=ModelIdentity(name=text, fingerprint=text),
    )
    entry.receipt |= {"visualgen": text, "runtime": RUNTIME | {"dtype": text, "config": {text: text}}}
    said = export(write_manifest(folder, [entry]), tmp_path / "out", splits=ALL_TRAIN, group=text)
    assert all(line.isprintable() for line in said.split("\n"))
    return read_card(tmp_path / "out")


def test_users_text_stays_text(tmp_path):
    def outside_code(page):
        page = re.sub(", in the column <code>[^<]*</code>", "", page)
        return re.sub("<code>[^<]*</code>", "<code/>", page)

    plain_header, plain_page = card_with("plain", tmp_path)
    for text in MARKUP:
        header, page = card_with(text, tmp_path)
        assert header == plain_header
        assert outside_code(page) == outside_code(plain_page)
        if text.isprintable():
            assert text in map(html.unescape, re.findall("<code>([^<]*)</code>", page))
