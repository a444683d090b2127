"""Turns the lines of a word list into entries, and objects to a line that would not match what its author meant.

A list has one word or phrase a line. People also save it with quotes, bullets, columns or notes, and then a line
such as `- zebra` would match nothing. Yet real entries have punctuation too: "Yahoo!", "s.o.b.", "Mambo #5". So a
line that only a format explains is refused, and one that could be either gets a warning. If half of a file's lines
are doubtful in the same way, that is the file's format, and it is refused too.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from visualgen.errors import quote

MAX_ENTRY_CHARACTERS = 200
LONG_LIST = 20  # entries; in a list this long, a rare comma between phrases may belong to a title

COMMENT = re.compile(r"(#+|//)(\s|$)")
# Byte-order marks, Ctrl-Z, soft hyphens, zero-width spaces, fillers and marks of direction. Joiners stay, for emoji.
UNSEEN = re.compile("[\ufeff\x1a\u00ad\u061c\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\u2800\u3164\uffa0]")
COMMAS = ",\u060c\u3001\uff0c"  # also Arabic, ideographic and full-width
SEMICOLONS = ";\u061b\uff1b"
LAST_SEPARATORS = re.compile(rf"(?<![\\\s{COMMAS}{SEMICOLONS}])[\s{COMMAS}{SEMICOLONS}]+$|^[\s{COMMAS}{SEMICOLONS}]+$")
# A backslash says that a mark is meant. Not in "1\.", which is how Markdown editors number a list.
ESCAPED = re.compile(rf"(?<=\S)\\([{COMMAS}{SEMICOLONS}:!?/|=#']|(?<!\d\\)\.)")
# Punctuation that is surely part of an entry: "King, Jr.", "s.o.b.", "1,000", "'til" and a web address.
INNOCENT = re.compile(
    r"(?:, | )(?:jr|sr|inc|ltd|llc|co|corp|bros|ii|iii)\.?$|\b(?:\w{1,2}\.){2,}|(?<=\d),(?=\d{3}\b)"
    r"|^['\u2019](?:till?|tis|twas|em|n|s|t|cause|bout|\d\ds?)\b|^https?://[\w./-]+",
    re.IGNORECASE,
)
QUOTES = "\"'`\u00ab\u00bb\u2018-\u201f\u2039\u203a\u300c-\u300f\uff02"
BULLETS = "\u00b7\u2022\u2023\u2043\u2219\u25a0-\u25ff\u2610-\u2612\u2705\u2713-\u2718\u30fb\ue000-\uf8ff"
HEADER = re.compile(
    r"((bad|banned|blocked|allowed|forbidden)[ _-]?)?(words?|terms?|keywords?|phrases?|entry|entries)"
    r"|(block|black|white|allow|deny|word)[ _-]?list|column ?1|name|text|value|0",
    re.IGNORECASE,
)
MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
MARKER = re.compile(r"(\d+|[a-z]|[ivx]+)\.?\s|(\d+)[-_]", re.IGNORECASE)
FIRST_MARKERS = {("0", "1"), ("1", "2"), ("01", "02"), ("a", "b"), ("i", "ii")}

ONE_A_LINE = "write one word or phrase a line"
NO_NOTES = f"{ONE_A_LINE}, and put a note on a line of its own, after '# '"
AS_PLAIN_TEXT = "save the list as plain text in UTF-8, with one word or phrase a line"
IF_MEANT = "If the mark is part of the entry, put a backslash before it"
NUMBERED = "is numbered: remove the numbering"


class Rule(NamedTuple):
    pattern: re.Pattern[str]
    says: str  # what follows the quoted line in a message


def rule(pattern: str, says: str) -> Rule:
    return Rule(re.compile(pattern, re.IGNORECASE), says)


# The first that fits a line is the one to report.
REFUSED = (
    rule(r"[\x00-\x08\x0e-\x1f\x7f-\x9f]", f"holds a control character: {AS_PLAIN_TEXT}"),
    rule(r"\ufffd|\?\?", f"has lost letters to a wrong encoding: type them again, and {AS_PLAIN_TEXT}"),
    rule(r"\^M$|_x00[01][0-9a-f]_", f"has a line break that was written out as text: remove it, and {ONE_A_LINE}"),
    rule(r"^\{\\rtf", f"is rich text: {AS_PLAIN_TEXT}"),
    rule(r"^<[a-z!?/]|</?[a-z][^<>]*>|&(amp|nbsp|quot|apos|lt|gt|#x?\d+)\b", f"is HTML or XML: {AS_PLAIN_TEXT}"),
    rule(r"^\"?sep=", "is a spreadsheet's note of its separator: remove the line, and keep one column"),
    rule(r"^#(name\?|ref!|value!|n/a|div/0!)$|^err:\d+$", "is a spreadsheet's error: type the entry again, as text"),
    rule(r"^(\(?\d{1,3}\\?[.):\u3001\uff0e](?!\d)|\(?([a-z]|[ivx]+)\)|\d+ [-\u2013]|[\u2460-\u249b]).*\w", NUMBERED),
    rule(r"^([-*+] )?\\?\[[ x]?\\?\] ", "has a check box: remove it"),
    rule(r"^[\[\]{}]|[\[\]{}]$|^[()]$", f"has brackets, as JSON or code has: {ONE_A_LINE}, with no brackets or quotes"),
    rule(r"\t|\|", f"has several columns: keep one, and {ONE_A_LINE}. {IF_MEANT}"),
    rule(rf"^[{QUOTES}].*[{QUOTES}]$|^\"[^\"]*$|^[^\"]*[^\"\d]\"$", f"is in quotes: remove them, and {ONE_A_LINE}"),
    rule(r"^['\u2018\u2019]", "starts with an apostrophe, as a spreadsheet marks text: remove it"),
    rule(rf"^([^\w\s]+\s+|[{BULLETS}])\W*\w", "starts with a bullet or a symbol: remove it"),
    rule(r"^(\*\*|[_~/%]).*\w.*\1$|^\(.*\w.*\)$", "is wrapped in symbols, which mean nothing here: remove them"),
    rule(r"\\[a-z]|\\$|^\^|\.[*+]", f"has an escape or a regular expression, which is not read: {ONE_A_LINE}"),
    rule(r"\s#(?!\d)|\w\w# |\s--\s|//|/\*|[-=]>|\s=|=\s|^=\w|\u2192", f"has a note or a value: {NO_NOTES}"),
    rule(rf"[{SEMICOLONS}]", f"has several entries or columns: {ONE_A_LINE}. {IF_MEANT}"),
)
COMMA = rule(rf"[{COMMAS}]", f"has several entries or columns: {ONE_A_LINE}. {IF_MEANT}")
TITLE = re.compile(r"(?=.*\w \w)[^,]+, [^,]+")  # "Crouching Tiger, Hidden Dragon"
# A warning, or a refusal if half of the file's lines are so.
DOUBTFUL = (
    COMMA,
    rule(r"\w\*$|^\*\w", "matches only with its *, which is no wildcard: list each form of the word"),
    rule(r"\w[.:]$", f"matches only with its last mark: remove that. {IF_MEANT}"),
    rule(r"^[-+_>~!\"\u201c\u2013\u2014]+[^\W\d]", "matches only with its first mark: remove that"),
    rule(r"^(?-i:o) \w", "may start with a bullet, as Word's second level does: remove it"),
    rule(r"\w ?[(\[].*\w|\w\s[^\w\s&]+\s\w|\S\s{2,}\S", f"matches only as one whole phrase: {NO_NOTES}"),
    rule(
        r"\w ?[:\uff1a]\s|\w{3}[:\uff1a=]\w|[^\W\d]{3}[/#\u2014][^\W\d]{3}|\w\u2022\w",
        f"matches only as one whole phrase: {NO_NOTES}. {IF_MEANT}",
    ),
)
# Only ever a warning.
UNUSUAL = (
    rule(r"^[^\w\s#@$].*\w|[^\W\d] ?[!-#%-*,-/:-?\[-`{-~]+$", "matches only with the marks around it"),
    rule(r"\w\?\w", "may have lost a letter to a wrong encoding"),
    rule(r"^([-=_*~`])\1\1+$", "is taken as an entry: put '# ' before it if it is not one"),
    rule(
        rf"^(\d\d?-({MONTHS})|({MONTHS})-\d\d|\d\d?/\d\d?/\d{{2,4}}|\d\.\d+e\+\d+)$",
        "may be what a spreadsheet made of another entry, such as 9/11: if so, type that again, as text",
    ),
    rule(r"^(\S+\s+){6}|[^\W\d]{5}[.!?] \w", f"matches only as one whole phrase: {ONE_A_LINE}"),
)
# Usual in an entry, as in "50 cent" and "#tag". A warning if half of the file's lines are so.
SUSPECT_IF_COMMON = (
    rule(r"^\d+\s|\s[\d.]+$", "matches only with its number: remove that if it is a count or a rank"),
    rule(r"^[#@$]\w", "matches only with its first mark"),
)


class Objection(NamedTuple):
    number: int  # of the line, from 1
    message: str
    refuses: bool  # otherwise it is a warning


class NumberedLine(NamedTuple):
    number: int
    text: str


def trim(line: str) -> str:
    """Remove what cannot be part of an entry: unseen characters, and separators at its end. A comment leaves ""."""
    text = LAST_SEPARATORS.sub("", UNSEEN.sub("", line).strip()).strip("\u200c\u200d ")
    return "" if COMMENT.match(text) else text


def entry_of(line: str) -> str:
    """Return the entry that a line holds, or "" if it holds none."""
    return ESCAPED.sub(r"\1", trim(line))


def suspect_part(line: str) -> str:
    """Return the trimmed line, with a letter in place of the punctuation that is known to be meant."""
    return INNOCENT.sub("x", ESCAPED.sub("x", trim(line)))


def find_objections(lines: Sequence[NumberedLine], *, is_table: bool = False) -> list[Objection]:
    """Judge one file's lines, and return at most one objection for each. `is_table` is true of a CSV file."""
    lines = [line for line in lines if trim(line.text)]
    texts = dict(lines)
    found: dict[int, Objection] = {}
    for number, says, refuses in judge(lines, is_table):
        if number not in found or (refuses and not found[number].refuses):
            found[number] = Objection(number, f"{quote(texts[number])} {says}", refuses)
    return sorted(found.values())


