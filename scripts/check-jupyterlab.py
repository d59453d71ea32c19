#!/usr/bin/env python3
"""Runs the quickstart in a real JupyterLab, interrupts it and restarts it, and saves a picture of each theme.

Usage: scripts/check-jupyterlab.py FOLDER_FOR_PICTURES
It needs a release build of rankbook, `pip install jupyterlab playwright`, and chromium on the PATH.
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import Page, expect, sync_playwright

RANKBOOK = Path(__file__).resolve().parent.parent / "target/release/rankbook"
PATIENCE_MS = 1_200_000


def start_lab(work: Path) -> tuple["subprocess.Popen[bytes]", str]:
    subprocess.run([RANKBOOK, "install", "--prefix", work, "--store", work / "store"], check=True)
    subprocess.run([RANKBOOK, "new", work / "q.ipynb"], check=True)
    folders = {"JUPYTER_PATH": "share/jupyter", "JUPYTER_CONFIG_DIR": "config", "JUPYTER_RUNTIME_DIR": "runtime"}
    environment = os.environ | {name: str(work / folder) for name, folder in folders.items()}
    flags = ["--no-browser", "--allow-root", "--expose-app-in-browser", "--LabApp.news_url=", "--log-level=WARN"]
    flags += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate", "--LabApp.extension_manager=readonly"]
    token = secrets.token_hex()
    command = [sys.executable, "-m", "jupyterlab", "--ip=127.0.0.1", *flags]
    lab = subprocess.Popen(command, cwd=work, env=environment | {"JUPYTER_TOKEN": token})
    while not (found := list(work.glob("runtime/jpserver-*.json"))):
        assert lab.poll() is None, "JupyterLab has ended"
        time.sleep(1)
    time.sleep(1)
    return lab, f"{json.loads(found[0].read_text())['url']}lab/tree/q.ipynb?token={token}"


def command(page: Page, name: str, **arguments: str) -> None:
    page.evaluate("([name, args]) => { window.jupyterapp.commands.execute(name, args); }", [name, arguments])


def type_in_new_cell(page: Page, code: str) -> None:
    command(page, "notebook:insert-cell-below")
    page.locator(".jp-Cell.jp-mod-active .cm-content").click()
    page.keyboard.insert_text(code)


def shows(page: Page, text: str) -> None:
    expect(page.locator(".jp-OutputArea").get_by_text(text).first).to_be_attached(timeout=PATIENCE_MS)


def use(page: Page, pictures: Path) -> None:
    page.get_by_text("Rust (rankbook) | Idle").wait_for(timeout=PATIENCE_MS)
    command(page, "notebook:run-all-cells")
    shows(page, "accuracy 0.9")
    type_in_new_cell(page, '(params.get("layers.1.bias")? * (rank() + 1) as f64)?')
    command(page, "notebook:run-cell")
    shows(page, "not finite")
    for theme in ["Light", "Dark"]:
        command(page, "apputils:change-theme", theme=f"JupyterLab {theme}")
        page.locator(f"body[data-jp-theme-name='JupyterLab {theme}']").wait_for(state="attached")
        page.locator("#jupyterlab-splash").wait_for(state="detached")
        page.screenshot(path=pictures / f"{theme.lower()}.png")

    type_in_new_cell(page, "trainer.ru")
    page.keyboard.press("Tab")
    expect(page.locator(".jp-Completer-item").first).to_contain_text("run", timeout=PATIENCE_MS)
    page.keyboard.press("Enter")
    page.keyboard.insert_text("(1_000_000)?;")
    command(page, "notebook:run-cell")
    shows(page, "/1,002,000")
    command(page, "notebook:interrupt-kernel")
    shows(page, "interrupted after step")

    command(page, "notebook:restart-kernel")
    page.locator(".jp-Dialog .jp-mod-accept").click()
    time.sleep(3)
    page.get_by_text("Rust (rankbook) | Idle").wait_for(timeout=PATIENCE_MS)
    type_in_new_cell(page, "trainer")
    command(page, "notebook:run-cell")
    shows(page, "cannot find value `trainer`")


def main() -> None:
    pictures = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as work, sync_playwright() as playwright:
        lab, url = start_lab(Path(work))
        try:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 1300, "height": 3000})
            page.goto(url)
            try:
                use(page, pictures)
            finally:
                page.screenshot(path=pictures / "last.png")
        finally:
            lab.terminate()
            lab.wait()
    print(f"JupyterLab ran, interrupted and restarted the quickstart. The pictures are in {pictures}.")


if __name__ == "__main__":
    main()
