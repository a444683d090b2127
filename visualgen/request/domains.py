"""The robots and vehicles whose actions Cosmos3 knows, with the defaults that trtllm-serve has for each."""

from typing import NamedTuple


class Domain(NamedTuple):
    id: int  # picks a row of the model's action projections
    width: int | None  # values in one action; None if the request must say
    chunk_size: int = 16  # actions that the model takes at once
    fps: float = 24.0
    resolution: int = 480  # the tier of its canvas


DOMAINS = {
    "no_action": Domain(0, None),
    "av": Domain(1, 9, chunk_size=60, fps=10.0),
    "camera_pose": Domain(2, 9, chunk_size=60, fps=30.0),
    "hand_pose": Domain(3, 57),
    "pusht": Domain(4, 2, fps=10.0, resolution=256),
    "libero": Domain(5, None, fps=10.0, resolution=256),
    "umi": Domain(6, 10, fps=10.0),
    "bridge_orig_lerobot": Domain(7, 10, fps=5.0),
    "droid_lerobot": Domain(8, 10, fps=15.0),
    "robomind-franka": Domain(8, 10, fps=15.0),
    "galbot": Domain(9, 30, fps=10.0),
    "robomind-franka-dual": Domain(12, 20, fps=15.0),
    "robomind-ur": Domain(13, 10, fps=15.0),
    "agibotworld": Domain(15, 29, fps=10.0),
    "agibot_gear_gripper": Domain(15, 29, fps=10.0),
    "agibot_gear_gripper_ext": Domain(15, 29, fps=10.0),
    "fractal": Domain(20, 10, fps=5.0),
    # trtllm-serve has no names for these: it takes them by id and width.
    "xdof_yam": Domain(16, 20),
    "robotwin": Domain(17, 14),
    "drawanything": Domain(21, 3),
    "behavior1k_lerobot": Domain(22, 23),
    "maniparena": Domain(23, 20),
}
UNNAMED_UPSTREAM = ("xdof_yam", "robotwin", "drawanything", "behavior1k_lerobot", "maniparena")
POLICY_WIDTH = 8  # a Policy-DROID checkpoint's actions are 7 joint positions and a gripper, unscaled


def name_of(domain_id: int) -> str | None:
    """Return the first name of a domain's id, or None if it has none."""
    return next((name for name, domain in DOMAINS.items() if domain.id == domain_id), None)
