import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from helpers import PARITY, case, drawn

HOSTILE = "<img src=x onerror=alert(1)> $x^{ &amp;"


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    assert program, "These tests need Chromium on PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


def test_the_page_in_a_browser(parity, browser):
    case().write("suite/a_good")
    case().having({"y": None}).write("suite/b_broken")
    wrong = drawn(key_len=5).computed(is_causal=True).having({"attn_weights": np.full((3, 2, 5, 5), np.nan)})
    (wrong.write(f"suite/{HOSTILE}") / "tokens.txt").write_text(f"{HOSTILE}\n</script>\n$\\frac\n日本\n \n")
    assert parity("check", "suite", "--html", "out/report.html", "--maps").status == 2

    page, noise, requests = browser.new_page(), [], []
    for event in "console", "pageerror", "dialog":
        page.on(event, lambda message: noise.append(message))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(address := Path("out/report.html").absolute().as_uri())

    def shown():
        return page.locator(".case:visible > summary code").all_text_contents()

    assert shown() == [f"suite/{HOSTILE}", "suite/b_broken", "suite/a_good"]
    assert page.locator(".token").all_text_contents()[:2] == [HOSTILE, "</script>"]
    assert page.evaluate("Promise.all([...document.images].map(i => (i.loading = 'eager', i.decode())))") == [None] * 3
    page.fill("#filter", "GOOD mha")
    assert shown() == ["suite/a_good"]
    page.fill("#filter", "")
    page.select_option("#status", "error")
    assert shown() == ["suite/b_broken"]
    assert page.inner_text("#count") == "1 of 3 cases"
    assert noise == []
    assert [url for url in requests if not url.startswith("data:")] == [address]


def test_a_stack_gets_its_error_by_layer(parity):
    made = case("encoder")
    first = drawn("encoder", num_layers=1)
    state = first.having({name: made.arrays[name] for name in first.arrays}).computed().arrays["y"]
    made.having({"hidden_states.1": state, "hidden_states.2": made.arrays["y"] * 1.01}).write("stack")
    parity("check", "stack", "--html", "report.html")
    page = Path("report.html").read_text()
    assert 'alt="Error by layer"' in page
    assert 'alt="Self-attention, layer 1' in page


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


def test_blank_lines_after_the_tokens(parity):
    (case("encoder_layer").write("good") / "tokens.txt").write_text("a\nb\nc\nd\ne\n\n\n")
    parity("check", "good", "--html", "report.html", "--maps")
    assert Path("report.html").read_text().count('class="token"') == 5
