"""The HTML report, in Chromium."""

import os
import re
import shutil
import subprocess

import pytest
import requests
from made_up import golden, run

from reprodb.store.folder import Store

HOSTILE = '</style></script><img src=x onerror="document.title=1">'
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage --window-size=1280,900"
).split()


class Browser:
    """The few WebDriver calls that these tests need."""

    def __init__(self, port, profile):
        self._http, self._url = requests.Session(), f"http://127.0.0.1:{port}/session"
        self._http.trust_env = False
        as_root = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
        flags = [*FLAGS, *as_root, f"--user-data-dir={profile}"]
        wanted = {
            "goog:chromeOptions": {"binary": shutil.which("chromium"), "args": flags},
            "goog:loggingPrefs": {"browser": "ALL"},
        }
        self._url += "/" + self.post("", capabilities={"alwaysMatch": wanted})["sessionId"]

    def post(self, path, **body):
        reply = self._http.post(self._url + path, json=body, timeout=120)
        assert reply.ok, reply.text
        return reply.json()["value"]

    def js(self, expression):
        return self.post("/execute/sync", script=f"return {expression}", args=[])

    def texts(self, selector):
        shown = f"[...document.querySelectorAll('{selector}')].filter(e => e.checkVisibility())"
        return self.js(f"{shown}.map(e => e.textContent)")

    def use(self, selector, action="click", **body):
        (element,) = self.post("/element", using="css selector", value=selector).values()
        self.post(f"/element/{element}/{action}", **body)

    def emulate(self, command, **params):
        self.post("/goog/cdp/execute", cmd=f"Emulation.{command}", params=params)

    def close(self):
        self._http.delete(self._url, timeout=60)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("run .ci/setup-browser first")
    with subprocess.Popen(
        ["chromedriver", "--port=0"], stdout=subprocess.PIPE, text=True
    ) as driver:
        try:
            ports = (re.search(r"successfully on port (\d+)", line) for line in driver.stdout)
            session = Browser(next(filter(None, ports))[1], tmp_path_factory.mktemp("profile"))
            yield session
            session.close()
        finally:
            driver.terminate()


@pytest.fixture
def page(project, browser):
    for record in (
        golden(0),
        run(1, torch="2.6.0"),
        run(2, torch="2.10.0", far=True),
        run(0, case=HOSTILE),
        run(1, case=HOSTILE, gpu=HOSTILE, code="b"),
        run(0, case="racy", repeats=False),
    ):
        Store(project.path / "golden").save(record)
    project.run("report", "--title", HOSTILE)
    browser.post("/url", url=(project.path / "reprodb-report.html").as_uri())
    return browser


def test_the_page_tells_the_history_in_words_and_shapes(page):
    assert page.texts("[data-case=net] > td")[:4] == ["A", "\u00b7", "\u2248 B", "\u25b2 C"]
    assert page.texts(".steps h3")[:2] == ["torch 2.5.1 \u2192 2.6.0", "torch 2.6.0 \u2192 2.10.0"]
    assert "differs from run to run" in page.texts(".noise")[0]
    page.use(".grid td.changed a")
    assert page.texts(":target .lead td") == ["torch", "2.6.0", "2.10.0", "the cause"]
    beyond = (
        "[...document.querySelectorAll(':target .limit')].map("
        "limit => limit.nextSibling.getBBox().x > limit.getBBox().x)"
    )
    assert page.js(beyond) == [True, False]
    page.use("#filter", "value", text="RAC")
    assert page.texts(".grid tbody th") == ["racynondeterministic"] and not page.texts("details")


def test_the_page_loads_nothing_and_keeps_text_as_text(page):
    assert page.texts("h1") == [HOSTILE] and HOSTILE in page.texts(".grid tbody th")
    assert page.js("[document.images.length, document.scripts.length]") == [0, 1]
    assert page.js("performance.getEntriesByType('resource')") == []
    assert page.post("/se/log", type="browser") == []


def test_light_and_dark_both_have_contrast_and_fit_a_phone(page):
    def luminance(colour):
        channels = (int(part) / 255 for part in re.findall(r"\d+", colour)[:3])
        weights = zip((0.2126, 0.7152, 0.0722), channels, strict=True)
        return sum(w * ((c + 0.055) / 1.055) ** 2.4 for w, c in weights) + 0.05

    def colours():
        filled = "body, .grid td:not(.none), .badge.changed, .badge.rounding"
        styles = f"[...document.querySelectorAll('{filled}')].map(e => getComputedStyle(e))"
        pairs = page.js(f"{styles}.map(s => [s.color, s.backgroundColor])")
        return [tuple(map(luminance, pair)) for pair in pairs]

    for scheme in ("dark", "light"):
        page.emulate(
            "setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}]
        )
        pairs = colours()
        assert (pairs[0][0] > pairs[0][1]) == (scheme == "dark")
        assert min(max(pair) / min(pair) for pair in pairs) >= 4.5
    page.use("#theme")
    ink, paper = colours()[0]
    assert ink > paper
    page.emulate(
        "setDeviceMetricsOverride", width=390, height=800, deviceScaleFactor=1, mobile=False
    )
    assert page.js("document.documentElement.scrollWidth") <= 390
    page.emulate("clearDeviceMetricsOverride")


def test_the_report_will_not_overwrite_a_source_file(project):
    project.write("cases.py", "kept")
    assert ".html" in project.run("report", "-o", "cases.py", code=2).stderr
    assert project.files() == {"cases.py": b"kept"}
