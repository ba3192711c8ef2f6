"""The report, in a browser."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from playwright.sync_api import expect, sync_playwright

from helpers import PARITY, case, drawn, random
from test_attention import with_outputs
from tiny_models import inputs_for, outputs_of, save, tiny

HOSTILE = "<img src=x onerror=alert(1)> $x^{ &amp; 'a\\"


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    assert program, "These tests need Chromium on PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def opened(browser, parity):
    """Checks cases and opens their report. Any console message, dialog or request fails the test."""
    noise = []

    def open_report(*arguments, **window):
        if arguments:
            parity("check", *arguments, "--html", "report.html")
        page, address = browser.new_page(**window), Path("report.html").absolute().as_uri()
        for event in "console", "pageerror", "dialog":
            page.on(event, lambda message: noise.append(message))
        page.on("request", lambda one: one.url.startswith((address, "data:", "about:")) or noise.append(one.url))
        page.goto(address)
        return page

    yield open_report
    for context in browser.contexts:
        context.close()
    assert noise == []


def shown(page):
    return page.locator(".case:visible > summary code").all_text_contents()


def read(page, viewer, row, column):
    """What the page says while the pointer is on one cell."""
    canvas = page.locator(f".{viewer} .plot canvas").first
    canvas.scroll_into_view_if_needed()
    box, (rows, columns) = canvas.bounding_box(), canvas.evaluate("c => [c.height, c.width]")
    canvas.hover(position={"x": (column + 0.5) / columns * box["width"], "y": (row + 0.5) / rows * box["height"]})
    return page.inner_text("#tip").split("\n")


def labels(page, side, viewer="attention"):
    return page.locator(f".{viewer} .labels.{side}").first.locator("span").all_text_contents()


def kernel(queries=5, keys=9, **options):
    """The arrays of a bare attention, and its probabilities."""
    q, k, v = (random(2, 3, length, 8, seed=seed) for seed, length in enumerate((queries, keys, keys)))
    attend = torch.nn.functional.scaled_dot_product_attention
    y, p = (attend(*map(torch.tensor, (q, k, x)), **options).numpy() for x in (v, np.eye(keys, dtype="f4")))
    return {"q": q, "k": k, "v": v, "y": y}, p


def write(folder, arrays, toml="", tokens=()):
    Path(folder).mkdir(parents=True)
    np.savez(f"{folder}/case.npz", **arrays)
    Path(folder, "parity.toml").write_text(toml)
    if tokens:
        Path(folder, "tokens.txt").write_text("\n".join(tokens) + "\n")
    return folder


def suite():
    for length in range(9, 3, -1):
        write(f"suite/scale-{20 - length}", kernel(length, scale=1)[0])
    drawn(key_len=5).computed(is_causal=True).write(f"suite/{HOSTILE}")
    case().write("suite/good")
    case().having({"y": None}).write("suite/broken")
    return "suite"


def test_the_overview_groups_by_cause_and_its_links_open_a_case(opened, parity):
    page = opened(suite())
    rows = [row.split("\t") for row in page.locator("#overview tbody tr").all_inner_texts()]
    assert rows == [
        ["6", "score-scale", "suite/scale-16"],
        ["1", "causal", f"suite/{HOSTILE}"],
        ["1", "errors", "suite/broken"],
    ]
    assert "     6  score-scale  suite/scale-16\n     1  causal " in parity("check", "suite").out
    pictured = page.locator(".case:has(script.pictures) > summary code").all_text_contents()
    assert pictured == ["suite/scale-16", "suite/scale-15", "suite/scale-14", f"suite/{HOSTILE}"]

    page.fill("#filter", "good")
    page.locator("#overview a:has(code)").nth(1).click()
    page.reload()
    assert page.locator(".case[open]:visible > summary code").all_text_contents() == [f"suite/{HOSTILE}"]
    expect(page.locator(".case[open] .error-map .mark")).to_be_visible()
    program, *words = shlex.split(page.inner_text(".case[open] .command"))
    assert (program, parity(*words, "--json").json["cases"][0]["explanations"][0]["causes"]) == ("parity", ["causal"])


def test_the_filter_finds_causes_and_survives_back(opened):
    page = opened(suite())
    page.fill("#filter", "SCORE-scale query_len=4")
    assert shown(page) == ["suite/scale-16"]
    page.goto("about:blank")
    page.go_back()
    expect(page.locator("#count")).to_have_text("1 of 9 cases" if page.input_value("#filter") else "9 of 9 cases")
    page.fill("#filter", "")
    page.select_option("#status", "error")
    assert shown(page) == ["suite/broken"]


def test_the_command_repeats_the_settings(opened):
    page = opened(write("-case", kernel()[0]).replace("-", "./-"), "--set", "scale=1")
    assert page.inner_text(".command") == "parity check ./-case --set scale=1"


def test_a_value_of_one_head_can_be_read(opened):
    arrays, exact = kernel(9)
    mine = exact.copy()
    mine[1, 2, 3, 4] += 0.25
    tokens = [HOSTILE, "</script>", "日本", "猫", " ", *"fghi"]
    page = opened(write("case", arrays | {"attn_weights": mine}, tokens=tokens))
    assert 'sample 1, head 2, query 3 "猫", key 4 " "' in page.inner_text(".attention .readout")
    assert read(page, "attention", 3, 4)[3] == "difference 0.25"
    assert labels(page, "rows")[1:5] == labels(page, "columns")[1:5] == ["</script> 1", "日本 2", "猫 3", "␣ 4"]
    page.select_option(".attention [name=sample]", "0")
    page.click(".attention .heads button:has-text('head 1')")
    place, by_torch, *_ = read(page, "attention", 0, 7)
    assert place == f'sample 0, head 1, query 0 "{HOSTILE}", key 7 "h"'
    assert float(by_torch.removeprefix("torch ")) == pytest.approx(exact[0, 1, 0, 7], rel=1e-3)


def test_the_error_has_heads_and_the_unit_of_the_table(opened):
    arrays, _ = kernel()
    arrays["y"][1, 2, 4, 6] += 0.01
    page = opened(write("case", arrays))
    score = page.inner_text(".score")
    assert page.inner_text(".error-map .readout").endswith(f"sample 1, head 2, query 4, feature 6: {score}")
    assert page.locator(".error-map .heads button").count() == 3


def test_the_last_steps_of_a_decoding_keep_their_positions(opened):
    made = case("encoder_layer", query_len=9, is_causal=True, batch=1).stating(causal_align="bottom_right")
    y = made.arrays["y"][:, 7:].copy()
    y[0, 1, 3] += 1
    (made.having({"y": y}).write("case") / "tokens.txt").write_text("\n".join("abcdefghi") + "\n\n\n")
    page = opened("case")
    assert labels(page, "rows", "error-map") == ["h 7", "i 8"]
    assert 'position 8 "i", channel 3' in page.inner_text(".error-map .readout")


def test_separate_queries_do_not_get_the_tokens_of_the_keys(opened):
    (case().write("case") / "tokens.txt").write_text("\n".join("abcdefg"))
    page = opened("case", "--maps")
    assert (labels(page, "rows")[0], labels(page, "columns")[0]) == ("0", "a 0")


def test_a_fault_in_cross_attention_is_drawn(opened):
    made = drawn("decoder_layer")
    doubled = {name: 2 * made.arrays[name] for name in ("cross_attn.w_q.weight", "cross_attn.w_q.bias")}
    page = opened(made.having({"y": made.having(doubled).computed().arrays["y"]}).write("case"))
    assert page.input_value("[name=attention]") == "cross_attn"
    assert page.locator(".attention figcaption").all_text_contents() == ["torch", "with the cause", "difference"]
    page.select_option("[name=attention]", "self_attn")
    assert page.locator(".attention figure").count() == 1


def test_a_bar_names_all_layers_between_two_states(opened):
    made = case("encoder", num_layers=4)
    first = drawn("encoder", num_layers=3)
    state = first.having({name: made.arrays[name] for name in first.arrays}).computed().arrays["y"]
    page = opened(made.having({"hidden_states.3": state * 1.01, "hidden_states.4": made.arrays["y"]}).write("case"))
    assert page.locator(".bars > [title]").all_text_contents() == ["layers 0 to 2", "layer 3"]
    assert page.locator("[name=layer] option").all_text_contents() == [f"layers.{n}" for n in range(4)]


@pytest.mark.filterwarnings("ignore")
def test_a_kernel_with_key_lengths_and_lse_has_its_maps(opened):
    with_outputs(drawn("attention", lse=True, key_lengths=True), is_causal=True).write("case")
    assert read(opened("case"), "attention", 0, 0)[0].endswith("query 0, key 0")


def test_a_model_of_transformers_has_its_maps(opened):
    model = tiny("T5ForConditionalGeneration")
    inputs = inputs_for(model)
    page = opened(save(Path("case"), model, inputs | outputs_of(model, inputs)), "--maps")
    page.select_option("[name=layer]", "decoder.block.1")
    assert ["EncDec" in name for name in page.locator("[name=attention] option").all_text_contents()] == [False, True]


def test_the_traces_are_listed_in_order(opened):
    made = case(batch=2)
    arrays = made.arrays
    q, v = (arrays[x] @ arrays[f"w_{x}.weight"].T + arrays[f"w_{x}.bias"] for x in "qv")
    wrong = made.having({"w_v.bias": arrays["w_v.bias"] + 0.1}).computed()
    page = opened(made.having({"y": wrong.arrays["y"], "trace.a": v + 0.1, "trace.b": q}).write("case"))
    rows = [row.split("\t") for row in page.locator(".traces tr").all_inner_texts()[1:]]
    assert [(row[0], row[1], row[3]) for row in rows] == [("b", "right", "w_q"), ("a", "first wrong", "w_v")]


@pytest.mark.parametrize("theme", ["light", "dark"])
@pytest.mark.parametrize("width", [360, 640])
def test_a_narrow_window_in_both_themes(opened, theme, width):
    arrays, exact = kernel(9, scale=1)
    write("a/rather/long/path/to/the/case", arrays | {"attn_weights": exact}, tokens=["a long token"] * 9)
    write("a/second", arrays)
    page = opened("a", color_scheme=theme, viewport={"width": width, "height": 800})
    expect(page.locator(".attention").first).to_be_visible()
    overflowing = "[document.documentElement, ...document.querySelectorAll('.scrolls, .heatmap')]"
    assert page.evaluate(f"{overflowing}.filter(node => node.scrollWidth > node.clientWidth).length") == 0
    assert page.locator(".case .name").first.bounding_box()["width"] > 0.8 * width
    brightness = "name => +getComputedStyle(document.body)[name].match(/\\d+/)[0]"
    contrast = page.evaluate(brightness, "backgroundColor") - page.evaluate(brightness, "color")
    assert contrast > 150 if theme == "light" else contrast < -150


@pytest.mark.parametrize(("options", "is_cut_short"), [([], False), (["-x"], True)])
def test_a_run_that_is_cut_short_says_so(opened, options, is_cut_short):
    command = [sys.executable, "-m", "pytest", f"--parity={suite()}", "--parity-html=report.html", *options]
    out = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    assert ("7 failures by cause" in out) != is_cut_short
    warnings = opened().locator(".warning").all_text_contents()
    assert ["after 1 of 9 tests" in text for text in warnings] == [True] * is_cut_short


def test_only_an_earlier_report_is_replaced(parity):
    case().write("good")
    assert [parity("check", "good", "--html", "report.html").status for _ in range(2)] == [0, 0]
    Path("notes.html").write_text("mine")
    assert "not overwritten" in parity("check", "good", "--html", "notes.html").err
    assert Path("notes.html").read_text() == "mine"


def test_a_report_that_cannot_be_written_leaves_the_earlier_one(parity):
    parity("check", case().write("good"), "--html", "report.html")
    earlier = Path("report.html").read_bytes()
    limited = ["sh", "-c", 'ulimit -f 1; trap "" XFSZ; exec "$@"', "sh", sys.executable, "-B", *PARITY[1:]]
    done = subprocess.run([*limited, "check", "good", "--html", "report.html"], capture_output=True, check=False)
    assert (done.returncode, done.stderr) == (2, b"parity: report.html cannot be written: File too large.\n")
    assert Path("report.html").read_bytes() == earlier
    assert sorted(os.listdir()) == ["good", "report.html"]
