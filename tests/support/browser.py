"""Headless Chromium that reaches nothing but files and 127.0.0.1."""

from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.support.processes import program


@contextmanager
def browser_page(width=1500, height=1000):
    arguments = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=arguments)
        page = browser.new_page(viewport={"width": width, "height": height})
        page.set_default_timeout(90_000)
        yield page
        browser.close()
