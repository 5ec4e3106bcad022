"""The report's explorer, in the system's Chromium."""

import math
import random
import re
from urllib.parse import urlencode

import numpy as np
import pytest

import iosim
from iosim.app.main import main
from iosim.render.parts import duration
from iosim.render.terminal import number, size, times
from iosim.studies.charts import explorer
from iosim.studies.charts.walkthrough import INPUTS

START = {"n": 4096, "d": 128, "heads": 1, "mask": "none", "gpu": "h100", "tile": "best", "m": "sm"}
START |= {"order": "tiled", "rows": 4, "hide": "none", "step": 0}
MASKS = {"none": "", "causal": "--causal", "window": "--window 1024"}
LEAST_INTENSE = {"n": 65536, "d": 32, "mask": "window"}
LABELS_APART = """() => [...document.querySelectorAll("#explorer svg")].every((svg) => {
  const boxes = [...svg.querySelectorAll("text")].map((text) => text.getBoundingClientRect());
  return boxes.every((a, i) => boxes.slice(0, i).every((b) =>
    a.right <= b.left || b.right <= a.left || a.bottom <= b.top || b.bottom <= a.top));
})"""


@pytest.fixture(scope="module")
def written(browser, tmp_path_factory):
    path = tmp_path_factory.mktemp("explorer") / "report.html"
    assert main(["report", "--gpu", "h100", "--no-measure", "--out", str(path)]) == 0
    return path


@pytest.fixture(scope="module")
def opened(offline, written):
    return offline(written, 1280)


@pytest.fixture
def page(opened):
    page, complaints = opened
    page.set_viewport_size({"width": 1280, "height": 800})
    page.emulate_media(color_scheme="light", reduced_motion="reduce")
    go(page)
    yield page
    assert complaints == []


def go(page, **settings):
    """As a link with these settings does."""
    page.evaluate(
        """(address) => {
          clearTimeout(addressTimer);
          history.replaceState(null, "", address);
          dispatchEvent(new HashChangeEvent("hashchange"));
        }""",
        "#" + urlencode(START | settings),
    )


def shows(page, selector, show, value):
    """To three digits. Python and JavaScript round a half differently."""
    text = " " + page.inner_text(selector)
    return any(f" {show(value * nudge)}" in text for nudge in (1 - 1e-5, 1 + 1e-5))


def test_the_page_is_small(written):
    assert written.stat().st_size < 8_000_000


def tile_flags(page, side):
    """The flags of `predict` for the plan that the page names."""
    plan = page.inner_text(f"#{side} .plan")
    tile_q, tile_k = re.search(r"(\d+) × (\d+)", plan).groups()
    splits = re.search(r"split (\d+) ways", plan)
    return f"--tile-q {tile_q} --tile-k {tile_k} --splits {splits[1] if splits else 1}"


@pytest.mark.parametrize("seed", range(16))
def test_the_figures_are_those_of_predict(page, cli, seed):
    rng = random.Random(seed)
    n, d, heads = rng.choice(explorer.LENGTHS[:6]), rng.choice((32, 64, 128)), rng.choice((1, 32))
    mask, gpu = rng.choice(list(MASKS)), rng.choice(explorer.CARDS)
    tile, m = rng.choice(("best", 16, 64, 128)), rng.choice(("sm", 2**18, 2**20))
    view = {"n": n, "d": d, "heads": heads, "mask": mask, "gpu": gpu, "tile": tile, "m": m}
    go(page, **view)
    flags = "" if tile == "best" else tile_flags(page, "tiled")
    assert tile == "best" or flags.startswith(f"--tile-q {tile} ")
    check_against_predict(page, cli, view, naive="", tiled=flags)


@pytest.mark.parametrize(
    ("settings", "naive", "tiled"),
    [
        ({"m": 2**14}, "32 × 32", "16 × 16"),
        ({"m": 2**15}, "64 × 64", "32 × 32"),
        ({"m": 2**16}, "64 × 64", "128 × 64"),
        ({"m": 2**14, "d": 64, "heads": 32, "mask": "causal"}, "32 × 32", "32 × 32"),
        ({"m": 2**13, "d": 32, "n": 1024, "heads": 32, "gpu": "a100-80gb"}, "32 × 32", "32 × 32"),
    ],
)
def test_a_smaller_memory_gets_the_tiles_that_fit(page, cli, settings, naive, tiled):
    view = START | settings
    go(page, **view | {"m": "sm"})
    assert tiled not in page.inner_text("#tiled .plan")
    go(page, **view)
    flags = {}
    for side, tiles in (("naive", naive), ("tiled", tiled)):
        assert tiles in page.inner_text(f"#{side} .plan")
        flags[side] = tile_flags(page, side)
    check_against_predict(page, cli, view, **flags)
    for side in flags:
        tiles = tuple(map(int, flags[side].split()[1::2]))
        call = iosim.Problem(view["n"], view["d"], causal=view["mask"] == "causal")
        held = iosim.simulate(call, view["gpu"], side, tiles=tiles, count_only=True).peak_elements
        assert f" {held:,} " in page.inner_text(f"#{side}-sms small") and held <= view["m"]


