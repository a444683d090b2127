"""Checks a request's inputs: a prompt against a guardrail and a model, and an image as a clip's first frame."""

import difflib
import json
import re
import stat
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

from visualgen.check.clips import describe_mode, params_of
from visualgen.check.report import CheckResult
from visualgen.checkpoint.index import read_json
from visualgen.checkpoint.reader import Checkpoint
from visualgen.errors import RequestError, quote
from visualgen.files import MAX_TEXT_BYTES, decode, find_encoding, read_bytes, read_text, write_atomically
from visualgen.guardrail import Guardrail
from visualgen.guardrail.findings import KEY, Finding, describe, notes_of, split_fields
from visualgen.guardrail.lists import GATED, load_lists
from visualgen.guardrail.nvidia import NvidiaMatcher
from visualgen.guardrail.rewording import reword
from visualgen.media.images import MAX_IMAGE_BYTES, open_image, to_rgb
from visualgen.request.params import MediaRef, VisualGenParams
from visualgen.request.plan import Plan
from visualgen.request.prompt_files import Text, read_prompt_file, read_text_only, read_texts, unused_warning
from visualgen.request.prompts import as_object, chat_turns, object_or_none, vocabulary_warnings
from visualgen.request.refusals import text_problems
from visualgen.request.resolve import resolve
from visualgen.request.setups.common import refuse
from visualgen.request.warm_up import with_stand_in_image

Find = Callable[[str, str], list[Finding]]  # takes the prompt's text and its field's name
NEGATIVE_NAME = re.compile(r"^neg(ative)?$|(?<![a-z])neg(ative)?[ _-]?prompt")
CLOSING_TOKENS = 2  # that the model adds to every prompt


@dataclass(frozen=True, kw_only=True)
class PromptOptions:
    find: Find
    blind_spot: str  # why finding nothing would not mean that the prompt passes
    negative: bool
    fix: bool
    fix_positive: bool


def choose_matcher(blocklist: Path | None, *, nvidia: bool) -> tuple[Find, str]:
    """Return the matcher, and why it cannot vouch for a prompt in which it finds nothing ("" if it can)."""
    if not nvidia:
        return Guardrail(blocklist=blocklist)._find, ""
    if blocklist is None:
        blind_spot = f"whether NVIDIA's lists pass it: two entries are public. Pass your copy as --blocklist. {GATED}"
        return NvidiaMatcher(None).find, blind_spot
    matcher = NvidiaMatcher(load_lists(blocklist))
    return matcher.find, "" if matcher.complete else "custom/ is empty, so NVIDIA's censor uses a list of its own"


# Counting tokens.


@cache
def load_tokenizer(folder: Path) -> tuple[Any, Any]:
    """Load a tokenizer and its chat template with `tokenizers` alone, since importing transformers takes seconds."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment
    from tokenizers import Tokenizer

    if (folder / "chat_template.jinja").exists():
        template = read_text(folder / "chat_template.jinja")
    else:
        name = "chat_template.json" if (folder / "chat_template.json").exists() else "tokenizer_config.json"
        template = read_json(folder / name)["chat_template"]
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    return Tokenizer.from_file(str(folder / "tokenizer.json")), jinja.from_string(template)


def list_tokens(folder: Path, text: str, plan: Plan) -> list[str]:
    """List a text's tokens before any are cut, without the closing ones."""
    tokenizer, template = load_tokenizer(folder)
    turns = chat_turns(text, plan.output_type, plan.use_system_prompt)
    chat = template.render(messages=turns, add_generation_prompt=True, add_vision_id=False)
    return tokenizer.encode(chat, add_special_tokens=False).tokens


def resolve_text(text: str, field: str, checkpoint: Checkpoint, params: VisualGenParams) -> Plan:
    """Resolve the request that a text is meant for: a still, if it is in the layout of a still's caption."""
    if checkpoint.policy and not (params.image_reference or params.video_reference):  # it makes nothing without one
        params = with_stand_in_image(params, checkpoint)
    extras = params.extra_params or {}
    is_image_layout = "comprehensive_t2i_caption" in (object_or_none(text) or {})  # no other has this key
    if is_image_layout and "output_type" not in extras and not params.image_reference:
        params = params.model_copy(update={"extra_params": extras | {"output_type": "image"}, "num_frames": None})
    if field == "negative_prompt":
        return resolve("", params.model_copy(update={"negative_prompt": text}), checkpoint)
    return resolve(text, params, checkpoint)


def check_tokens(result: CheckResult, text: str, field: str, checkpoint: Checkpoint, params: VisualGenParams) -> None:
    """Count a text's tokens, fail if any would be cut, and say which words a small model understands."""
    if not checkpoint.is_cosmos3:
        family = checkpoint.family.name
        result.notes.append(f"its tokens are counted for Cosmos3 only; on {family} a receipt warns of a cut")
        return
    plan = resolve_text(text, field, checkpoint, params)
    result.notes += plan.warnings
    describe_mode(result, plan)
    final_text = plan.prompt_text if field == "prompt" else plan.negative_text
    try:
        tokens = list_tokens(checkpoint.location.folder / "text_tokenizer", final_text, plan)
    except Exception as error:  # tokenizers raises plain Exception
        result.unknown.append(
            f"the token count, as the model's tokenizer.json or chat template cannot be used: {error}"
        )
        return

    count = len(tokens) + CLOSING_TOKENS
    limit = plan.max_sequence_length
    result.facts.tokens = count
    if count > limit:
        result.fail(f"the last {count - limit} of its {count} tokens would be cut: max_sequence_length is {limit}")
    vocabulary = checkpoint.profile.vocabulary
    if vocabulary and field == "prompt":
        understood = [token for token in tokens if any(token in words for words in vocabulary.values())]
        result.facts.understood = understood
        result.notes += vocabulary_warnings(understood, vocabulary)


