"""Finds the input files that a request file names: an image, a video, control videos and actions."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from visualgen.errors import RequestError, quote
from visualgen.request.modes import HINT_KINDS
from visualgen.request.params import MediaRef

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".webm", ".mkv", ".safetensors")
SOURCES = ("image", "video")  # a request starts from one of these at most
LONGEST_PATH = 1024  # a longer text in a hint's place is base64


@dataclass(frozen=True)
class NamedFiles:
    """Files by their role, which is image, video, actions, or a hint's kind."""

    paths: dict[str, Path] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)  # why the caller must supply that file

    @property
    def roles(self) -> list[str]:
        return [*self.paths, *self.missing]

    def add(self, role: str, named: Any, request_path: Path) -> None:
        """Note what a request gives for a role. We fetch no address that stands in a file."""
        local = local_path(named)
        if local:
            self.paths[role] = request_path.parent / local
            return
        verb = "starts from" if role in SOURCES else "names"
        advice = f"save it, and pass that as {flag_for(role)}"
        self.missing[role] = f"{request_path} {verb} {quote(named)}, which is not a file here: {advice}"

    def without(self, roles: list[str]) -> "NamedFiles":
        paths = {role: path for role, path in self.paths.items() if role not in roles}
        return NamedFiles(paths, {role: reason for role, reason in self.missing.items() if role not in roles})

    def under(self, given: dict[str, Path]) -> dict[str, Path]:
        """Merge these files with the caller's, which win. Raises RequestError if one is needed and neither has it."""
        replaced = set(given)
        if replaced.intersection(SOURCES):
            replaced.update(SOURCES)
        for role, reason in self.missing.items():
            if role not in replaced:
                raise RequestError(reason)
        return {role: path for role, path in self.paths.items() if role not in replaced} | given


def flag_for(role: str) -> str:
    """Return how `generate` is given the file of a role."""
    return f"--control {role}=FILE" if role in HINT_KINDS else f"--{role}"


def local_path(named: Any) -> str | None:
    """Return the path that a body gives for a file, or None for anything else."""
    if isinstance(named, dict) and named.get("format") == "path":
        named = named.get("content")
    if isinstance(named, str) and not re.match(r"[a-z]+://|data:", named):
        return named
    return None


def names_a_video(named: Any) -> bool:
    if isinstance(named, dict):
        named = named.get("content")
    return isinstance(named, str) and named.lower().endswith(VIDEO_SUFFIXES)


def take_control(keys: dict[str, Any], kind: str) -> Any:
    """Take the file out of a hint, and return it. None means that the hint is computed, or holds its video itself."""
    hint = keys.get(kind)
    if isinstance(hint, str) and "." in hint and len(hint) <= LONGEST_PATH:  # vLLM-Omni's short form
        keys[kind] = {}
        return hint
    if not isinstance(hint, dict) or "control_path" not in hint:
        return None
    keys[kind] = {key: value for key, value in hint.items() if key != "control_path"}
    if hint["control_path"] is not None and hint.get("control") is not None:
        raise ValueError(f"{kind} has both control and control_path: keep one")
    return hint["control_path"]


def take_files(keys: dict[str, Any], mode: str | None, request_path: Path) -> NamedFiles:
    """Take the keys that name files out of a request's `keys`. `mode` is its model_mode."""
    files = NamedFiles()
    for kind in HINT_KINDS:
        control = take_control(keys, kind)
        if control is not None:
            files.add(kind, control, request_path)
    if keys.get("action_mode") == "forward_dynamics" and "action_path" in keys:  # elsewhere, it is only the answer
        if "action" in keys:
            raise ValueError("it has both action and action_path: keep one")
        files.add("actions", keys.pop("action_path"), request_path)

    needs_video = mode in ("video2video", "inverse_dynamics")
    image = keys.pop("image", None)  # vision_path and input_reference may name either kind
    video = keys.pop("video", None)
    if image and video:
        raise ValueError("it names both an image and a video: keep one")
    if image and mode != "image2video" and (needs_video or names_a_video(image)):
        files.add("video", image, request_path)
    elif image:
        files.add("image", image, request_path)
    elif video:
        files.add("video", video, request_path)
    elif mode == "image2video":
        files.missing["image"] = f"{request_path} has model_mode 'image2video' and no vision_path: pass an image"
    elif needs_video and not any(kind in keys for kind in HINT_KINDS):
        files.missing["video"] = f"{request_path} has model_mode {quote(mode)} and no vision_path: pass --video"
    return files


def with_references(fields: dict[str, Any], references: dict[str, MediaRef]) -> dict[str, Any]:
    """Put an image, a video and control videos, by role, where the fields of `VisualGenParams` take them."""
    fields = dict(fields)
    for role, reference in references.items():
        if role in SOURCES:
            fields[f"{role}_reference"] = reference
            continue
        extra_params = fields.get("extra_params") or {}
        options = extra_params[role] if isinstance(extra_params.get(role), dict) else {}
        fields["extra_params"] = extra_params | {role: options | {"control": reference}}
    return fields
