"""Teaching aids for the cookbook. They may change in any release; "Take it home" blocks never use them.

Each is imported when it is first asked for, so a notebook loads only the libraries that it uses.
"""

import importlib
from typing import TYPE_CHECKING, Any

from visualgen import _find_exports
from visualgen.cookbook import NOTEBOOK_MODULES, missing_extra

# Type checkers and editors follow these imports. At run time, __getattr__ makes each on first use.
if TYPE_CHECKING:
    from visualgen.media.compare import psnr as psnr
    from visualgen.media.compare import sheet as sheet
    from visualgen.notebook.action_pad import ActionPad as ActionPad
    from visualgen.notebook.attention import dim_skipped as dim_skipped
    from visualgen.notebook.attention import record_attention as record_attention
    from visualgen.notebook.attention import record_kept as record_kept
    from visualgen.notebook.attention import show_kept as show_kept
    from visualgen.notebook.attention import use_small_blocks as use_small_blocks
    from visualgen.notebook.charts import draw_computed_steps as draw_computed_steps
    from visualgen.notebook.charts import draw_formats as draw_formats
    from visualgen.notebook.charts import draw_gains as draw_gains
    from visualgen.notebook.charts import draw_heat_maps as draw_heat_maps
    from visualgen.notebook.charts import draw_layer_errors as draw_layer_errors
    from visualgen.notebook.charts import draw_megabytes as draw_megabytes
    from visualgen.notebook.charts import draw_memory as draw_memory
    from visualgen.notebook.charts import draw_plan as draw_plan
    from visualgen.notebook.charts import draw_shares as draw_shares
    from visualgen.notebook.charts import draw_speed_ups as draw_speed_ups
    from visualgen.notebook.charts import plt as plt
    from visualgen.notebook.charts import work_in_steps as work_in_steps
    from visualgen.notebook.commands import run_command as run_command
    from visualgen.notebook.highlight import prompt_checker as prompt_checker
    from visualgen.notebook.motion import draw_actions as draw_actions
    from visualgen.notebook.motion import draw_seams as draw_seams
    from visualgen.notebook.motion import draw_sound as draw_sound
    from visualgen.notebook.motion import draw_streaks as draw_streaks
    from visualgen.notebook.motion import draw_tracks as draw_tracks
    from visualgen.notebook.notices import warn_once_per_cell as warn_once_per_cell
    from visualgen.notebook.pictures import filmstrip as filmstrip
    from visualgen.notebook.pictures import outline as outline
    from visualgen.notebook.pictures import read_frames as read_frames
    from visualgen.notebook.pictures import save_gif as save_gif
    from visualgen.notebook.pictures import show_differences as show_differences
    from visualgen.notebook.planning import estimate as estimate
    from visualgen.notebook.planning import plan as plan
    from visualgen.notebook.playground import Playground as Playground
    from visualgen.notebook.ranks import run_on_ranks as run_on_ranks
    from visualgen.notebook.rewording import draw_rewording as draw_rewording
    from visualgen.notebook.samples import find_repository as find_repository
    from visualgen.notebook.samples import sample as sample
    from visualgen.notebook.servers import Target as Target
    from visualgen.notebook.servers import choose_model as choose_model
    from visualgen.notebook.servers import start_server as start_server
    from visualgen.notebook.upsampling import compare_leaves as compare_leaves
    from visualgen.notebook.upsampling import draw_accepted as draw_accepted
    from visualgen.notebook.upsampling import draw_leaves as draw_leaves
    from visualgen.notebook.upsampling import draw_tree as draw_tree
    from visualgen.notebook.upsampling import pick_tree as pick_tree
    from visualgen.notebook.upsampling import record_drafts as record_drafts
    from visualgen.notebook.upsampling import tokens_per_step as tokens_per_step

_HOMES = _find_exports(__file__)
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'visualgen.notebook' has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(_HOMES[name]), name)
    except ModuleNotFoundError as error:
        library = (error.name or "").partition(".")[0]
        if library not in NOTEBOOK_MODULES:
            raise
        raise ModuleNotFoundError(missing_extra(name, [library])) from None


def __dir__() -> list[str]:
    return __all__
