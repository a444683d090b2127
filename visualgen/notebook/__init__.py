"""Teaching aids for the cookbook. They may change in any release; "Take it home" blocks never use them."""

from visualgen.media.compare import psnr
from visualgen.media.sheet import sheet
from visualgen.notebook.activations import record_attention
from visualgen.notebook.blocks import dim_skipped, record_kept, use_small_blocks
from visualgen.notebook.highlight import prompt_checker
from visualgen.notebook.pictures import filmstrip, save_gif
from visualgen.notebook.planning import estimate, plan
from visualgen.notebook.playground import Playground
from visualgen.notebook.ranks import run_on_ranks
from visualgen.notebook.target import Target, find_repository

__all__ = [
    "Playground",
    "Target",
    "dim_skipped",
    "estimate",
    "filmstrip",
    "find_repository",
    "plan",
    "prompt_checker",
    "psnr",
    "record_attention",
    "record_kept",
    "run_on_ranks",
    "save_gif",
    "sheet",
    "use_small_blocks",
]
