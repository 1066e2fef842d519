"""The report as people work it: with real key presses, with the keyboard alone, and with a finger on a phone."""

import numpy as np
import pytest
from playwright.sync_api import expect

from tensortap.trials import compare
from tensortap.trials.report import sweep_report
from tests.report.browser import figure, move_over, opened, page_of
from tests.report.support import record_norms
from tests.support.recording import Recording


@pytest.fixture(scope="module")
def spiky(tmp_path_factory):
    """A noisy loss that falls from 9 to 1 with a spike at step 100, and three gradients, one of them largest at 150."""
    losses = np.linspace(9, 1, 200) + 0.1 * (-1) ** np.arange(200)
    losses[100] = 30
    norms = np.ones((200, 3)) + np.arange(200)[:, None] / 1000
    norms[150, 1] = 2
    record_norms(trial := tmp_path_factory.mktemp("spiky") / "trial", losses, norms, ["a+b/c", "middle", "first"])
    return trial


def steps_in_view(chart):
    return chart.locator(".plot").evaluate("plot => plot.layout.xaxis.range")


def until(chart, condition):
    """Waits for a condition on the ranges `x` and `y` of a chart."""
    test = f"plot => {{ const [x, y] = [plot.layout.xaxis.range, plot.layout.yaxis.range]; return {condition}; }}"
    chart.page.wait_for_function(test, arg=chart.locator(".plot").element_handle())


def drag(page, chart, start, stop):
    move_over(page, chart, start, 0.5)
    page.mouse.down()
    move_over(page, chart, stop, 0.5)
    page.mouse.up()


def tab_to(page, target):
    for _ in range(80):
        page.keyboard.press("Tab")
        if target.evaluate("node => node === document.activeElement"):
            return
    raise AssertionError("The Tab key does not reach it.")


def test_typing_finds_a_tensor_and_each_has_an_address_that_back_returns_to(spiky, tmp_path):
    with opened(tmp_path, spiky) as page:
        heading = page.locator(".detail h3")
        page.get_by_role("searchbox").click()
        page.keyboard.type("gradient midx")
        page.keyboard.press("Backspace")
        expect(page.get_by_role("searchbox")).to_have_value("gradient mid")
        page.keyboard.press("Enter")
        expect(heading).to_have_text("gradient/middle")
        heat = figure(page, "#layers", "Gradient norm")
        place = move_over(page, heat, 0.3, 0.85)
        scrolled = page.evaluate("scrollY")
        page.mouse.click(*place)
        expect(heading).to_have_text("gradient/a+b/c")
        address = page.url
        page.go_back()
        expect(heading).to_have_text("gradient/middle")
        page.wait_for_function(f"scrollY === {scrolled}")
        page.go_back()
        expect(heading).to_have_text("loss")
        page.goto("about:blank")
        page.goto(address)
        page.wait_for_selector("body[data-drawn]")
        expect(heading).to_have_text("gradient/a+b/c")
        expect(heading).to_be_in_viewport()


def test_a_zoom_rescales_the_values_and_outlasts_the_legend_and_the_log_scale(spiky, tmp_path):
    with opened(tmp_path, spiky) as page:
        loss = figure(page, "#curves", "Loss")
        until(loss, "y[1] > 30")
        drag(page, loss, 0.75, 0.95)
        until(loss, "x[0] > 140 && x[1] < 200 && y[0] > 1 && y[1] < 4")
        zoomed = steps_in_view(loss)
        loss.get_by_role("button", name="median of 5 steps").click()
        loss.get_by_role("button", name="log").click()
        until(loss, "plot.layout.yaxis.type === 'log' && plot.data.length === 1")
        assert steps_in_view(loss) == zoomed
        loss.get_by_role("button", name="Reset zoom").click()
        until(loss, "x[0] < 0 && x[1] > 199")

        heat = figure(page, "#layers", "Gradient norm")
        expect(heat.locator(".legend")).to_contain_text("largest: 2 in middle at 150")
        drag(page, heat, 0.5, 0.8)
        until(heat, "x[0] > 90")
        page.mouse.dblclick(*move_over(page, heat, 0.5, 0.5))
        until(heat, "x[0] < 0 && x[1] > 199")
        page.wait_for_timeout(500)  # a single click would have opened a tensor by now
        assert "#" not in page.url


