"""What the names of a table's columns say: which are no part of an action, which hold time, and of what axis."""

import re

TIME = re.compile(r"(t|time|timestamp|stamp)(_(s|sec|ms|us|ns))?")
EPISODE = re.compile(r"(episode|demo|traj|trajectory)(_(index|idx|id))?")
# pandas writes its index under no name, and reads that back as "Unnamed: 0". LeRobot adds the last kinds.
COUNTER = re.compile(
    r"|unnamed: 0|index|seq|(frame|step|timestep|task)(_(index|idx|id))?|(next\.)?(done|reward|success)"
)
ORIENTATION = re.compile(r"q|[qr][wxyz]|quat|quaternion|rot|rotation|orientation|roll|pitch|yaw")
ANGLE_AXES = {"roll": "x", "pitch": "y", "yaw": "z"}
USUAL_UNITS = ("m", "rad")
OTHER_UNITS = ("mm", "cm", "deg", "degrees", "°")


def bare(name: object) -> str:
    """Return a column's name in lower case, without a unit in brackets: "Time (s)" is "time"."""
    return re.sub(r"(?<=.)[(\[].*", "", str(name)).strip().lower()


def is_counter(name: object) -> bool:
    """Say whether a column counts rows, time or episodes, or is otherwise no part of an action."""
    return any(kind.fullmatch(bare(name)) for kind in (TIME, EPISODE, COUNTER))


def words_of(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+|°", name.lower())


def is_orientation(name: str) -> bool:
    """Say whether a name, such as qx or pose.orientation.x, is that of a rotation's value."""
    return any(ORIENTATION.fullmatch(word) for word in words_of(name))


def axis_of(name: str) -> str | None:
    """Return the "x", "y", "z" or "w" that a name such as qw, orientation.x or roll (rad) stands for."""
    words = [word for word in words_of(name) if word not in USUAL_UNITS + OTHER_UNITS]
    if not words:
        return None
    letter = ANGLE_AXES.get(words[-1], words[-1][-1])
    return letter if letter in "xyzw" else None
