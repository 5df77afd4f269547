"""The page, as a real browser shows it."""

import json
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from support.archives import MOE, REPOSITORY, edited, judge_output, kernelproof

PHONE_WIDTH = 360
HOSTILE = "</span><script>document.title = 'run'</script><img src=x>&amp;" + "w" * 200


@pytest.fixture(scope="module")
def phone():
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (browser and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    for flag in ("headless", "no-sandbox", "disable-gpu", "disable-dev-shm-usage", "disable-background-networking"):
        options.add_argument(f"--{flag}")
    options.add_experimental_option("mobileEmulation", {"deviceMetrics": {"width": PHONE_WIDTH, "height": 740}})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as session:
        yield session


def show(phone, archive, folder, status=0):
    assert kernelproof("report", archive, "--out", folder / "page.html").status == status
    phone.get((folder / "page.html").as_uri())
    assert phone.execute_script("return document.documentElement.scrollWidth") <= PHONE_WIDTH
    assert not phone.find_elements(By.CSS_SELECTOR, "script, img, link, [src]")
    return phone.find_element(By.TAG_NAME, "body").text


def test_the_page_fits_a_phone_and_draws_the_records_figures_to_scale(phone, tmp_path):
    text = show(phone, REPOSITORY, tmp_path)
    result = json.loads((REPOSITORY / "boards" / MOE / "RESULT.json").read_text())
    run = json.loads((REPOSITORY / "results" / MOE / "run.json").read_text())
    assert "{:.3f} ({:.3f} to {:.3f})".format(result["speedup"], *result["speedup_ci95"]) in text
    assert all(words in text for words in ("VERIFIED", "measured elsewhere", run["machine"]["driver"], "judged bytes"))
    cases = phone.find_elements(By.CLASS_NAME, "case")
    assert len(cases) == 12 + 30 + 12 + 6 + 15 + 20 + 7 * 16 + 2 * 4
    last, cases = run["benchmarks"][-1], cases[: -20 - 4 * 16 - 2 * 4]  # six boards follow the experts
    baseline, kernel, floor = (
        cases[-1].find_element(By.CLASS_NAME, side).rect for side in ("baseline", "kernel", "floor")
    )
    assert baseline["width"] > 100
    assert baseline["width"] / kernel["width"] == pytest.approx(last["speedup"], rel=0.04)
    assert floor["width"] / kernel["width"] == pytest.approx(last["speed_of_light_ns"] / last["median_ns"], rel=0.06)
    middle = cases[-1].find_elements(By.CLASS_NAME, "middle")[1].rect
    assert middle["x"] - 1 <= kernel["x"] + kernel["width"] <= middle["x"] + middle["width"] + 1


def test_text_from_records_stays_text(phone, archive, tmp_path):
    kernelproof("publish", judge_output(tmp_path), "--archive", archive, "--team", HOSTILE, "--baseline-note", HOSTILE)
    assert show(phone, archive, tmp_path).count(HOSTILE) == 2 and phone.title != "run"


def test_a_broken_archive_gets_a_page_that_says_so_first(phone, archive, tmp_path):
    with edited(archive / "boards" / MOE / "RESULT.json") as result:
        result["speedup"] = 9.0
    text = show(phone, archive, tmp_path, status=1)
    assert phone.find_element(By.ID, "verdict").text.startswith("BROKEN") and "VERIFIED" not in text


def test_another_teams_archive_is_shown_as_incomplete(phone, outside_data, tmp_path):
    text = show(phone, outside_data / "published_archive", tmp_path)
    assert "INCOMPLETE" in text and "no evidence" in text and "self-judged" not in text


def test_the_page_overwrites_no_record_and_breaks_no_checksum(archive):
    kernelproof("report", archive, "--out", archive / "SHA256SUMS").assert_one_line(2, "ends in .html")
    kernelproof("report", archive, "--out", archive / "boards" / "page.html").assert_one_line(2, "checksums")
