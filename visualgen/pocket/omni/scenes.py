"""Sets the world up from a sentence, for notebooks that compare a prediction with the truth."""

from dataclasses import replace
from typing import Any

import numpy as np

from visualgen.pocket.omni.drivers import FLAG_COLUMNS
from visualgen.pocket.omni.words import VOCABULARY, build_tokenizer
from visualgen.pocket.omni.world import World
from visualgen.pocket.world import draw_scene

LEAST_FLAG_DISTANCE = 15  # pixels from the subject


def place_flag(world: World, rng: np.random.Generator) -> World:
    """Put up the flag where the subject has some way to go."""
    while True:
        flag = rng.uniform(*FLAG_COLUMNS)
        if abs(flag - world.scene.x) >= LEAST_FLAG_DISTANCE:
            return replace(world, flag=flag)


def make_world(prompt: str, *, seed: int = 0) -> World:
    """Draw a world with the subject, colour, time of day and flag that a prompt names. The seed decides the rest."""
    words = build_tokenizer().tokenize(prompt)
    named: dict[str, Any] = {}
    for attribute in ("subject", "colour", "time"):
        for word in reversed(words):  # so that the first one stays
            if word in VOCABULARY[attribute]:
                named[attribute] = word
    rng = np.random.default_rng(seed)
    scene = draw_scene(rng, allow_held_out=True)
    while scene.subject != named.get("subject", scene.subject):  # its size goes with its kind
        scene = draw_scene(rng, allow_held_out=True)
    world = World(replace(scene, **named))
    return place_flag(world, rng) if "flag" in words else world
