"""The report as files, and in a real browser."""

import itertools
import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

import cvae_fast as cf
from cvae_fast.causal.graph import from_records
from cvae_fast.report.layout import layout_of
from cvae_fast.scoring.summary import latex_of
from tests.samples import bar_values, command, draw_bars

LONG = "the length of the bar that is drawn across the picture, number "
NAMES = [f"{LONG}one", f"{LONG}two", "振り子の角度", "=A1 <b>$\\x$ & 5%"]
PHONE, DESKTOP, A4 = 390, 1280, 688  # A4 within its margins
# The text of each table cell or caption in which a number is drawn over several lines.
BROKEN_NUMBERS = """() => [...document.querySelectorAll("td, .strip figcaption, .ends span")].filter(cell => {
    const range = document.createRange();
    range.selectNodeContents(cell);
    return /^[-+.\\d]+$/.test(cell.textContent) && new Set([...range.getClientRects()].map(x => x.top)).size > 1;
}).map(cell => cell.textContent)"""


@pytest.fixture(scope="module")
def awkward_run(tmp_path_factory):
    """Hardly trained, with long names, markup, Japanese, words for levels, and an edge that skips a layer."""
    values, run = bar_values(100), tmp_path_factory.mktemp("runs") / "awkward"
    table = values.assign(word=["<i>box</i>", "箱", "=can"] * 33 + ["箱"]).set_axis(NAMES, axis=1)
    table[NAMES[2]] += 1.7e9
    cf.fit(cf.load_data(draw_bars(values), table), 7, run, graph=itertools.combinations(NAMES[:3], 2), steps=2)
    return run


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    page, troubles = browser.new_page(offline=True), []
    page.on("pageerror", lambda error: troubles.append(error))
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or troubles.append(request.url))
    yield page
    page.close()
    assert troubles == []


def test_it_fits_a_phone_a_desktop_and_a4_and_has_a_dark_theme(page, awkward_run):
    page.goto((awkward_run / "report.html").as_uri())
    for width, media in ((PHONE, "screen"), (DESKTOP, "screen"), (A4, "print")):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(media=media, color_scheme="dark")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate(BROKEN_NUMBERS) == []
        paper = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert (paper == "rgb(255, 255, 255)") == (media == "print")


def test_it_says_what_made_it_and_keeps_names_whole(page, awkward_run):
    page.goto((awkward_run / "report.html").as_uri())
    facts = dict(zip(*(page.locator(f".facts {tag}").all_inner_texts() for tag in ("dt", "dd")), strict=True))
    made = json.loads((awkward_run / "config.json").read_text())["made"]
    assert (facts["Seed"], facts["Method"], facts["Command"]) == ("7", "causalvae, steps 2", "cf.fit, from Python")
    assert facts["Training"] == f"{made['date']}, by cvae-fast {made['version']}"
    assert f"{NAMES[0]} → {NAMES[2]}" in facts["Prior knowledge"]
    assert page.locator(".checks .failed").count() >= 3
    assert page.locator("td b, td i, th b, li b, figcaption i").count() == 0
    for node, name in zip(page.locator(".node").all(), NAMES, strict=True):
        assert " ".join(node.locator("text").all_text_contents()) == name
        assert (
            max(x.bounding_box()["width"] for x in node.locator("text").all())
            < node.locator("rect").bounding_box()["width"]
        )
    assert page.locator(".ends").last.locator("span").all_inner_texts() == ["<i>box</i>", "箱"]


def test_sliders_show_and_announce_values_even_after_back(page, bars_run):
    def state():
        shown = card.locator("output").all_inner_texts()
        assert slider.get_attribute("aria-valuetext") == shown[0]
        return slider.input_value(), shown, card.locator(".result").get_attribute("src")

    page.goto((bars_run / "report.html").as_uri())
    card, slider = page.locator(".slider").first, page.locator(".slider input").first
    start, given = state(), card.locator(".given").get_attribute("src")
    slider.press("End")
    end = state()
    assert [*map(float, end[1])] == pytest.approx([14, 14], abs=0.6)
    assert end[1][0] == card.locator(".ends span").last.inner_text()
    assert end[2] != start[2]
    page.goto("about:blank")
    page.go_back()
    assert state() in (start, end)
    slider.press("Home")
    page.get_by_text("Reset").click()
    assert state() == start
    page.get_by_alt_text("Picture 2").click()
    assert card.locator(".given").get_attribute("src") != given
    assert state()[1] != start[1]


