"""Subjects drawn wrongly on purpose, so that the judge does not pass a blob or a three-wheeled car."""

from dataclasses import replace

import numpy as np

from visualgen.pocket.render import X, Y, coverage, draw_landscape, draw_subject
from visualgen.pocket.world import SUBJECTS, Scene, pick

FLAWS = ("doubled", "mixed", "partial", "smeared")


def draw_flawed(scene: Scene, flaw: str, rng: np.random.Generator, *, slight: bool) -> np.ndarray:
    """One frame. A slight flaw leaves the subject plainly itself; a full one does not."""

    def drawn(dx: float = 0, subject: str = scene.subject) -> np.ndarray:
        canvas = draw_landscape(scene)
        tall = subject in ("robot", "balloon")
        size = scene.size if subject == scene.subject else 36 if tall else 24
        draw_subject(canvas, replace(scene, x=scene.x + dx, subject=subject, size=size))
        return canvas

    def spliced(first: np.ndarray, second: np.ndarray, share: np.ndarray | float) -> np.ndarray:
        return (first + share * (second - first)).astype(np.float32)

    if flaw == "doubled":  # two copies that overlap: too wide, or with parts repeated
        gap = rng.uniform(-5, 5) if slight else rng.uniform(11, 22)
        return spliced(drawn(-gap / 2), drawn(gap / 2), coverage(scene.x - X, 8))
    if flaw == "mixed":
        other = drawn(subject=pick(rng, tuple(name for name in SUBJECTS if name != scene.subject)))
        return spliced(drawn(), other, rng.uniform(0, 0.2) if slight else rng.uniform(0.4, 0.6))
    if flaw == "partial":  # the top or the bottom is missing
        lost = (rng.uniform(-0.1, 0.1) if slight else rng.uniform(0.35, 0.55)) * scene.size
        edge = Y - (scene.ground - scene.size + lost) if rng.integers(2) else scene.ground - lost - Y
        return spliced(drawn(), draw_landscape(scene), coverage(edge, 5))
    reach = 1.5 if slight else rng.uniform(4, 6)
    shifts = [replace(scene, x=scene.x + reach * np.cos(n), ground=scene.ground + reach * np.sin(n)) for n in range(6)]
    canvases = [draw_landscape(scene) for _ in shifts]
    for canvas, shifted in zip(canvases, shifts, strict=True):
        draw_subject(canvas, shifted)
    return np.mean(canvases, axis=0)
