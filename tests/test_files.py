import codecs
import json
import uuid

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from visualgen import files

TEXT = "a:\n  b: café\n"
documents = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text("abc é:#-", max_size=6),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text("abc", min_size=1, max_size=3), inner, max_size=3)
    ),
    max_leaves=12,
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "f").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert files.read_text(tmp_path / "f") == TEXT


# Texts that a detector takes for another encoding when it judges how plausible they look.
AWKWARD = [
    "",
    "a",
    "42",
    ".5",
    "{}",
    "?!",
    "50°C ± 2",
    "# ",
    "🚗🚗",
    "猫犬",
    "é",
    "charset=cp1252",
    "+/v8 x",
    "a\ufeffb",
    "$%" * 3000,
]
MARKS = {
    "utf-8": codecs.BOM_UTF8,
    "utf-16-le": codecs.BOM_UTF16_LE,
    "utf-16-be": codecs.BOM_UTF16_BE,
    "utf-32-le": codecs.BOM_UTF32_LE,
    "utf-32-be": codecs.BOM_UTF32_BE,
}


def assert_reads_and_writes_back(text, mark, encoding):
    data = mark + text.encode(encoding)
    assert files.decode(data) == text
    assert files.find_encoding(data) == (mark, encoding)


@pytest.mark.parametrize("text", AWKWARD, ids=range(len(AWKWARD)))
def test_short_and_odd_texts_are_never_misread(text):
    assert_reads_and_writes_back(text, b"", "utf-8")
    for encoding, mark in MARKS.items():
        assert_reads_and_writes_back(text, mark, encoding)
    for encoding in ("utf-16-le", "utf-16-be"):
        assert_reads_and_writes_back(f"a{text}", b"", encoding)


characters = (st.integers(1, 0xD7FF) | st.integers(0x1F300, 0x1FAFF)).map(chr)


@given(st.lists(characters).map("".join), st.sampled_from(sorted(MARKS)))
def test_any_text_reads_as_it_was_written(text, encoding):
    assert_reads_and_writes_back(text, b"", "utf-8")
    assert_reads_and_writes_back(text, MARKS[encoding], encoding)


@pytest.mark.parametrize(
    "data",
    [
        "café".encode("cp1252"),
        "машина".encode("cp1251"),
        "赤い車".encode("shift_jis"),
        codecs.BOM_UTF8 + "café!".encode("cp1252"),
        "a car".encode("utf-16")[:-1],
        b"\x89PNG\r\n\x1a\n",
    ],
    ids=range(6),
)
def test_other_encodings_and_damaged_files_are_refused_and_not_guessed(data):
    with pytest.raises(ValueError, match="save the file as UTF-8"):
        files.decode(data)


def test_a_missing_or_unreadable_file_is_named(tmp_path):
    (tmp_path / "config.yaml").touch()
    with pytest.raises(ValueError, match=r"there is no file .*did you mean 'config\.yaml'"):
        files.read_text(tmp_path / "config.yml")
    with pytest.raises(ValueError, match=r"cannot read .*directory"):
        files.read_text(tmp_path)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TEXT.encode("cp1252"), "line 2 is not valid UTF-8"),
        ("\ufffd\n\n".encode() + b"\xe9", "line 3 is not valid UTF-8"),
        (b"a" * (2**20 + 1), "limit of 1 MiB"),
    ],
    ids=["cp1252", "joined", "large"],
)
def test_unreadable_text(tmp_path, data, message):
    (tmp_path / "f").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        files.read_text(tmp_path / "f")


@given(documents)
def test_whatever_the_libraries_write_reads_back(document):
    assert files.parse_json(json.dumps(document)) == document
    assert files.parse_yaml(yaml.safe_dump(document)) == document
    assert files.parse_yaml(json.dumps(document)) == document


@given(st.text("[]{}:,-&*!?|>'\"a1 \n\t%@.<\0", max_size=30))
def test_broken_text_raises_only_value_errors(text):
    for parse in (files.parse_json, files.parse_yaml):
        try:
            parse(text)
        except ValueError as error:
            assert str(error)


def test_a_long_run_of_digits_is_text():
    assert len(files.parse_yaml("1" * 200_000 + "x")) == 200_001


def test_yaml_numbers_and_merges():
    assert files.parse_yaml("[1e-3, 1E3, 2.5e2, '1e-3', 0, 0.5]") == [0.001, 1000, 250, "1e-3", 0, 0.5]
    assert files.parse_yaml("a: &x {b: 1, c: 2}\nd: {<<: *x, c: 3}")["d"] == {"b": 1, "c": 3}


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))


@pytest.mark.parametrize(
    ("parse", "text", "message"),
    [
        (files.parse_yaml, "a: 1\nb: 2\na: 3", "line 3: 'a' is already set on line 1"),
        (files.parse_yaml, "a: 010", "base 8"),
        (files.parse_yaml, "a: 16:9", "base 8 or 60"),
        (files.parse_yaml, "a:\n\tb: 1", "line 2.*not tabs"),
        (files.parse_yaml, "a: 1\n---\nb: 2", "single document"),
        (files.parse_yaml, "a: !!python/name:os.getcwd", "constructor"),
        (files.parse_yaml, LAUGHS, "10,000 values"),
        (files.parse_yaml, "&a [*a]", "10,000 values"),
        (files.parse_yaml, "[" * 100_000, "32 levels"),
        (files.parse_json, "[" * 100_000, "32 levels"),
        (files.parse_json, "[" * 33 + "]" * 33, "32 levels"),
        (files.parse_json, '{"a": 1, "a": 2}', "'a' appears twice"),
        (files.parse_json, "```json\n{}\n```", "Markdown fence"),
        (files.parse_json, '{"a": 1,\n}', "line 2.*remove the comma"),
        (files.parse_json, "{\n// a\n}", "no comments"),
        (files.parse_yaml, "a: !!bool x", "not valid YAML"),
        (files.parse_yaml, "a:\xa01\nb: 2", "no-break spaces"),
    ],
    ids=range(17),
)
def test_ambiguous_or_endless_input_is_refused(parse, text, message):
    with pytest.raises(ValueError, match=message):
        parse(text)


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = files.write_atomically(tmp_path / "new/f", b"old")
    with pytest.raises(TypeError):
        files.write_atomically(path, "not bytes")
    assert [entry.read_bytes() for entry in path.parent.iterdir()] == [b"old"]


def test_a_write_keeps_a_link_and_its_targets_mode(tmp_path):
    target = files.write_atomically(tmp_path / "target", b"old")
    target.chmod(0o640)
    (tmp_path / "link").symlink_to(target)
    assert files.write_atomically(tmp_path / "link", b"new").is_symlink()
    assert (target.read_bytes(), target.stat().st_mode & 0o777) == (b"new", 0o640)


def test_only_our_own_partial_files_are_removed(tmp_path):
    for name in (f".{uuid.uuid4().hex}.partial", ".notes.partial"):
        (tmp_path / name).touch()
    files.remove_partial_files(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [".notes.partial"]
