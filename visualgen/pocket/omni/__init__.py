"""How `pocket-omni` is made and scored. It is the teacher, trained on in a world where motion follows actions.

Notebooks take the truth from here: `make_world(prompt).play(actions)` is what really happens, and `track` reads a clip.
"""

from visualgen.pocket.omni.drivers import leap, stops_at_flag
from visualgen.pocket.omni.scenes import make_world
from visualgen.pocket.omni.tracking import find_thuds, track

__all__ = ["find_thuds", "leap", "make_world", "stops_at_flag", "track"]
