"""Shows a data set to a person: as a page to review, as a contact sheet, and in a notebook."""

from visualgen.dataset.review.notebook import notebook_html
from visualgen.dataset.review.overview import write_overview

__all__ = ["notebook_html", "write_overview"]
