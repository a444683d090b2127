"""Teaching aids for the cookbook. They may change in any release; "Take it home" blocks never use them.

Each is imported when it is first asked for, so a notebook loads only the libraries that it uses.
"""

import importlib
from typing import Any

from visualgen.cookbook import NOTEBOOK_MODULES, missing_extra

_HOMES = {
    "Playground": "notebook.playground",
    "Target": "notebook.target",
    "choose_model": "notebook.choice",
    "compare_leaves": "notebook.leaves",
    "dim_skipped": "notebook.attention",
    "draw_accepted": "notebook.drafts",
    "draw_computed_steps": "notebook.caches",
    "draw_formats": "notebook.charts",
    "draw_gains": "notebook.caches",
    "draw_heat_maps": "notebook.charts",
    "draw_layer_errors": "notebook.charts",
    "draw_leaves": "notebook.leaves",
    "draw_megabytes": "notebook.layouts",
    "draw_memory": "notebook.charts",
    "draw_plan": "notebook.layouts",
    "draw_rewording": "notebook.rewording",
    "draw_shares": "notebook.layouts",
    "draw_speed_ups": "notebook.charts",
    "draw_tree": "notebook.drafts",
    "estimate": "notebook.planning",
    "filmstrip": "notebook.pictures",
    "find_repository": "notebook.target",
    "pick_tree": "notebook.drafts",
    "plan": "notebook.planning",
    "plt": "notebook.plots",
    "prompt_checker": "notebook.highlight",
    "psnr": "media.compare",
    "record_attention": "notebook.attention",
    "record_drafts": "notebook.drafts",
    "record_kept": "notebook.attention",
    "run_command": "notebook.commands",
    "run_on_ranks": "notebook.ranks",
    "sample": "notebook.samples",
    "save_gif": "notebook.pictures",
    "sheet": "media.compare",
    "show_differences": "notebook.differences",
    "show_kept": "notebook.attention",
    "start_server": "notebook.servers",
    "tokens_per_step": "notebook.drafts",
    "use_small_blocks": "notebook.attention",
    "warn_once_per_cell": "notebook.notices",
    "work_in_steps": "notebook.caches",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'visualgen.notebook' has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"visualgen.{_HOMES[name]}"), name)
    except ModuleNotFoundError as error:
        library = (error.name or "").partition(".")[0]
        if library not in NOTEBOOK_MODULES:
            raise
        raise ModuleNotFoundError(missing_extra(name, [library])) from None


def __dir__() -> list[str]:
    return __all__
