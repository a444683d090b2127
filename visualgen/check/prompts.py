"""Checks a prompt file against a guardrail and a model, and rewords its false positives."""

import difflib
import re
import stat
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from visualgen.check.report import Section
from visualgen.checkpoint.reader import Checkpoint
from visualgen.errors import RequestError
from visualgen.files import MAX_TEXT_BYTES, decode, find_encoding, read_bytes, write_atomically
from visualgen.guardrail import Guardrail
from visualgen.guardrail.findings import Finding
from visualgen.guardrail.rewording import reword
from visualgen.hints import quote
from visualgen.request.params import VisualGenParams
from visualgen.request.prompts import as_object, read_prompt, vocabulary_warnings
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
    negative, document = field == "negative_prompt", as_object(prompt) or {}
    if "comprehensive_t2i_caption" in document:  # only the image layout has this key
        params = params.model_copy(update={"extra_params": {"output_type": "image"}, "num_frames": None})
    plan = resolve(
        "" if negative else prompt,
        params.model_copy(update={"negative_prompt": prompt if negative else None}),
        checkpoint,
    )
    section.notes += plan.warnings
    if document.get("resolution", (size := {"W": plan.width, "H": plan.height})) != size:
        section.notes.append(f"its resolution does not set the size: the request's {plan.width}x{plan.height} does")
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


def fix_file(section: Section, path: Path, field: str, findings: list[Finding], options: PromptOptions) -> None:
    """Rewrites only the reworded phrases: encoding, line ends and layout stay as they are."""
    if field == "prompt" and not options.fix_positive:
        section.notes.append(
            "not reworded, since that changes the picture: pass --fix_positive (or --negative, if it is one)"
        )
        return
    data = read_bytes(path, MAX_TEXT_BYTES)
    old = decode(data)
    # Places are found afresh in the file's own spelling, which may have other spaces and escapes.
    new = reword(old, field, findings if as_object(old) is not None else options.find(old, field))
    left = [finding for finding in findings if not finding.suggestion]
    if left := left or [*options.find(new, field), *Guardrail().check(new).findings]:
        section.notes.append(f"not reworded, since {quote(left[0].text)} is not a known false positive")
        return
    if not path.stat().st_mode & stat.S_IWUSR:
        section.notes.append("not reworded, since the file is read-only")
        return
    mark, encoding = find_encoding(data)
    write_atomically(path, mark + new.encode(encoding))
    lines = difflib.unified_diff(old.splitlines(), new.splitlines(), str(path), f"{path} (reworded)", n=0, lineterm="")
    section.diff = "\n".join(lines)
    section.notes += (f"reworded {finding}" for finding in findings)


def check_prompt(path: Path, options: PromptOptions, checkpoint: Checkpoint | None, params: VisualGenParams) -> Section:
    negative = options.negative or re.search(r"^neg(ative)?$|(?<![a-z])neg(ative)?[ _-]?prompt", path.stem.lower())
    field = "negative_prompt" if negative else "prompt"
    section = Section(str(path), field.replace("_", " "))
    try:
        prompt = read_prompt(path)
        refuse(list(text_problems(**{field: prompt})))
        findings = options.find(prompt, field)
        if findings and options.fix:
            fix_file(section, path, field, findings, options)
            prompt = read_prompt(path)
            findings = options.find(prompt, field)
        for finding in findings:
            section.fail(finding, **asdict(finding))
        section.unknown += filter(None, [options.blind_spot])
        if checkpoint:
            check_fit(section, prompt, field, checkpoint, params)
    except RequestError as error:
        section.fail(str(error).removeprefix(f"{path}: "))
    return section
