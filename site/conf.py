"""Sphinx's settings for `make site`. The source folder is the repository, so links read as they do on GitHub."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent))

project = html_title = "visualgen"
extensions = ["myst_nb", "book", "message_search", "small_screens"]

root_doc = "README"
include_patterns = ["README.md", "cookbooks/*.ipynb", "cookbooks/README.md", "docs/**.md"]
exclude_patterns = [".*", "build", "outputs"]

myst_heading_anchors = 4
nb_execution_mode = "off"
nb_merge_streams = True
nb_render_markdown_format = "myst"  # the default has no tables
smartquotes = False  # they would turn --flag into a dash
highlight_language = "text"

html_theme = "furo"
html_copy_source = False
html_show_copyright = False
html_static_path = ["static"]
html_css_files = ["book.css"]
