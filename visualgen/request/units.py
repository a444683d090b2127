"""Converts actions between a caller's units and the model's. docs/guides/actions.md explains both.

Neither the wire nor the model scales anything, and actions in the wrong units make a plausible clip. So callers
name their units, and this module converts, warns, and says for the receipt what it did:

    space = action_space("droid_lerobot", units="physical")
    given = space.table_to_model(read_action_table("steps.csv"))   # send given.rows, and show given.warnings
    actions = space.from_model(predicted)
    receipt["units"] = space.record()
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from visualgen.errors import RequestError, quote, suggest
from visualgen.request.action_labels import refuse_other_form, refuse_other_labels, time_warnings
from visualgen.request.action_rows import UNITS, ActionTable
from visualgen.request.action_stats import DROID_STATS, Scaling, StatsLike, read_scaling
from visualgen.request.domains import DOMAINS, POLICY_WIDTH
from visualgen.request.poses import orthonormalize, step_starts, steps_from_poses
from visualgen.request.unit_checks import UNSCALED, model_warnings, physical_warnings, pose_warnings


class ModelActions(NamedTuple):
    rows: np.ndarray  # float32 (steps, width), in the model's units
    warnings: list[str]


@dataclass(frozen=True)
class ActionSpace:
    """The units in which a caller gives and gets one domain's actions."""

    domain_name: str | None
    width: int
    units: str
    scaling: Scaling | None  # None if there are no statistics, or the model takes physical values
    poses: str | None  # the form of the absolute poses that the caller gives in place of steps
    warnings: tuple[str, ...] = ()  # about the choice of units

    def as_steps(self, rows: np.ndarray) -> np.ndarray:
        """Return the caller's rows as actions, still in the caller's units. Only poses change."""
        if self.poses:
            rows = steps_from_poses(rows, self.poses, self.domain_name, self.width)
        if rows.shape[1] != self.width:
            raise RequestError(self._describe_wrong_width(rows))
        return rows

    def table_to_model(self, table: ActionTable, frame_rate: float | None = None) -> ModelActions:
        """Convert a table's rows as `to_model` does, but refuse them if its labels or names contradict the caller."""
        has_two_units = not is_unscaled(self.domain_name, self.width)
        refuse_other_labels(table, self.domain_name, self.units if has_two_units else None)
        given = self.to_model(table.rows, frame_rate)
        if self.poses:
            refuse_other_form(table.names, self.poses, arms=len(step_starts(self.domain_name, self.width)))
        of_times = time_warnings(table, frame_rate or usual_rate(self.domain_name))
        return ModelActions(given.rows, [*table.warnings, *of_times, *given.warnings])

    def to_model(self, rows: np.ndarray, frame_rate: float | None = None) -> ModelActions:
        """Convert the caller's rows, as `read_actions` returns them. The rate is the domain's, unless it is given."""
        rows = self.as_steps(rows)
        check = physical_warnings if self.units == "physical" else model_warnings
        if self.poses:
            check = pose_warnings
        warnings = list(check(self.domain_name, rows, self.scaling, frame_rate or usual_rate(self.domain_name)))
        if self.units == "physical" and self.scaling:
            rows = self.scaling.to_model(rows)
        return ModelActions(rows.astype(np.float32), warnings)

    def from_model(self, rows: np.ndarray) -> np.ndarray:
        """Convert predicted rows to the caller's units, as float32. Physical rotations are made orthonormal."""
        if rows.shape[1] != self.width:
            raise RequestError(f"the model gave actions of {rows.shape[1]} values, where {self.width} were expected")
        if self.units == "model":
            return rows.astype(np.float32)
        rows = rows.astype(np.float64)
        if self.scaling:
            rows = self.scaling.to_physical(rows)
        return orthonormalize(rows, step_starts(self.domain_name, self.width)).astype(np.float32)

    def record(self) -> dict[str, Any]:
        """Describe the conversion, for a receipt's `units`. `scaling` is None if no value was scaled."""
        scaling = None
        if self.scaling and self.units == "physical":
            scaling = {
                "method": self.scaling.method,
                "source": self.scaling.source,
                "offset": self.scaling.offset.tolist(),
                "scale": self.scaling.scale.tolist(),
            }
        return {"units": self.units, "domain": self.domain_name, "poses": self.poses, "scaling": scaling}

    def _describe_wrong_width(self, rows: np.ndarray) -> str:
        problem = f"actions: {self.domain_name or 'the domain'} takes {self.width} values in a row"
        problem += f", but these have {rows.shape[1]}"
        if len(rows) == self.width:
            return f"{problem}. Are rows and columns swapped?"
        if step_starts(self.domain_name, self.width) and rows.shape[1] in (6, 7, 8, 12, 13, 16, 17):
            return f"{problem}. If they are absolute poses, name their form with poses"
        return problem