def test_a_tile_has_the_splits_that_tune_finds_best(page, cli):
    tuned = cli("tune --n 4096 --d 128 --gpu h100 --json").json["candidates"]
    go(page, tile=32)
    best_us = min(each["predicted_us"] for each in tuned if each["tile_q"] == each["tile_k"] == 32)
    assert shows(page, "#tiled .time", duration, best_us)


def check_against_predict(page, cli, view, naive, tiled):
    call = "--n {n} --d {d} --heads {heads} ".format(**view) + MASKS[view["mask"]]
    gpu, m = view["gpu"], view["m"]
    bound = cli(f"bound {call} --json", *(["--gpu", gpu] if m == "sm" else ["--m", m])).json
    kernels = {"naive": f"--algorithm naive {naive}", "tiled": tiled}
    costs, widths = {}, {}
    for side, flags in kernels.items():
        costs[side] = cost = cli(f"predict {call} --gpu {gpu} {flags} --json").json
        moved = {"l2": cost["l2_read_bytes"] + cost["l2_write_bytes"], "hbm": cost["hbm_bytes"]}
        assert shows(page, f"#{side} .time", duration, cost["predicted_us"])
        assert f"{cost['tile_q']} × {cost['tile_k']}" in page.inner_text(f"#{side} .plan")
        assert shows(page, f"#{side}-rate", number, cost["tflops"])
        assert shows(page, f"#{side}-rate", number, cost["arithmetic_intensity"])
        assert shows(page, f"#{side}-distance", times, moved["l2"] / 2 / bound["lower_bound"])
        (limit,) = page.locator(f".limit[id^={side}]").all()
        assert cost["limited_by"].lower() in limit.get_attribute("id") + limit.inner_text()
        for level, moved_bytes in moved.items():
            assert shows(page, f"#{side}-{level} b", size, moved_bytes)
            widths[moved_bytes] = page.locator(f"#{side}-{level} .flow").bounding_box()["width"]
    scale = widths[max(widths)] / max(widths)
    assert all(abs(width - scale * moved_bytes) <= 1 for moved_bytes, width in widths.items())
    is_unchecked = any(cost["evidence"] == "unchecked" for cost in costs.values())
    assert ("no measurement" in page.inner_text("#notes")) == is_unchecked
    gain = costs["naive"]["predicted_us"] / costs["tiled"]["predicted_us"]
    assert shows(page, "#speedup", times, max(gain, 1 / gain))
    assert page.inner_text("#speedup").endswith("faster." if gain >= 1 else "slower.")


@pytest.mark.parametrize("tiled_us", [0.999, 1.001])
def test_a_near_tie_is_neither_faster_nor_slower(page, tiled_us):
    page.evaluate(
        """(us) => {
          const {naive, tiled} = sidesAt(settings);
          drawHeadline({naive: {...naive, us: 1}, tiled: {...tiled, us}});
        }""",
        tiled_us,
    )
    assert page.inner_text("#speedup") == "Tiled is predicted to be as fast as naive."


def test_each_control_is_reached_and_changes_the_view_by_keyboard(page):
    page.focus("#n")
    for name in ("n", "d", "tile", "m", "gpu", "mask", "heads", "order", "rows", "hide", "step"):
        assert page.evaluate("document.activeElement.id") == name
        parts = ["#hierarchy", "#roofline", "#bound"]
        parts = [".walk"] if name in ("order", "rows", "hide", "step") else parts
        go(page, n=8192, hide="none", step=0)
        before = [page.inner_html(part) for part in parts]
        page.keyboard.press({"gpu": "ArrowUp", "m": "Home"}.get(name, "End"))
        assert all(page.inner_html(p) != old for p, old in zip(parts, before, strict=True)), name
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert page.inner_text("#step-value") == "11 of 12"


def test_the_address_keeps_the_view(page, visit, written):
    page.locator("#n").fill("2")
    page.select_option("#gpu", label="rtx4090")
    page.click("#next")
    page.wait_for_url(re.compile("step=1"))
    address = page.evaluate("location.hash")
    assert "n=1024&" in address
    other = visit(written, 1280, address + "&more=<b>")
    for part in ("#explorer", "#walkthrough"):
        assert other.inner_text(part) == page.inner_text(part)
    other.evaluate("location.hash = 'n=7&tile=32&gpu=constructor&step=999'")
    other.locator("#tile-value:text-is('32 queries')").wait_for()
    assert other.inner_text("#n-value") == "1,024"


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"d": 256, "tile": 256}, "Tiled attention cannot run. Tiles of 256 x"),
        ({"n": 65536, "heads": 32}, "Naive does not fit in memory: it needs"),
        # Q and O of 64 x 128, K and V likewise, scores of 64 x 64, a maximum and a sum.
        ({"tile": 64, "m": 2**15}, "Tiled attention cannot run. Tiled needs an M of 36,992"),
        # A row of S and one of P.
        ({"n": 65536, "m": 2**16}, "Naive attention cannot run. Naive needs an M of 131,072"),
        ({"m": 2**12}, "Neither can run."),
    ],
)
def test_a_setting_that_cannot_run_says_why(page, settings, why):
    go(page, **settings)
    assert why in page.inner_text(".headline")
    assert not re.search("NaN|undefined|null", page.inner_html("#explorer"))