def test_plots_enlarge_and_download_with_the_tables(page, awkward_run):
    def downloaded(name):
        with page.expect_download() as download:
            page.locator(f'a[download="{name}"]').click()
        return download.value.path()

    page.goto((awkward_run / "report.html").as_uri())
    plot = page.get_by_role("img", name="Reconstruction error")
    width = plot.bounding_box()["width"]
    plot.click()
    assert page.locator("dialog svg").bounding_box()["width"] > 3 * width
    page.keyboard.press("Escape")
    titles = ElementTree.parse(downloaded("graph.svg")).findall(
        ".//{*}g[@class='node']/{http://www.w3.org/2000/svg}title"
    )
    assert [title.text for title in titles] == NAMES
    assert pd.read_csv(downloaded("reading-concepts.csv"))["concept"].tolist() == [*NAMES[:3], f"'{NAMES[3]}"]


def test_export_writes_vectors_and_tables_and_keeps_older_scores(bars_run, tmp_path):
    run = shutil.copytree(bars_run, tmp_path / "run")
    config, scores = (json.loads((run / name).read_text()) for name in ("config.json", "metrics.json"))
    (run / "config.json").write_text(json.dumps({k: x for k, x in config.items() if k not in ("made", "knowledge")}))
    (run / "metrics.json").write_text(older := '{"mic": 100.0, "concepts": {}}')
    assert "not empty" in command("report", run, "--export", run)
    assert command("report", run, "--export", tmp_path / "paper") is None
    assert "date and version not recorded" in (run / "report.html").read_text()
    assert (run / "metrics.json").read_text() == older
    assert b"/Subtype /Image" not in (tmp_path / "paper" / "concepts.pdf").read_bytes()
    assert "effect" in [x.text for x in ElementTree.parse(tmp_path / "paper" / "graph.svg").findall(".//{*}text")]
    obeyed = pd.read_csv(tmp_path / "paper" / "setting-concepts.csv")["obeyed"].tolist()
    assert obeyed == pytest.approx([own["obeyed"] for own in scores["concepts"].values()])
    assert f"cause & {obeyed[0]:.2f} &" in (tmp_path / "paper" / "setting-concepts.tex").read_text()


def test_latex_keeps_text_as_text():
    assert r"{[}a\_b{]} \& 5\% & \textbackslash{}input\{x\} \$y \\" in latex_of(
        [["", ""], ["[a_b] & 5%", "\\input{x}\n$y"]]
    )


@pytest.mark.parametrize("chance", [0.3, 1])
def test_no_edge_crosses_a_box_or_another_edges_label(chance):
    rng, names = np.random.default_rng(0), [letter * (3 + 6 * i) for i, letter in enumerate("abcdefg")]
    pairs = [pair for pair in itertools.combinations(names, 2) if rng.random() < chance]
    layout = layout_of(from_records(names, [{"cause": a, "effect": b, "confidence": 0.5} for a, b in pairs]))
    t = np.linspace(0, 1, 30)[:, None]
    bezier = np.hstack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3])
    boxes = [((box.x, box.y), (box.width / 2 - 0.1, box.height / 2 - 0.1)) for box in layout.boxes]
    for arrow in layout.arrows:
        points = np.vstack([bezier @ arrow.curve[i : i + 4] for i in range(0, len(arrow.curve) - 1, 3)])
        labels = [(other.place, (17, 7)) for other in layout.arrows if other is not arrow]
        assert np.abs(points - arrow.place).max(1).min() < 1
        assert not any((np.abs(points - centre) < reach).all(1).any() for centre, reach in boxes + labels)
    for (a, reach), (b, other) in itertools.combinations(boxes, 2):
        assert (np.abs(np.subtract(a, b)) > np.add(reach, other)).any()
