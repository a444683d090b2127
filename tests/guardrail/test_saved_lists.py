"""However a list was saved, it gives the clean list's verdicts, or is refused with its file and line."""

import csv
import io
import json
import logging
import zipfile

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import visualgen as vg
from visualgen.check.inputs import choose_matcher
from visualgen.guardrail.entries import NumberedLine, entry_of, find_objections
from visualgen.guardrail.lists import Line, gather, load_lists
from visualgen.guardrail.matcher import Matcher
from visualgen.guardrail.policy import make_policy

WORDS = ["zebra", "ice box", "café"]
PADDING = [f"filler{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"]


def each(form):
    return "".join(form.format(word, n=n, letter="abc"[n - 1]) + "\n" for n, word in enumerate(WORDS, start=1))


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def as_zip():
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr("content.xml", each("{}"))
    return data.getvalue()


def save(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


READ = [
    *(end.join(WORDS) for end in ("\n", "\r\n", "\r", "\r\r\n", "\v", "\f", "\x85", "\u2028", "\u2029")),
    *(each("{}").encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
    *map(each, ["{},", "{};;;", "{} , ", "{}\t\t", "\t{}", "{}\uff0c", "\u00a0{}\u00a0", "{}\u3164"]),
    *map(each, ["\ufeff{}\r", "\u200b{}\u200e", "\u202a{}\u202c", "{}\r\n\x1a"]),
    b"".join(f"{word}\r\n".encode("utf-16") for word in WORDS),
    "# Animals, and so on\n#\n// more\n,,,\n" + each("{}"),
    "ze\u00adbra\nice\u00a0box\ncafe\u0301\n",
]
REFUSED = [  # with the first line at fault
    *((each(form), 1) for form in ['"{}"', "'{}',", "\u201c{}\u201d", "\u201e{}\u201c", "«{}»", "`{}`", "'{}"]),
    *((each(form), 1) for form in ["- {}", "-{}", "* {}", "\\- {}", "•{}", "\uf0b7\t{}", "> {}", "\u2013 {}", "✅ {}"]),
    *((each(form), 1) for form in ["{n}. {}", "{n}\\. {}", "{n}){}", "({n}) {}", "{n} {}", "{n}: {}", "{n} - {}"]),
    *((each(form), 1) for form in ["{letter}. {}", "{letter}) {}", "[ ] {}", "- [x] {}", "☐ {}", "**{}**", "/{}/"]),
    *((each(form), 1) for form in ["{} # note", "{} // note", "{} ; note", "{} (note)", "{} - note", "{}: note"]),
    *((each(form), 1) for form in ["{}.", "{}*", "{}:", "{} -> x", "{} = 1", "{}=1", "{}    note", "\\b{}\\b", "^{}$"]),
    *((each(form), 1) for form in ["{n}-{}", "{n}_{}", "o {}", "{}^M", "{}_x000D_"]),
    *((each(form), 1) for form in ["| {} |", "<li>{}</li>", "{}<br>", "{}&nbsp;", ",{}", "\x1b[1m{}"]),
    *((gap.join(WORDS), 1) for gap in (",", ", ", ";", "\t", "|", " / ", "/", "\uff0c", "\u3001", " • ", "\ufeff")),
    *((form, 1) for form in (json.dumps(WORDS), json.dumps(WORDS, indent=2), json.dumps({"words": WORDS}, indent=2))),
    *((form, 1) for form in (each('{{"word": "{}"}}'), yaml.dump(WORDS), f"WORDS = {WORDS}", repr(tuple(WORDS)))),
    (yaml.dump({"words": WORDS}), 2),
    (as_csv([["word", "why"], *([word, "note"] for word in WORDS)]), 1),
    (as_csv([[word] for word in WORDS], quoting=csv.QUOTE_ALL), 1),
    (as_csv([["zebra"], ["ice box\ncafé"]]), 2),
    (as_csv(enumerate(WORDS), dialect="excel-tab").encode("utf-16"), 1),
    ("sep=;\n" + each("{}"), 1),
    ("zebra\n#NAME?\n", 2),
    ("zebra\n??\n", 2),
    ("{\\rtf1\\ansi\nzebra\\par\n}", 1),
    (as_zip(), 1),
    (each("{}").encode("cp1252"), 3),
    (each("{}").encode().decode("cp1252"), 3),
    ("зебра".encode("utf-16-le"), 1),
    ("zebra\r\n".encode("utf-16") + b"walrus\r\n", 2),
    ("zebra\r\n".encode("utf-16") + b"walrus", 2),
    (b"zebra\r\n" + "walrus\r\n".encode("utf-16"), 2),
    (b"zebra\r\n" + "walrus\r\n".encode("utf-16-le"), 2),
    ("zebra\x1awalrus", 1),
    *(("\n".join([*PADDING, last]), 27) for last in ('"zebra"', "zebra, walrus", "- zebra", "zebra # note")),
]
# As real lists have them. Each blocks a prompt that holds it.
ODD = ["18+", "s.o.b.", "Yahoo!", "Disney+", "C#", "Mambo #5", "#tag", "AC/DC", "9/11", "M&M's", "'til dawn", "@$$"]
ODD += ["sh!t", "f#ck", "f*ck", "goin'", "50 cent", "2 girls 1 cup", "J. K. Rowling", "Dr. Pepper", "Monsters, Inc."]
ODD += ["Martin Luther King, Jr.", 'Toys "R" Us', "1,000 cuts", "3.5 mm", "E=mc2", "example.com/a", "🍆", "猫咪"]


@pytest.mark.parametrize("part", ["custom", "exact_match", "whitelist"])
def test_these_forms_give_the_clean_lists_verdicts(tmp_path, part):
    for content in READ:
        others = {"custom/others": "walrus\n" + each("{}")} if part == "whitelist" else {}
        guardrail = vg.Guardrail(blocklist=save(tmp_path, others | {f"{part}/mine.txt": content}))
        verdicts = [guardrail.check(f"a {word} on a road").safe for word in WORDS]
        assert verdicts == [part == "whitelist"] * 3, content
        assert guardrail.check("# Animals, and so on").safe
        assert guardrail._lists.size == (1 if part == "whitelist" else 3), content


@pytest.mark.parametrize("part", ["custom", "exact_match", "whitelist"])
def test_these_forms_are_refused_with_the_file_and_the_line(tmp_path, part):
    for content, line in REFUSED:
        with pytest.raises(vg.ConfigError) as caught:
            vg.Guardrail(blocklist=save(tmp_path, {"custom/others": "walrus", f"{part}/mine.txt": content}))
        assert f"{tmp_path / part / 'mine.txt'}: line {line}" in str(caught.value), content
        assert str(caught.value).isprintable()


def test_a_refusal_says_what_to_do_and_check_gives_the_same(tmp_path):
    save(tmp_path, {"custom/mine.txt": "pony\n" + each("- {}")})
    wanted = "mine.txt: line 2: '- zebra' starts with a bullet or a symbol: remove it. Also refused: lines 3, 4$"
    for nvidia in (False, True):
        with pytest.raises(vg.ConfigError, match=wanted):
            choose_matcher(tmp_path, nvidia=nvidia)


@pytest.mark.parametrize("entry", ODD)
def test_an_entry_with_odd_punctuation_loads_alone_and_blocks_its_own_words(tmp_path, entry):
    guardrail = vg.Guardrail(blocklist=save(tmp_path, {"exact_match/mine": entry}))
    assert [finding.entry for finding in guardrail.check(f"a sign with {entry} on it").findings] == [entry]


def test_a_backslash_says_that_a_mark_is_meant(tmp_path, caplog):
    guardrail = vg.Guardrail(blocklist=save(tmp_path, {"custom/films": "I\\, Robot\nMission\\: Impossible\nJeb\\!"}))
    found = guardrail.check("I, Robot and Mission: Impossible and mission impossible and Jeb! but not Jeb").findings
    assert [finding.entry for finding in found] == ["I, Robot", "Mission: Impossible", "Mission: Impossible", "Jeb!"]
    assert not caplog.text


def test_a_phrase_reaches_over_its_own_pause_only(tmp_path):
    guardrail = vg.Guardrail(blocklist=save(tmp_path, {"custom/mine": "mr. ice box\nMr Ice Box\nJo King Jr."}))
    assert not guardrail.check("Mr. Ice Box").safe and not guardrail.check("jo\n king  jr.").safe
    assert guardrail.check("Mr. Ice. Box").safe


@pytest.mark.parametrize("prompt", ["a zebra\u3164", "a ze\u115fbra", "a ze\U000e0100bra"])
def test_blank_letters_and_selectors_do_not_hide_a_word(tmp_path, prompt):
    assert not vg.Guardrail(blocklist=save(tmp_path, {"custom/mine": "zebra"})).check(prompt).safe


@pytest.mark.parametrize(
    "line", ["zebra*", "zebra.", "zebra (note)", "Animals:", "Yahoo!", "na?ve", "ice box, polar bear", "---", "11-Sep"]
)
def test_a_rare_doubtful_line_loads_with_a_warning_that_names_it(tmp_path, caplog, line):
    assert load_lists(save(tmp_path, {"custom/mine.txt": "\n".join([*PADDING, line])})).size == 27
    (warning,) = caplog.messages
    assert f"mine.txt: line 27: {line!r}" in warning


def test_a_header_is_refused_in_a_table_and_pointed_out_elsewhere(tmp_path, caplog):
    load_lists(save(tmp_path / "a", {"custom/mine.txt": "Word\nzebra", "custom/other.csv": "Animal\nzebra"}))
    assert ["if it is a header" in message for message in caplog.messages] == [True, True]
    with pytest.raises(vg.ConfigError, match=r"mine\.csv: line 1: 'Word' would be an entry"):
        load_lists(save(tmp_path / "b", {"custom/mine.csv": "Word\nzebra"}))


@given(st.text(max_size=12) | st.text("ab1 .,:!'\\#$*-é猫\u0301\u200b\u200d\u3164", max_size=8), st.booleans())
def test_every_entry_in_force_blocks_a_prompt_that_holds_it(tmp_path_factory, text, exact):
    for line in map(str.strip, text.splitlines()):
        if entry_of(line) and not any(found.refuses for found in find_objections([NumberedLine(1, line)])):
            lines = [Line(line, "mine")]
            lists = gather(tmp_path_factory.getbasetemp(), [] if exact else lines, lines if exact else [], [])
            assert lists.size == 1 and Matcher(lists).find(f"see {entry_of(line)} there")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("blocklist/custom/animals/more.txt", "animals would not be read, as lists have no sub-folders"),
        ("blocklist/custom/.more.txt", "would not be read, as it is hidden"),
        ("blocklist/custom/.more.txt.icloud", "would not be read, as it is hidden"),
        ("blocklist/more.csv", "more.csv would not be read"),
        ("blocklist/brands/more.txt", "brands would not be read"),
        ("blocklist/exact_match", "exact_match cannot be read as a folder"),
        ("blocklist/whitelist/phrases.txt~", "is an editor's backup"),
        ("custom/more.txt", "custom would not be read, as .*blocklist is there"),
    ],
)
def test_a_list_in_the_wrong_place_is_refused(tmp_path, name, message):
    with pytest.raises(vg.ConfigError, match=message):
        load_lists(save(tmp_path, {"blocklist/custom/mine.txt": "zebra", name: "walrus"}))


