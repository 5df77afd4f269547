"""The page, as a real browser shows it."""

import json
import re
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from kernelproof.report.web_page import statement_html
from support.archives import MOE, REPOSITORY, edited, judge_output, kernelproof

PHONE, LAPTOP = (390, 740), (1280, 720)
HOSTILE = "</span><script>document.title = 'run'</script><img src=x>&amp;" + "w" * 200


@pytest.fixture(scope="module")
def browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in ("headless", "no-sandbox", "disable-gpu", "disable-dev-shm-usage", "disable-background-networking"):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as session:
        yield session


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    page = tmp_path_factory.mktemp("page") / "page.html"
    assert kernelproof("report", REPOSITORY, "--out", page).status == 0
    return page


def load(browser, page, size=PHONE, scheme="light"):
    metrics = {"width": size[0], "height": size[1], "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    browser.execute_cdp_cmd(
        "Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
    )
    browser.get(page.as_uri())


def opened(browser):
    """The page's text with every entry open, which must not make it wider than the window."""
    browser.execute_script("document.querySelectorAll('.entry').forEach(entry => entry.open = true)")
    assert browser.execute_script("return document.documentElement.scrollWidth <= window.innerWidth")
    assert not browser.find_elements(By.CSS_SELECTOR, "script, img, link, [src]")
    return browser.execute_script("return document.body.innerText")


def show(browser, archive, folder, status=0):
    assert kernelproof("report", archive, "--out", folder / "page.html").status == status
    load(browser, folder / "page.html")
    return opened(browser)


def luminance(colour):
    channels = [int(value) / 255 for value in re.findall(r"\d+", colour)[:3]]
    linear = [value / 12.92 if value < 0.04045 else ((value + 0.055) / 1.055) ** 2.4 for value in channels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


def test_the_overview_fits_a_laptops_screen_and_is_grouped_by_suite(browser, ours):
    load(browser, ours, LAPTOP)
    overview = browser.find_element(By.ID, "overview")
    assert overview.rect["y"] + overview.rect["height"] <= LAPTOP[1]
    assert len(overview.find_elements(By.CLASS_NAME, "entry")) == len(list(REPOSITORY.glob("boards/**/RESULT.json")))
    assert overview.find_elements(By.TAG_NAME, "h3")[0].text == "The Open Kernel Challenge, on an H200"


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("size", [PHONE, LAPTOP], ids=["phone", "laptop"])
def test_it_fits_the_window_and_its_text_stands_out(browser, ours, size, scheme):
    load(browser, ours, size, scheme)
    opened(browser)
    paper = luminance(browser.find_element(By.TAG_NAME, "body").value_of_css_property("background-color"))
    assert (paper < 0.1) == (scheme == "dark")
    for selector, colour in [
        *((own, "color") for own in ("h1", ".name", "small", "#verdict b")),
        (".chart text", "fill"),
    ]:
        ink = luminance(browser.find_element(By.CSS_SELECTOR, selector).value_of_css_property(colour))
        assert (max(ink, paper) + 0.05) / (min(ink, paper) + 0.05) >= 4.5, selector


def test_an_entry_opens_to_all_that_is_known_of_it_with_its_cases_to_scale(browser, ours):
    load(browser, ours)
    entry = browser.find_element(By.XPATH, f"//details[summary[contains(., '{MOE}')]]")
    run = json.loads((REPOSITORY / "results" / MOE / "run.json").read_text())
    assert "The problem" not in entry.text
    entry.find_element(By.TAG_NAME, "summary").click()
    entry.find_element(By.CSS_SELECTOR, ".source summary").click()
    text = entry.get_property("innerText")
    for words in ("routed experts", "0.015", "SGLang 1.0.1", "judged bytes", run["machine"]["driver"], "def kernel_fn"):
        assert words in text
    assert f"kernelproof verify --rerun --board {MOE} --track h200" in text
    last, case = run["benchmarks"][-1], entry.find_elements(By.CLASS_NAME, "case")[-1]
    baseline, kernel, floor = (case.find_element(By.CLASS_NAME, side).rect for side in ("baseline", "kernel", "floor"))
    assert baseline["width"] > 100
    assert baseline["width"] / kernel["width"] == pytest.approx(last["speedup"], rel=0.04)
    assert floor["width"] / kernel["width"] == pytest.approx(last["speed_of_light_ns"] / last["median_ns"], rel=0.06)
    middle = case.find_elements(By.CLASS_NAME, "middle")[1].rect
    assert middle["x"] - 1 <= kernel["x"] + kernel["width"] <= middle["x"] + middle["width"] + 1


def test_every_bar_of_the_chart_is_on_the_scale_of_the_line_at_1x(browser, ours):
    load(browser, ours, LAPTOP)
    bars = browser.find_elements(By.CSS_SELECTOR, ".chart .ours, .chart .other")
    labels = [own.text for own in browser.find_elements(By.CSS_SELECTOR, ".chart text[dx]")]
    unit = browser.find_element(By.CLASS_NAME, "parity").rect["x"] - bars[0].rect["x"]
    assert len(bars) == 12
    assert [bar.rect["width"] / unit for bar in bars] == pytest.approx([float(own[:-1]) for own in labels], abs=0.04)


def test_text_from_records_stays_text(browser, experts_archive, tmp_path):
    run = judge_output(tmp_path)
    kernelproof("publish", run, "--archive", experts_archive, "--team", HOSTILE, "--baseline-note", HOSTILE)
    assert show(browser, experts_archive, tmp_path).count(HOSTILE) == 3 and browser.title != "run"


def test_a_broken_archive_gets_a_page_that_says_so_first(browser, experts_archive, tmp_path):
    with edited(experts_archive / "boards" / MOE / "RESULT.json") as result:
        result["speedup"] = 9.0
    text = show(browser, experts_archive, tmp_path, status=1)
    assert browser.find_element(By.ID, "verdict").text.startswith("BROKEN") and "CONSISTENT" not in text


def test_another_teams_archive_is_shown_as_incomplete(browser, outside_data, tmp_path):
    text = show(browser, outside_data / "published_archive", tmp_path)
    assert "INCOMPLETE" in text and "no evidence" in text and "self-judged" not in text.lower()


def test_the_page_overwrites_no_record_and_breaks_no_checksum(archive):
    kernelproof("report", archive, "--out", archive / "SHA256SUMS").assert_one_line(2, "ends in .html")
    kernelproof("report", archive, "--out", archive / "boards" / "page.html").assert_one_line(2, "checksums")


def test_a_strangers_statement_has_code_but_no_html_or_links():
    shown = statement_html("Take `x`. <img src=x> [a](http://localhost) ![b](c)")
    assert shown == "<p>Take <code>x</code>. &lt;img src=x&gt; [a](http://localhost) ![b](c)</p>\n"