def judge(lines: Sequence[NumberedLine], is_table: bool) -> Iterator[Objection]:
    """Apply every rule to lines that each hold an entry. A line's most telling objection comes first."""
    suspects = []
    for number, text in lines:
        if damage := describe_damage(text):
            yield Objection(number, damage, refuses=True)
        else:
            suspects.append(NumberedLine(number, suspect_part(text)))

    def fitting(check: Rule) -> list[NumberedLine]:
        return [line for line in suspects if check.pattern.search(line.text)]

    def is_common(some: list[NumberedLine]) -> bool:
        return 2 * len(some) >= len(lines)

    for check in REFUSED:
        yield from (Objection(line.number, check.says, refuses=True) for line in fitting(check))
    for line in fitting(COMMA):
        if len(lines) < LONG_LIST or not TITLE.fullmatch(line.text):
            yield Objection(line.number, COMMA.says, refuses=True)
    if is_common(counted := counted_lines(suspects)):
        yield from (Objection(line.number, NUMBERED, refuses=True) for line in counted)
    for check in DOUBTFUL:
        doubtful = fitting(check)
        yield from (Objection(line.number, check.says, refuses=is_common(doubtful)) for line in doubtful)
    for check in (*UNUSUAL, *SUSPECT_IF_COMMON):
        unusual = fitting(check)
        if check in UNUSUAL or is_common(unusual):
            yield from (Objection(line.number, check.says, refuses=False) for line in unusual)

    if len(lines) == 1 and len(lines[0].text.split()) > 2:
        yield Objection(lines[0].number, f"is the only entry, and matches only as a whole: {ONE_A_LINE}", refuses=False)
    if len(lines) > 1:
        is_header = bool(HEADER.fullmatch(trim(lines[0].text)))
        if is_header or is_table:
            says = "would be an entry: if it is a header, remove it or put '# ' before it"
            yield Objection(lines[0].number, says, refuses=is_header and is_table)
    for number, text in lines:
        if trim(text) != text:
            says = f"is read as {quote(entry_of(text))}, though NVIDIA's matcher would take it as it stands"
            yield Objection(number, says, refuses=False)


def describe_damage(line: str) -> str | None:
    """Say what joining files or decoding them wrongly has done to a line, or that it is too long to be an entry."""
    if len(line) > MAX_ENTRY_CHARACTERS:
        return f"is too long for an entry: {ONE_A_LINE}"
    if re.search("[\ufeff\x1a]", line.strip("\ufeff\x1a \t")):
        return "is the end of one file joined to the start of another: put a line break between them"
    try:
        original = line.encode("cp1252").decode()  # this works on little but UTF-8 that was opened as Windows text
    except UnicodeError:
        return None
    if original != line:
        return f"was saved in the wrong encoding: write {quote(UNSEEN.sub('', original))}, and {AS_PLAIN_TEXT}"
    return None


def counted_lines(lines: Sequence[NumberedLine]) -> list[NumberedLine]:
    """Return the lines that start with a number or a letter, if those count up, as in "1 zebra" and "2 walrus"."""
    marked = [line for line in lines if MARKER.match(line.text)]
    markers = [re.split(r"[\s._-]", line.text)[0].lower() for line in marked]
    return marked if FIRST_MARKERS.intersection(pairwise(markers)) else []