def test_litter_is_skipped_in_silence(tmp_path, caplog):
    names = [".DS_Store", "._mine.txt", ".mine.txt.swp", ".~lock.mine.txt#", "~$mine.txt", ".gitkeep", "..data/mine"]
    litter = {f"custom/{name}": b"\0\xff" for name in names} | {"README.md": "- a", "nltk_data/a.txt": "- a"}
    assert load_lists(save(tmp_path, litter | {"custom/mine.txt": "zebra"})).size == 1
    assert not caplog.text


def test_start_up_counts_what_is_in_force_and_names_what_is_not(tmp_path, caplog):
    files = {"custom/a": "# note\nzebra\nflat\npony\nzebra", "custom/empty": "\n", "exact_match/b": "pony\nlane"}
    save(tmp_path, files | {"whitelist/c": "Flat\nzebra crossing\n18+", "custom/a~": "pony", "notes": "walrus"})
    with caplog.at_level(logging.INFO, "visualgen"):
        make_policy("on", tmp_path, False).announce(toy_model=True)
    for part in (
        f"Guardrail: 3 entries in force from {tmp_path} (2 custom, 1 exact_match), and 2 in whitelist",
        "a: line 3: 'flat' is not in force",
        "c: line 3: '18+' allows nothing",
        "empty holds no entries",
        "a~ looks like an editor's backup",
        "notes is not read",
    ):
        assert part in caplog.text


def test_lists_that_cancel_each_other_are_refused(tmp_path):
    with pytest.raises(vg.ConfigError, match="holds no entries that are in force"):
        load_lists(save(tmp_path, {"exact_match/a": "zebra", "whitelist/a": "Zebra"}))


def test_the_default_lists_draw_no_warning(caplog):
    assert load_lists(None).size == 80 and not caplog.text
