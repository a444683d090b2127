"""Checks a prompt file against a guardrail and a model, and rewords its false positives."""

import difflib
import json
import re
import stat
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from visualgen.check.report import Section
from visualgen.checkpoint.reader import Checkpoint
from visualgen.errors import RequestError, quote
from visualgen.files import MAX_TEXT_BYTES, decode, find_encoding, read_bytes, write_atomically
from visualgen.guardrail import Guardrail
from visualgen.guardrail.findings import KEY, Finding, describe, notes_of, split_fields
from visualgen.guardrail.rewording import reword
from visualgen.request.params import MediaRef, VisualGenParams
from visualgen.request.prompt_files import Text, read_prompt_file, read_text_only, read_texts, unused_warning
from visualgen.request.prompts import as_object, object_or_none, vocabulary_warnings
from visualgen.request.resolve import refuse, resolve, text_problems

Find = Callable[[str, str], list[Finding]]  # (the prompt's text, its field name)


@dataclass(frozen=True)
class PromptOptions:
    find: Find
    blind_spot: str  # why finding nothing would not mean that the prompt passes
    negative: bool
    fix: bool
    fix_positive: bool


def check_fit(section: Section, prompt: str, field: str, checkpoint: Checkpoint, params: VisualGenParams) -> None:
    from visualgen.check.tokens import list_tokens

    if not checkpoint.is_cosmos3:
        section.notes.append(
            f"its tokens are counted for Cosmos3 only; on {checkpoint.family.name} a receipt warns of a cut"
        )
        return
    negative = field == "negative_prompt"
    extras = params.extra_params or {}
    is_image_layout = "comprehensive_t2i_caption" in (object_or_none(prompt) or {})  # no other has this key
    if is_image_layout and "output_type" not in extras and not params.image_reference:
        params = params.model_copy(update={"extra_params": extras | {"output_type": "image"}, "num_frames": None})
    if negative:
        plan = resolve("", params.model_copy(update={"negative_prompt": prompt}), checkpoint)
    else:
        plan = resolve(prompt, params, checkpoint)
    section.notes += plan.warnings
    try:
        tokens = list_tokens(
            checkpoint.location.folder / "text_tokenizer", plan.negative_text if negative else plan.prompt_text, plan
        )
    except Exception as error:  # tokenizers raises plain Exception
        section.unknown.append(
            f"the token count, as the model's tokenizer.json or chat template cannot be used: {error}"
        )
        return
    count, limit = len(tokens) + 2, plan.max_sequence_length
    section.facts["tokens"] = count
    if count > limit:
        section.fail(f"the last {count - limit} of its {count} tokens would be cut: max_sequence_length is {limit}")
    if (vocabulary := checkpoint.profile.vocabulary) and not negative:
        understood = [token for token in tokens if any(token in words for words in vocabulary.values())]
        section.facts["understood"] = understood
        section.notes += vocabulary_warnings(understood, vocabulary)


def reword_in_body(source: str, key: str, field: str, findings: list[Finding]) -> tuple[str, str]:
    """A request body's source with one of its texts reworded, and that text as it now reads."""
    name = next(piece for piece in split_fields(source, "body") if piece.name == f"body.{key}{KEY}")
    after_colon = source.index(":", name.places[-1]) + 1
    start = len(source) - len(source[after_colon:].lstrip())
    value, end = json.JSONDecoder().raw_decode(source, start)
    written = source[start:end]
    if isinstance(value, str):  # it may hold JSON in turn, which is then escaped twice
        text = reword(value, field, findings)
        written = json.dumps(text, ensure_ascii=written.isascii())
    else:
        text = reword(written, field, findings)
        written = text
    return source[:start] + written + source[end:], text


def fix_file(section: Section, text: Text, field: str, findings: list[Finding], options: PromptOptions) -> None:
    """Rewrites only the reworded phrases: encoding, line ends and layout stay as they are."""
    if field == "prompt" and not options.fix_positive:
        section.notes.append(
            "not reworded, since that changes the picture: pass --fix_positive (or --negative, if it is one)"
        )
        return
    path = text.path
    data = read_bytes(path, MAX_TEXT_BYTES)
    old = decode(data)
    if text.key:
        new, reworded = reword_in_body(old, text.key, field, findings)
    else:
        # Places are found afresh in the file's own spelling, which may have other spaces and escapes.
        new = reword(old, field, findings if as_object(old) is not None else options.find(old, field))
        reworded = new
    left = [finding for finding in findings if not finding.suggestion]
    if left := left or [*options.find(reworded, field), *Guardrail().check(reworded).findings]:
        section.notes.append(f"not reworded, since {quote(left[0].text)} is not a known false positive")
        return
    if not path.stat().st_mode & stat.S_IWUSR:
        section.notes.append("not reworded, since the file is read-only")
        return
    mark, encoding = find_encoding(data)
    write_atomically(path, mark + new.encode(encoding))
    lines = difflib.unified_diff(old.splitlines(), new.splitlines(), str(path), f"{path} (reworded)", n=0, lineterm="")
    section.diff = "\n".join([*section.diff.splitlines(), *lines])
    section.notes += (f"reworded {describe(finding)}" for finding in findings)


def check_words(section: Section, path: Path, role: str, options: PromptOptions) -> None:
    """Screen each text of the file, which has two if it is a request with a negative prompt."""
    for field, text in read_texts(path, role).items():
        refuse(list(text_problems(**{field: text.value})))
        findings = options.find(text.value, field)
        if findings and options.fix:
            fix_file(section, text, field, findings, options)
            findings = options.find(read_texts(path, role)[field].value, field)
        for finding in findings:
            section.fail(describe(finding), **asdict(finding))
        section.notes += notes_of(findings)
    section.unknown += filter(None, [options.blind_spot])


def read_request(section: Section, path: Path, flags: VisualGenParams) -> tuple[str, VisualGenParams]:
    """The file's prompt, and the settings that `generate` would run it with."""
    request = read_prompt_file(path)
    section.notes += unused_warning(path, request.unused)
    if request.missing_image:
        section.notes.append(request.missing_image)
    params = VisualGenParams(**request.under(flags.model_dump(exclude_unset=True)))
    if request.image:
        params.image_reference = MediaRef(str(request.image), "path")
    return request.prompt, params


def check_prompt(path: Path, options: PromptOptions, checkpoint: Checkpoint | None, params: VisualGenParams) -> Section:
    negative = options.negative or re.search(r"^neg(ative)?$|(?<![a-z])neg(ative)?[ _-]?prompt", path.stem.lower())
    field = "negative_prompt" if negative else "prompt"
    section = Section(str(path), field.replace("_", " "))
    try:
        check_words(section, path, field, options)
        if negative:
            prompt, warnings = read_text_only(path, field)
            section.notes += warnings
        else:
            prompt, params = read_request(section, path, params)
        if checkpoint:
            check_fit(section, prompt, field, checkpoint, params)
    except RequestError as error:
        section.fail(str(error).removeprefix(f"{path}: "))
    return section
