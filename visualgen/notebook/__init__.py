"""Teaching aids for the cookbook. They may change in any release; "Take it home" blocks never use them."""

from visualgen.media.sheet import sheet
from visualgen.notebook.activations import record_attention
from visualgen.notebook.highlight import prompt_checker
from visualgen.notebook.pictures import filmstrip, save_gif
from visualgen.notebook.playground import Playground
from visualgen.notebook.target import Target, find_repository

__all__ = [
    "Playground",
    "Target",
    "filmstrip",
    "find_repository",
    "prompt_checker",
    "record_attention",
    "save_gif",
    "sheet",
]
