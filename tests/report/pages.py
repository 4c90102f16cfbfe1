"""What the tests of the pages look for in them. Without playwright, a module that imports this is skipped."""

import pytest

playwright = pytest.importorskip("playwright.sync_api", reason="the page tests need playwright")
expect = playwright.expect


def names(page):
    return page.locator(".node .name")


def selected(page):
    return page.locator("#detail header code")


def marked(page):
    return page.locator("#code .hit code")


def close_viewer(page):
    """Presses Esc, and waits until the address no longer names a file."""
    expect(page.locator("#viewer")).to_be_visible()
    page.keyboard.press("Escape")
    page.wait_for_function("() => !location.hash.includes('file=')")