def test_the_keyboard_alone_zooms_reads_a_heat_map_and_walks_the_list(spiky, tmp_path):
    with opened(tmp_path, spiky) as page:
        loss = figure(page, "#curves", "Loss")
        tab_to(page, loss.locator(".plot"))
        page.keyboard.type("++")
        until(loss, "x[1] - x[0] < 60")
        start = steps_in_view(loss)[0]
        page.keyboard.press("ArrowRight")
        until(loss, f"x[0] > {start}")
        page.keyboard.press("0")
        until(loss, "x[0] < 0 && x[1] > 199")

        heat = figure(page, "#layers", "Gradient norm")
        tab_to(page, heat.locator(".plot"))
        page.keyboard.press("ArrowUp")
        expect(heat.get_by_role("status")).to_contain_text("2 in middle at 150")
        for key in ("+", "ArrowUp", "Home"):
            page.keyboard.press(key)
        expect(heat.get_by_role("status")).to_contain_text("1 in first at 0")
        until(heat, "x[0] < 0 && x[1] < 110")
        page.keyboard.press("Enter")
        expect(page.locator(".detail h3")).to_have_text("gradient/first")
        expect(page.locator(".detail h3")).to_be_focused()
        for key in ("Shift+Tab", "ArrowDown", "Enter"):
            page.keyboard.press(key)
        expect(page.locator(".detail h3")).to_have_text("gradient/middle")


def test_on_a_phone_a_swipe_scrolls_and_a_tap_zooms_or_opens(trained, tmp_path):
    phone = {"viewport": {"width": 390, "height": 800}, "is_mobile": True, "has_touch": True}
    with opened(tmp_path, trained / "nan", **phone) as page:
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        touch = page.context.new_cdp_session(page)
        heat = figure(page, "#layers", "Update ratio")
        for chart in (figure(page, "#curves", "Loss"), heat):
            chart.evaluate("node => node.scrollIntoView({block: 'center'})")
            box = chart.locator(".nsewdrag").first.bounding_box()
            x, y = box["x"] + 10, box["y"] + box["height"] - 10
            before = page.evaluate("scrollY"), steps_in_view(chart)
            for move in range(11):
                point = {"x": x + 4 * move, "y": y - 12 * move}
                touch.send(
                    "Input.dispatchTouchEvent", {"type": "touchMove" if move else "touchStart", "touchPoints": [point]}
                )
            page.wait_for_function(f"scrollY > {before[0] + 50}")
            touch.send("Input.dispatchTouchEvent", {"type": "touchCancel", "touchPoints": []})
            assert steps_in_view(chart) == before[1]
        heat.get_by_role("button", name="Zoom in").tap()
        expect(heat.get_by_role("button", name="Zoom out")).to_be_visible()
        heat.locator(".nsewdrag").first.tap()
        expect(page.locator(".detail h3")).to_have_text("Net_fc2.weight")
        expect(page.locator(".detail h3")).to_be_in_viewport()


def test_runs_that_were_saved_at_other_steps_are_joined_only_where_both_were(tmp_path):
    for name, interval in (("a", 2), ("b", 3)):
        recording = Recording(tmp_path / name, save_interval=interval, reductions="l2", health_record=False)
        for step in range(13):
            recording.step({"w": np.array([2.0 + np.sin(step)])})
        recording.close()
    with opened(tmp_path, tmp_path / "a", tmp_path / "b") as page:
        traces = figure(page, ".detail", "L2 norm").locator(".plot").evaluate("plot => plot.data")
        a, b = ([trace["x"], trace["y"]] for trace in traces if "lines" in trace["mode"])
        assert (a, a[0]) == (b, [0, 6, 12])
        assert [trace["x"] for trace in traces if trace["mode"] == "markers"] == [[2, 4, 8, 10], [3, 9]]


def test_a_large_sweep_colours_its_best_runs_and_fits_a_phone(tmp_path):
    for number in range(12):
        record_norms(tmp_path / f"runs/run{number}", np.linspace(2, 1.5 - number / 10, 30), np.ones((30, 1)))
    with page_of(tmp_path, sweep_report(compare(tmp_path / "runs")), viewport={"width": 390, "height": 800}) as page:
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        loss = figure(page, "#curves", "Training loss")
        expect(loss.locator(".legend button")).to_have_text([*(f"run{n}" for n in range(11, 1, -1)), "the others"])
        swatches = (part.locator("i").first for part in (page.locator(".runs"), loss.locator(".legend")))
        assert len({one.evaluate("node => getComputedStyle(node).color") for one in swatches}) == 1
        loss.get_by_role("button", name="the others").click()
        until(loss, "plot.data.length === 10")
