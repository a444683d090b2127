"""The scorers that come with visualgen. Each is called as `scorer(clip, row)`, and returns named numbers.

A clip is a path, bytes, a result or a uint8 array, and may be a still. A row is a dict of the prompt, the labels and
the paths of the inputs. A number that does not apply is left out. Importing this loads no torch.
"""

from visualgen.scorers.detection import Objects
from visualgen.scorers.edge_match import edges
from visualgen.scorers.movement import motion
from visualgen.scorers.pocket_match import judge
from visualgen.scorers.similarity import Duplicates, Likeness

__all__ = ["Duplicates", "Likeness", "Objects", "edges", "judge", "motion"]
