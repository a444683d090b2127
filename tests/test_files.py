import json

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


@pytest.mark.parametrize(
    ("data", "message"),
    [(TEXT.encode("cp1252"), "line 2 is not valid UTF-8"), (b"a" * (2**20 + 1), "limit of 1 MiB")],
    ids=["cp1252", "large"],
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
    ],
    ids=range(16),
)
def test_ambiguous_or_endless_input_is_refused(parse, text, message):
    with pytest.raises(ValueError, match=message):
        parse(text)


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = files.write_atomically(tmp_path / "new/f", b"old")
    with pytest.raises(TypeError):
        files.write_atomically(path, "not bytes")
    assert [entry.read_bytes() for entry in path.parent.iterdir()] == [b"old"]
