"""The report in a real browser."""

import io

import pytest
from PIL import Image
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By

from nemo_aligner.runs.report.live import LiveReport
from tests.helpers import runs, tiny
from tests.helpers.browser import chromium, requests, visit
from tests.helpers.pages import report, write_run

pytestmark = pytest.mark.slow

MARKUP = [
    "<img src=x onerror=window.ran=1>",
    "\"'><svg onload=window.ran=1><marquee>",
    "&lt;b&gt; {{ 7 * 7 }} <!-- ${x}",
    "</title></style></script></p><script>window.ran=1</script>",
]


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def find(within, selector):
    return within.find_elements(By.CSS_SELECTOR, selector)


def texts(within, selector):
    return [each.get_property("textContent") for each in find(within, selector)]


def assert_quiet(browser, page):
    assert browser.get_log("browser") == [] and requests(browser) == [page.as_uri()]


def point_at(browser, plot, share=0.5):
    browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", plot)
    ActionChains(browser).move_to_element_with_offset(plot, (share - 0.5) * (plot.size["width"] - 4), 0).perform()
    return texts(browser, "#readout > *")


@pytest.mark.parametrize("several", [False, True])
@pytest.mark.parametrize("markup", MARKUP)
def test_markup_stays_text(browser, tmp_path, markup, several):
    name, settings = markup.replace("/", ""), {"pretrained_checkpoint": {"restore_from_path": markup}, markup: markup}
    metric = {f"train/{name}": 1, f"train/time_{name}": 1, f"val/{name}/loss": 1}
    sample = {"step": 1, "split": markup, "prompt": markup, "response": markup, "reward": markup}
    folder = write_run(tmp_path / name, [{"step": 1, **metric}], [sample], settings)
    if several:
        page = report(folder, write_run(tmp_path / "other"))
    else:
        LiveReport(folder, settings, {}, lambda: True).fail(ValueError(markup))
        page = folder / "report.html"
    visit(browser, page)
    assert name in browser.title and texts(browser, ".prompt, .response") == [markup, markup]
    assert markup in texts(browser, ".settings th") and markup in texts(browser, ".settings td")
    assert name in texts(browser, "figcaption b") and name in texts(browser, ".phases li")[0]
    assert several or texts(browser, "h1, #failure") == [name, f"ValueError: {markup}"]
    assert point_at(browser, find(browser, "#leading .plot")[0])[0].endswith(f"val/{name}")
    assert not find(browser, "img, marquee, [onload], [onerror]") and len(find(browser, "script")) == 1
    assert browser.execute_script("return window.ran") is None
    assert_quiet(browser, page)


def test_the_policy_would_stop_markup_that_got_through(browser, tmp_path):
    page = report(write_run(tmp_path / "run"))
    (tmp_path / "other.js").write_text("window.ran = 1")
    added = f"{MARKUP[0]}<script>window.ran=1</script><script src=other.js></script><style>h1{{display:none}}</style>"
    page.write_text(page.read_text().replace("<main>", f"<main>{added}"))
    visit(browser, page)
    assert browser.execute_script("return window.ran") is None and find(browser, "h1")[0].is_displayed()
    assert sum("Content Security Policy" in entry["message"] for entry in browser.get_log("browser")) >= 4


@pytest.mark.parametrize(("width", "scheme"), [(1300, "light"), (360, "dark")])
def test_a_curve_is_painted_where_its_axes_say(browser, tmp_path, width, scheme):
    lines = [{"step": step, "train/loss": 8 - step / 10, "train/lr": 1} for step in range(1, 61)]
    for line in lines[35:45]:
        del line["train/loss"]
    samples = [{"step": 1, "prompt": "x" * 5000, "response": "word " * 5000}]
    page = report(write_run(tmp_path / "run", lines, samples, {"path": "y" * 300}))
    visit(browser, page, width, scheme=scheme)
    chart, picture = find(browser, ".chart")[0], Image.open(io.BytesIO(browser.get_screenshot_as_png())).convert("RGB")
    x, y = (
        {label.text: label.rect[axis] + label.rect[size] / 2 for label in find(chart, f"text.{axis}")}
        for axis, size in (("x", "width"), ("y", "height"))
    )

    def is_blue(step, loss):
        near = [picture.getpixel((round(x[step]), round(y[loss]) + shift)) for shift in range(-3, 4)]
        return any(blue - red > 80 for red, _, blue in near)

    assert is_blue("20", "6") and not is_blue("20", "4") and not is_blue("40", "4")
    assert (sum(picture.getpixel((2, 2))) < 200) == (scheme == "dark")
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    assert point_at(browser, find(chart, ".plot")[0]) == ["train", "5", "step 30"]
    assert_quiet(browser, page)


def test_pointing_at_a_run_picks_out_its_curves(browser, tmp_path):
    lines = [{"step": step, "train/loss": step} for step in (1, 2)]
    visit(browser, report(*(write_run(tmp_path / name, lines) for name in "abc")))
    others = ["a train", "c train"]
    for pointed, faded in ((".legend b:nth-child(2)", others), ("h1", []), ("#figures tr:nth-child(2)", others)):
        ActionChains(browser).move_to_element(find(browser, pointed)[0]).perform()
        pale = [x for x in find(browser, ".series") if float(x.value_of_css_property("opacity")) < 0.2]
        assert [each.get_attribute("data-label") for each in pale] == faded


def test_the_slider_goes_through_a_real_runs_samples(browser, llama, tmp_path):
    page = runs.train("ppo", llama, tmp_path, val=tiny.prompt_rows(2)).out / "report.html"
    visit(browser, page)
    panel, logged = find(browser, ".panel")[-1], runs.lines(tmp_path / "samples.jsonl")
    for step in (3, 2, 1):
        prompts = [line["prompt"] for line in logged if (line["step"], line["split"]) == (step, "train")]
        assert [each.text for each in find(panel, ".prompt") if each.is_displayed()] == prompts[:4]
        assert texts(panel, "output") == [f"step {step}"]
        find(panel, "input")[0].send_keys(Keys.LEFT)
    assert len(find(browser, ".line")) > 20 and all(each.rect["width"] > 50 for each in find(browser, "#leading .line"))
    assert_quiet(browser, page)
