#!/usr/bin/env python3
"""Runs the quickstart in a real JupyterLab: interrupts it, reloads the page while it trains, and restarts it.

It then opens the reports of several runs, narrow and wide, and saves pictures of everything in each theme.

Usage: scripts/check-jupyterlab.py FOLDER_FOR_PICTURES
It needs a release build of rankbook, `pip install jupyterlab playwright`, and chromium on the PATH.
"""

import itertools
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import Browser, Locator, Page, expect, sync_playwright

RANKBOOK = Path(__file__).resolve().parent.parent / "target/release/rankbook"
PATIENCE_MS = 1_200_000
TRAINING = """:ranks {ranks}
let (train, test) = datasets::digits()?.split_at(1500);
let params = Params::new(Precision::F16, 7);
let model = Mlp::new(&[64, 32, 10], params.builder())?;
let trainer = Trainer::builder(&params).name("digits").data(Loader::new(train).global_batch(64).shuffle(7));
trainer.optimizer(AdamW::new(3e-3)).evaluate_every({steps} / 10, test).loss(move |batch| {{
    {fault}
    cross_entropy(&model.forward(&batch["x"])?, &batch["y"])
}}).build()?.run({steps})?;"""
# Each has its ranks, its steps, and a statement of its loss.
REPORTS = {
    "short": (2, 40, ""),
    "million": (2, 1_000_000, ""),
    "failed": (2, 400, 'assert!((rank(), batch.step()) != (1, 250), "a label is out of range");'),
    "32-ranks": (
        32,
        150,
        "if rank() == 19 && batch.step() > 60 { std::thread::sleep(std::time::Duration::from_millis(40)) }",
    ),
}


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


def completes_first(page: Page, name: str) -> None:
    """JupyterLab gives up on a completion after a second, which a busy machine may exceed."""
    first = page.locator(".jp-Completer-item").first
    for _ in range(5):
        if not first.is_visible():
            page.keyboard.press("Tab")
            time.sleep(2)
    expect(first).to_contain_text(name)


def reload_while_it_trains(page: Page, pictures: Path) -> None:
    def run(code: str) -> Locator:
        type_in_new_cell(page, code)
        command(page, "notebook:run-cell")
        return page.locator(".jp-Cell.jp-mod-active .jp-OutputArea")

    expect(run(":train 200000")).to_contain_text("left  in the background", timeout=PATIENCE_MS)
    page.evaluate("window.jupyterapp.commands.execute('docmanager:save')")
    page.reload()
    page.get_by_text("Rust (rankbook) | Idle").wait_for(timeout=PATIENCE_MS)
    page.locator(".jp-CodeCell .jp-InputPrompt").last.click()
    bar = run(":status").locator(".rankbook").first
    expect(bar).not_to_have_text(bar.inner_text())
    expect(run(":pause")).to_contain_text("paused; :resume goes on")
    expect(run(":resume")).to_contain_text("steps/s  done", timeout=PATIENCE_MS)
    expect(run(":status")).to_contain_text("Training is done")
    page.screenshot(path=pictures / "reloaded.png")


def look_at_reports(browser: Browser, work: Path, pictures: Path) -> None:
    for name, (ranks, steps, fault) in REPORTS.items():
        cell = {"cell_type": "code", "metadata": {}, "source": TRAINING.format(ranks=ranks, steps=steps, fault=fault)}
        (work / "r.ipynb").write_text(json.dumps({"nbformat": 4, "metadata": {}, "cells": [cell]}))
        rankbook = [str(RANKBOOK), "--store", str(work / "store")]
        subprocess.run([*rankbook, "run", work / "r.ipynb", "--allow-errors"], check=True, capture_output=True)
        report = (pictures / f"{name}.html").resolve()
        subprocess.run([*rankbook, "report", "latest", "--html", report], check=True, capture_output=True)
        for width, theme in itertools.product([390, 1300], ["light", "dark"]):
            page = browser.new_page(viewport={"width": width, "height": 850}, color_scheme=theme)
            page.goto(report.as_uri())
            assert page.evaluate("document.documentElement.scrollWidth") <= width, f"{name} is wider than {width} px"
            if name == "failed":
                expect(page.get_by_text("a label is out of range").first).to_be_in_viewport()
            page.screenshot(path=pictures / f"{name}-{width}-{theme}.png", full_page=True)
            page.close()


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
    completes_first(page, "run")
    page.keyboard.press("Enter")
    page.keyboard.insert_text("(1_000_000)?;")
    command(page, "notebook:run-cell")
    shows(page, "/1,002,000")
    type_in_new_cell(page, "params.")
    completes_first(page, "builder")
    page.keyboard.press("Escape")
    expect(page.get_by_text("Rust (rankbook) | Busy")).to_be_visible()
    command(page, "notebook:interrupt-kernel")
    shows(page, "interrupted after step")
    reload_while_it_trains(page, pictures)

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
            look_at_reports(browser, Path(work), pictures)
        finally:
            lab.terminate()
            lab.wait()
    print(f"JupyterLab ran, interrupted, reloaded and restarted the quickstart. The pictures are in {pictures}.")


if __name__ == "__main__":
    main()