def action_space(
    domain_name: str | None,
    *,
    units: str | None,
    width: int | None = None,
    stats: StatsLike | None = None,
    scaling: str | None = None,
    poses: str | None = None,
) -> ActionSpace:
    """Settle a caller's units, and refuse options that conflict.

    `units` None, which suits only predicted actions, means physical if that can be done, and else the model's, with
    a warning. `width` is for a domain that has none of its own, and is POLICY_WIDTH for a Policy-DROID checkpoint.
    `stats` and `scaling` are as for `read_scaling`, and `poses` is as for `steps_from_poses`.
    """
    if units is not None and units not in UNITS:
        raise RequestError(f'units must be "physical" or "model" (got {quote(units)}){suggest(units, UNITS)}')
    if poses and units != "physical":
        raise RequestError('poses are in metres, so they need units="physical"')
    width = width or domain_width(domain_name)
    if is_unscaled(domain_name, width):
        if stats is not None or scaling is not None:
            raise RequestError(f"the model takes these actions of {domain_name} unscaled: leave out stats and scaling")
        return ActionSpace(domain_name, width, units or "physical", None, poses)

    found: Scaling | None
    if stats is not None:
        found = read_scaling(stats, width, scaling, first_arm=domain_name == "umi")  # its published file has two
    elif scaling is not None:
        raise RequestError("scaling says how to read stats, so it needs stats")
    else:
        found = built_in_scaling(domain_name, width)
    if found or units == "model":
        return ActionSpace(domain_name, width, units or "physical", found, poses)

    lack = f"the model takes the actions of {domain_name or 'this domain'} scaled, and no statistics were given"
    if units == "physical":
        raise RequestError(f"{lack}: pass those that it was trained with as stats, or use the model's units")
    warning = f'the actions are in the model\'s units, not physical ones: {lack}. Pass stats, or units="model"'
    return ActionSpace(domain_name, width, "model", None, poses, (warning,))


def wire_warnings(domain_name: str | None, rows: np.ndarray, frame_rate: float | None = None) -> Iterator[str]:
    """Warn of finite rows (steps, width), sent in the model's units, that look physical, absolute or out of range."""
    rows = np.asarray(rows, dtype=np.float64)
    scaling = built_in_scaling(domain_name, rows.shape[1])
    yield from model_warnings(domain_name, rows, scaling, frame_rate or usual_rate(domain_name))


def usual_rate(domain_name: str | None) -> float:
    return DOMAINS[domain_name or "no_action"].fps


def find_domain(name: str) -> str:
    """Return a domain's name, or refuse an unknown one."""
    if not isinstance(name, str) or name not in DOMAINS:
        raise RequestError(f"domain {quote(name)} is unknown: choose from {', '.join(DOMAINS)}{suggest(name, DOMAINS)}")
    return name


def domain_width(domain_name: str | None) -> int:
    width = DOMAINS[find_domain(domain_name)].width if domain_name else None
    if width is None:
        raise RequestError(
            f"the actions of {domain_name or 'this domain'} have no fixed width: set raw_action_dim in extra_params"
        )
    return width


def is_unscaled(domain_name: str | None, width: int) -> bool:
    """Say whether physical values are the model's own, as for vehicles, cameras and Policy-DROID's joints."""
    return domain_name in UNSCALED or (domain_name == "droid_lerobot" and width == POLICY_WIDTH)


def built_in_scaling(domain_name: str | None, width: int) -> Scaling | None:
    if domain_name != "droid_lerobot" or width != len(DROID_STATS["q01"]):
        return None
    return replace(read_scaling(DROID_STATS, width), source="DROID's published quantiles")