@pytest.mark.parametrize("width", [360, 800, 1280])
def test_it_fits_the_screen_and_no_labels_meet(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    extremes = {"n": 65536, "heads": 32, "tile": 16}, {"n": 256, "gpu": "rtx4090"}, LEAST_INTENSE
    for settings in ({}, *extremes):
        go(page, **settings)
        for section in ("explorer", "walkthrough"):
            assert page.evaluate(f"byId('{section}').scrollWidth") <= width - 32
        assert page.evaluate(LABELS_APART)


def test_the_roofline_makes_room_for_its_lowest_point(page):
    def middle(selector):
        box = page.locator(f"#roofline {selector}").first.bounding_box()
        return box["x"] + box["width"] / 2

    go(page, **LEAST_INTENSE)
    call = iosim.Problem(65536, 32, window=1024)
    intensity = iosim.predict(call, "h100", "naive").arithmetic_intensity
    one, hundred = middle("text:text-is('1')"), middle("text:text-is('100')")
    place = one + (hundred - one) * math.log(intensity, 100)
    assert intensity < 1 and middle(".mark.naive") == pytest.approx(place, abs=2)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_its_words_can_be_read_in_light_and_dark(page, scheme):
    def luminance(selector, property_):
        colour = page.eval_on_selector(selector, f"(e) => getComputedStyle(e).{property_}")
        shares = [int(part) / 255 for part in re.findall(r"\d+", colour)[:3]]
        linear = [s / 12.92 if s <= 0.04045 else ((s + 0.055) / 1.055) ** 2.4 for s in shares]
        return np.dot(linear, (0.2126, 0.7152, 0.0722))

    page.emulate_media(color_scheme=scheme)
    paper = luminance("body", "backgroundColor")
    assert (paper > 0.5) == (scheme == "light")
    for words in ("#why", "#notes", "#naive h4", "#tiled h4", ".cell.gone"):
        dark, light = sorted((paper, luminance(words, "color")))
        assert (light + 0.05) / (dark + 0.05) >= 4.5, words  # WCAG's least contrast for text


def shown(page, matrix):
    cells = page.locator(f".matrix-{matrix} i").all_text_contents()
    return np.array([float(cell.replace("−∞", "-inf") or "nan") for cell in cells]).reshape(8, -1)


@pytest.mark.parametrize("hide", ["none", "causal"])
@pytest.mark.parametrize("rows", [2, 4])
@pytest.mark.parametrize("order", ["tiled", "naive"])
def test_the_steps_are_attention_and_the_simulators_count(page, order, rows, hide):
    q, k, v = (np.array(columns, float).T for columns in INPUTS.values())
    scores = np.where(np.tri(8) + (hide == "none"), q @ k.T / math.sqrt(2), -np.inf)
    run = {"order": order, "rows": rows, "hide": hide}
    if order == "tiled":  # the first query tile has seen its first tile of keys
        go(page, **run, step=3)
        seen = scores[:rows, :rows]
        assert shown(page, "s")[:rows, :rows] == pytest.approx(seen, abs=0.051)
        assert shown(page, "max")[:rows, 0] == pytest.approx(seen.max(1), abs=0.051)
        sums = np.exp(seen - seen.max(1, keepdims=True)).sum(1)
        assert shown(page, "sum")[:rows, 0] == pytest.approx(sums, abs=0.051)
        assert page.inner_text("#transfers") == str(3 * rows * 2)
        assert page.inner_text("#held") == str(page.locator("#board .fast").count())
    go(page, **run)
    page.locator("#step").press("End")
    weights = np.exp(scores)
    assert shown(page, "o") == pytest.approx(weights @ v / weights.sum(1)[:, None], abs=0.051)
    problem, kernel = iosim.Problem(8, 2, causal=hide == "causal"), order.replace("tiled", "flash2")
    counted = iosim.simulate(problem, "h100", kernel, tiles=(rows, rows))
    moved = f"{counted.loaded_elements} loaded, {counted.stored_elements} stored"
    assert page.inner_text("#moved") == moved


def test_it_plays_to_the_end_and_stops(page):
    go(page, step=10)
    page.click("#play")
    page.locator("#play:text-is('Play')").wait_for()
    assert page.inner_text("#step-value") == "12 of 12"
