"""`voxkern report`, in a real browser."""

import os
import shutil

import pytest
from runs import GGML, HOSTILE, ROOT, hostile_file, layer, saved, voxkern

BROWSER = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
pytestmark = pytest.mark.skipif(not (BROWSER or os.environ.get("CI")), reason="needs Chromium")


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


@pytest.fixture
def opened(browser, tmp_path):
    page, troubles, requests = browser.new_page(), [], []
    for event in ("pageerror", "console", "dialog"):
        page.on(event, lambda trouble: troubles.append(trouble))
    page.on("request", lambda request: requests.append(request.url))

    def open_report(*files):
        outcome = voxkern("report", *files, "-o", tmp_path / "report.html")
        assert outcome.exit_code == 0, outcome.output
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield open_report
    page.close()
    assert (troubles, len(requests)) == ([], 1)


def names(page):
    return [text.split()[0] for text in page.locator("td.case:visible").all_inner_texts()]


def middle(element):
    box = element.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_the_table_sorts_by_value_and_filters(opened, tmp_path):
    wrong = layer("wrong", 4, 1.0)
    wrong.results[0].disqualify("wrong", "its error is large")
    layers = layer("nine", 1, 9.0), wrong, layer("ten", 2, 10.0), layer("half", 3, 0.5)
    page = opened(saved(tmp_path / "run.json", *layers))
    assert names(page) == ["nine", "wrong", "ten", "half"]
    for order in (["half", "nine", "ten", "wrong"], ["ten", "nine", "half", "wrong"]):
        page.get_by_role("button", name="ms").first.click()
        assert names(page) == order
    page.get_by_role("button", name="verdict").click()
    assert names(page)[0] == "half"
    page.get_by_label("Filter rows").fill("NINE")
    assert names(page) == ["nine"]
    page.get_by_label("Show PyTorch's rows").check()
    assert names(page) == ["nine", "nine"]


def test_marks_lie_where_their_figures_say(opened, tmp_path):
    at_cublas_rate = 2 * 2 * 128**3 * 32 * 32 * 27 / 8e11
    layers = layer("fast", 2, at_cublas_rate), layer("slow", 2, 10 * at_cublas_rate)
    page = opened(saved(tmp_path / "run.json", *layers))
    fast, slow = map(middle, page.locator(".roofline circle.series0").all())
    roof = page.locator(".roof").bounding_box()
    assert fast[1] == pytest.approx(roof["y"], abs=4)
    assert (slow[0], slow[1] > fast[1] + 50) == (pytest.approx(fast[0]), True)

    for bar, side in zip(page.locator("td .bar").all(), (1, -1), strict=True):
        dot, parity, interval = (
            middle(bar.locator(part))[0] for part in ("circle", ".parity", ".interval")
        )
        assert side * (dot - parity) > 20
        assert interval == pytest.approx(dot, abs=1)


def test_names_stay_text(opened, tmp_path):
    path = hostile_file(tmp_path / "<b>.json")
    page = opened(path, path)
    assert (page.locator("img, b:not(.warning b), a").count(), page.locator("script").count()) == (
        0,
        1,
    )
    for place in (
        "td.case",
        "td.contender",
        "td.kernel",
        ".warning",
        ".legend",
        "circle title",
        "h3",
    ):
        assert HOSTILE in "".join(page.locator(place).all_text_contents())


def test_real_files_of_every_kind(opened):
    stored = [ROOT / f"benchmarks/results/h100-{name}.json" for name in ("memory", "steps")]
    page = opened(GGML / "ggml_conv2d_cpu.txt", GGML / "ggml_conv2d_cpu.sql", *stored)
    assert page.locator("h2").first.inner_text() == "Between the files"
    assert page.locator("table").first.locator("tbody tr").count() == 6
    assert page.locator("figcaption").all_inner_texts() == [
        *["Roofline"] * 2,
        "Roofline of memory-bound ops",
    ]
