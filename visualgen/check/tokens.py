"""Counts a prompt's tokens with `tokenizers` alone, since importing transformers takes seconds."""

from functools import cache
from pathlib import Path
from typing import Any

from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from visualgen.checkpoint.reader import read_json
from visualgen.files import read_text
from visualgen.request.plan import Plan
from visualgen.request.prompts import chat_turns


@cache
def load(folder: Path) -> tuple[Any, Any]:
    if (folder / "chat_template.jinja").exists():
        template = read_text(folder / "chat_template.jinja")
    else:
        name = "chat_template.json" if (folder / "chat_template.json").exists() else "tokenizer_config.json"
        template = read_json(folder / name)["chat_template"]
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    return Tokenizer.from_file(str(folder / "tokenizer.json")), jinja.from_string(template)


def list_tokens(folder: Path, text: str, plan: Plan) -> list[str]:
    """The tokens before truncation, without the two that close every prompt."""
    tokenizer, template = load(folder)
    chat = template.render(
        messages=chat_turns(text, plan.output_type, plan.use_system_prompt),
        add_generation_prompt=True,
        add_vision_id=False,
    )
    return tokenizer.encode(chat, add_special_tokens=False).tokens
