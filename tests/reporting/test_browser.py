"""The page in Chromium."""

import json
import os
import re
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from fnpar.cli.main import main
from tests.reporting.support import write_comparison, write_run

# The address is a file beside the page, so that even a failure sends nothing anywhere.
ODD = '"><img src=missing.png onerror=document.title=1><script>document.title=1<\\script>&amp;'
CLOSING = "</title></style></script></svg>{{ 7 * 7 }} $\\frac$ \u640d\u5931" + ODD
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    fields = {f"metric{CLOSING}": 1, "orthogonality": {f"layer{CLOSING}": 0.5}, "outliers": [1]}
    model = {"name": f"model{CLOSING}", f"key{CLOSING}": "x" * 300}
    run = write_run(folder / f"run{ODD}", model=model, fields=lambda step: fields)
    scores = {(method, n, 0.1): [0.8, 0.9] for method in (CLOSING, "mean") for n in (1, 8)}
    sweep = write_comparison(folder / f"sweep{ODD}", scores)
    assert main(["report", str(run), str(sweep), "--out", str(folder / "page.html")]) == 0
    return folder / "page.html"


@pytest.fixture(scope="module")
def browser(page):
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in FLAGS.split() + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"performance": "ALL", "browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as session:
        session.get_log("performance")
        session.get(page.as_uri())
        yield session


def count_shown(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].filter(x => x.checkVisibility())"
    return browser.execute_script(f"{script}.length", selector)


def test_odd_names_stay_text_and_nothing_is_fetched(browser, page):
    content = browser.execute_script("return document.querySelector('main').textContent")
    for name in (f"run{ODD}", f"sweep{ODD}", *(x + CLOSING for x in ("metric", "layer", "key"))):
        assert name in content
    assert browser.title.startswith(f"run{ODD}")
    assert browser.execute_script("return document.scripts.length") == 1
    images = browser.execute_script("return [...document.images].map(x => [x.src, x.naturalWidth])")
    assert [(source[:15], width > 0) for source, width in images] == [("data:image/png;", True)] * 2
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    requests = [e["params"] for e in events if e["method"] == "Network.requestWillBeSent"]
    ours = [r["request"]["url"] for r in requests if r["documentURL"] == page.as_uri()]
    assert [url for url in ours if not url.startswith("data:")] == [page.as_uri()]
    assert browser.get_log("browser") == []  # Where a blocked request or script would show.


def test_the_axis_and_the_legend_answer_to_clicks(browser):
    assert count_shown(browser, ".by-step figure") == count_shown(browser, ".by figure") == 4
    browser.find_element(By.XPATH, "//label[.='Time']").click()
    assert count_shown(browser, ".by-seconds figure") == count_shown(browser, ".by figure") == 4
    browser.find_element(By.CSS_SELECTOR, ".large button[data-line=mean]").click()
    faded = browser.find_elements(By.CSS_SELECTOR, "g.faded")
    assert {line.get_attribute("data-line") for line in faded} == {CLOSING}


def test_it_fits_a_phone_follows_the_theme_and_prints_on_white(browser):
    script = """return [...document.querySelectorAll(".large .plot use")]
        .flatMap(x => [x.getBoundingClientRect().width, x.getBoundingClientRect().height])"""
    wide = browser.execute_script(script)
    size = {"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": True}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    assert browser.execute_script("return document.documentElement.scrollWidth") == 360
    assert 5 < max(wide) < 12
    assert browser.execute_script(script) == pytest.approx(
        wide, abs=0.5
    )  # Markers keep their size.

    def lightness(media, scheme):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        browser.execute_cdp_cmd(
            "Emulation.setEmulatedMedia", {"media": media, "features": features}
        )
        colour = browser.execute_script("return getComputedStyle(document.body).backgroundColor")
        return int(re.search(r"\d+", colour)[0])

    assert lightness("screen", "dark") < 40 < 230 < lightness("screen", "light")
    assert lightness("print", "dark") == 255
