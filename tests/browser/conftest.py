"""A real Chromium, driven by Playwright.

With VICEROY_SCREENSHOTS set to a folder, `screenshot(name)` saves the page there.
"""

import os
import shutil
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def browser():
    # One for each module: Playwright keeps an event loop running in this thread while it lives.
    playwright = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        playwright.expect.set_options(timeout=90_000)
        browser = driver.chromium.launch(executable_path=program, args=["--disable-gpu"])
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    context = browser.new_context(viewport={"width": 1400, "height": 860})
    context.set_default_timeout(90_000)
    yield context.new_page()
    context.close()


@pytest.fixture
def screenshot(page):
    def save(name, **options):
        if folder := os.environ.get("VICEROY_SCREENSHOTS"):
            page.screenshot(path=Path(folder) / f"{name}.png", **options)

    return save
