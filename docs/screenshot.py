"""The top of a report as a picture: python docs/screenshot.py REPORT PICTURE"""

import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

with sync_playwright() as playwright:
    page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
    page.set_viewport_size({"width": 1060, "height": 808})
    page.goto(Path(sys.argv[1]).absolute().as_uri())
    page.screenshot(path=sys.argv[2])
