"""Opens a report in Debian's Chromium, which has no network."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tensortap.trials import create_trial
from tensortap.trials.report import report
from tests.support import missing


def opened(folder, *trials, **device):
    return page_of(folder, report(*map(create_trial, trials)).html, **device)


@contextmanager
def page_of(folder, html, **device):
    """Fails if the page asks for anything or logs anything."""
    if not (chromium := shutil.which("chromium")):
        missing("There is no chromium on PATH. Debian's package of that name has it.")
    (file := folder / "report.html").write_bytes(html)
    flags = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"]
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=flags) as browser:
        page = browser.new_page(**{"viewport": {"width": 1360, "height": 900}, **device}, offline=True)
        heard = []
        page.on("request", lambda request: request.url.startswith(("data:", file.as_uri())) or heard.append(request))
        page.on("console", lambda message: heard.append(message.text))
        page.on("pageerror", lambda error: heard.append(error.stack))
        page.goto(file.as_uri())
        page.wait_for_selector("body[data-drawn]", timeout=120_000)
        yield page
        assert heard == []


def figure(page, section, title):
    return page.locator(f"{section} figure").filter(has=page.locator("figcaption", has_text=title)).first


def move_over(page, plot, across, down):
    plot.scroll_into_view_if_needed()
    box = plot.locator(".nsewdrag").first.bounding_box()
    page.mouse.move(*(place := (box["x"] + across * box["width"], box["y"] + down * box["height"])), steps=2)
    return place
