"""A real Chromium, driven by Playwright, for the playground's tests and the site's."""

import shutil
from contextlib import contextmanager

import pytest

BROWSER = shutil.which("google-chrome") or shutil.which("chromium")
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
PATIENCE_MS = 120_000

needs_browser = pytest.mark.skipif(not BROWSER, reason="needs Chromium")


@contextmanager
def open_browser(*flags, **options):
    """A browser context with these options of Playwright's."""
    from playwright.sync_api import expect, sync_playwright  # only the slow tests install it

    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        context = playwright.chromium.launch(executable_path=BROWSER, args=[*QUIET, *flags]).new_context(**options)
        context.set_default_timeout(PATIENCE_MS)
        yield context
