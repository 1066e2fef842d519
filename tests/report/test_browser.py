"""The report in Debian's Chromium, which has no network."""

import json

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.report.browser import figure, move_over, opened
from tests.report.support import record_norms

HOSTILE = [
    "</script><script>window.hacked=1</script>",
    '<img src=x onerror="window.hacked=1">',
    '<a href="#x">a</a><b>b</b><br>',
    "&lt;%{y}$x$ <!--",
    "__proto__",
]


def test_two_real_runs_are_drawn_and_can_be_searched_and_clicked(trained, tmp_path):
    with opened(tmp_path, trained / "healthy", trained / "nan") as page:
        assert page.locator("figure").count() == page.locator("figure .cartesianlayer").count() > 15
        assert page.evaluate("document.documentElement.scrollWidth") <= 1360
        finding = page.locator(".finding.error", has_text="non_finite")
        words, proof = (finding.locator(part).bounding_box() for part in (".words", ".proof"))
        assert (words["y"] == proof["y"], words["x"] + words["width"] <= proof["x"]) == (True, True)

        loss = figure(page, "#curves", "Loss")
        expect(loss.locator(".legend")).to_contain_text("✕ NaN")
        low, high = loss.locator(".plot").evaluate("plot => plot.layout.yaxis.range")
        losses = json.loads((trained / "healthy.json").read_text())["losses"]
        assert -0.2 < low < min(losses) < max(losses) < high < 1.5 * max(losses)
        loss.get_by_role("button", name="log").click()
        assert loss.locator(".plot").evaluate("plot => plot.layout.yaxis.type") == "log"

        page.get_by_role("searchbox").press_sequentially("FC2 gradient")
        expect(page.locator(".list button:visible b")).to_have_text(
            ["gradient/Net_fc2.weight", "gradient/Net_fc2.bias"]
        )
        page.locator(".list button:visible").last.click()
        expect(page.locator(".detail h3")).to_have_text("gradient/Net_fc2.bias")
        expect(figure(page, ".detail", "A: Histograms").locator(".js-fill").first).to_be_visible()
        expect(figure(page, ".detail", "L2 norm").locator(".legend button")).to_have_text(["A", "B"])

        page.mouse.click(*move_over(page, figure(page, "#layers", "A: Update ratio"), 0.5, 0.9), delay=100)
        expect(page.locator(".detail h3")).to_have_text("Net_head.weight")


def test_hostile_names_are_text_everywhere(tmp_path):
    norms = np.ones((20, len(HOSTILE))) * np.arange(1, 21)[:, None]
    norms[10:, 2] = np.nan
    record_norms(trial := tmp_path / "<i>&amp;", np.ones(20), norms, HOSTILE)
    with opened(tmp_path, trial) as page:
        assert page.title().startswith("<i>&amp;")
        assert HOSTILE[2] in page.locator(".finding").first.inner_text()
        assert page.locator(".list b").all_text_contents() == ["loss", *(f"gradient/{name}" for name in HOSTILE[::-1])]
        heat = figure(page, "#layers", "Gradient norm")
        ticks = heat.locator(".ytick").all_text_contents()
        assert [tick.strip()[-28:] for tick in ticks] == [name[-28:] for name in HOSTILE[::-1]]
        for row, name in enumerate(HOSTILE[::-1]):
            place = move_over(page, heat, 0.12, (row + 0.5) / len(HOSTILE))
            expect(heat.locator(".hovertext")).to_have_text(f"{name}3 at 2")
            page.mouse.click(*place)
            expect(page.locator(".detail h3")).to_have_text(f"gradient/{name}")
        assert page.evaluate("window.hacked") is None
        assert page.locator("main img, main a, main br, main script, h1 i").count() == 0


def test_one_odd_step_among_many_is_ringed_and_spoils_no_axis(tmp_path):
    losses, norms = np.linspace(2, 1, 3000), np.ones((3000, 3))
    losses[[500, 600, 700]], norms[1000, 0], norms[2000, 2] = (np.inf, -np.inf, np.nan), 50, np.nan
    norms[1500, 1] = 1e30
    record_norms(tmp_path / "long", losses, norms)
    with opened(tmp_path, tmp_path / "long") as page:
        loss, heat = figure(page, "#curves", "Loss"), figure(page, "#layers", "Gradient norm")
        expect(loss.locator(".legend")).to_contain_text("✕ NaN ▲ +Inf ▼ \N{MINUS SIGN}Inf")
        assert loss.locator(".plot").evaluate("plot => plot.layout.yaxis.range") == pytest.approx([1, 2], abs=0.15)
        page.get_by_role("button", name="gradient/layer1").click()
        norm = figure(page, ".detail", "L2 norm")
        expect(norm.locator(".legend")).to_contain_text("off the scale")
        assert norm.locator(".plot").evaluate("plot => plot.layout.yaxis.range[1]") == pytest.approx(3)
        rings = heat.locator(".plot").evaluate("plot => plot.data.at(-1)")
        assert (rings["x"], rings["y"]) == (pytest.approx([2000, 1500, 1000], abs=15), [0, 1, 2])