# Screening words, and rewording false positives.


def reword_in_body(source: str, key: str, field: str, findings: list[Finding]) -> tuple[str, str]:
    """Reword one text in a request body's source. Return the new source, and that text as it now reads."""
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


def fix_file(result: CheckResult, text: Text, field: str, findings: list[Finding], options: PromptOptions) -> None:
    """Rewrite the phrases that were found, if that clears every finding. Encoding, line ends and layout stay."""
    if field == "prompt" and not options.fix_positive:
        result.notes.append(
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

    remaining = [finding for finding in findings if not finding.suggestion]
    if not remaining:
        remaining = [*options.find(reworded, field), *Guardrail().check(reworded).findings]
    if remaining:
        result.notes.append(f"not reworded, since {quote(remaining[0].text)} is not a known false positive")
        return
    if not path.stat().st_mode & stat.S_IWUSR:
        result.notes.append("not reworded, since the file is read-only")
        return

    mark, encoding = find_encoding(data)
    write_atomically(path, mark + new.encode(encoding))
    lines = difflib.unified_diff(old.splitlines(), new.splitlines(), str(path), f"{path} (reworded)", n=0, lineterm="")
    result.diff = "\n".join([*result.diff.splitlines(), *lines])
    result.notes += [f"reworded {describe(finding)}" for finding in findings]


def check_words(result: CheckResult, path: Path, role: str, options: PromptOptions) -> None:
    """Screen each text of the file, which has two if it is a request with a negative prompt."""
    for field, text in read_texts(path, role).items():
        refuse(list(text_problems(**{field: text.value})))
        findings = options.find(text.value, field)
        if findings and options.fix:
            fix_file(result, text, field, findings, options)
            findings = options.find(read_texts(path, role)[field].value, field)
        for finding in findings:
            result.fail(describe(finding), **asdict(finding))
        result.notes += notes_of(findings)
    if options.blind_spot:
        result.unknown.append(options.blind_spot)


# Whole files.


def read_request(
    result: CheckResult, path: Path, flags: VisualGenParams, checkpoint: Checkpoint | None
) -> tuple[str, VisualGenParams]:
    """Read the file's prompt, and the settings that `generate` would run it with."""
    request = read_prompt_file(path)
    result.notes += unused_warning(path, request.unused)
    result.notes += request.files.missing.values()
    extras = request.settings.get("extra_params", {})
    can_do_without = request.files.missing.keys() <= {"image"} and "action_mode" not in extras
    if checkpoint and request.files.missing and not can_do_without:
        result.unknown.append("whether the model takes its settings, as they depend on a file that is not here")
        return request.prompt, flags
    params, warnings = params_of(request, flags, checkpoint)
    result.notes += warnings
    return request.prompt, params


def check_prompt(
    path: Path, options: PromptOptions, checkpoint: Checkpoint | None, params: VisualGenParams
) -> CheckResult:
    """Screen a prompt file's words and, for a model, check its length and its settings."""
    is_negative = options.negative or NEGATIVE_NAME.search(path.stem.lower())
    field = "negative_prompt" if is_negative else "prompt"
    result = CheckResult(name=str(path), kind="negative prompt" if is_negative else "prompt")
    try:
        check_words(result, path, field, options)
        if is_negative:
            text, warnings = read_text_only(path, field)
            result.notes += warnings
        else:
            text, params = read_request(result, path, params, checkpoint)
        if checkpoint:
            check_tokens(result, text, field, checkpoint, params)
    except RequestError as error:
        result.fail(str(error).removeprefix(f"{path}: "))
    return result


def check_image(path: Path, checkpoint: Checkpoint | None, params: VisualGenParams) -> CheckResult:
    """Decode an image and, for a model, say how it would be cropped and scaled."""
    result = CheckResult(name=str(path), kind="image")
    try:
        data = read_bytes(path, MAX_IMAGE_BYTES)
        if checkpoint is None:
            image, conversions = to_rgb(open_image(data))
            result.facts.size = f"{image.width}x{image.height}"
            result.notes += [*conversions, "pass --model to see the crop"]
            return result
        params = with_stand_in_image(params, checkpoint)  # for the state that a policy is told with it
        plan = resolve("", params.model_copy(update={"image_reference": MediaRef(data, "bytes")}), checkpoint)
    except ValueError as error:
        result.fail(error)
        return result
    assert plan.image
    width, height = plan.image.size
    result.facts.size = f"{width}x{height}"
    result.facts.crop = dict(zip(("left", "top", "right", "bottom"), plan.image.crop, strict=True))
    result.facts.scaled_to = f"{plan.width}x{plan.height}"
    result.notes += [*plan.image.conversions, *plan.warnings]
    return result
