#!/usr/bin/env python3
"""Runs the healthy example notebooks with several seeds, and fails if any gets a warning or an error.

Usage: scripts/check-examples.py FOLDER [--seeds N] [--twice] [--param NAME=VALUE]... [NOTEBOOK...]
The notebooks run in FOLDER, which holds their data files. It needs a release build of rankbook.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RANKBOOK = ROOT / "target/release/rankbook"
HEALTHY = ["quickstart", "job", "gan", "gpt", "images", "sharding", "wide-deep", "bert", "finetune"]


def alarms(name: str, seed: int, args: argparse.Namespace) -> list[str]:
    notebook = json.loads((ROOT / f"notebooks/{name}.ipynb").read_text())
    for cell in notebook["cells"]:
        cell["source"] = re.sub(r"(Precision::\w+, |shuffle\()7\b", rf"\g<1>{seed}", "".join(cell["source"]))
    notebook["cells"] = [cell for cell in notebook["cells"] for _ in range(2 if args.twice else 1)]
    with tempfile.TemporaryDirectory(dir=args.folder) as work:
        for file in args.folder.iterdir():
            Path(work, file.name).symlink_to(file.resolve())
        path = Path(work, "notebook.ipynb")
        path.write_text(json.dumps(notebook))

        def rankbook(*words: str) -> subprocess.CompletedProcess[str]:
            return subprocess.run([RANKBOOK, "--store", f"{work}/store", *words], capture_output=True, text=True)

        ran = rankbook("run", str(path), *(f"--param={it}" for it in args.param))
        if ran.returncode != 0:
            return [ran.stderr]
        runs = json.loads(rankbook("runs", "--json").stdout)
        findings = [it for run in runs for it in json.loads(rankbook("report", run["id"], "--json").stdout)["findings"]]
    return [f"{it['kind']} at {it['steps']}: {it['evidence']}" for it in findings if it["level"] != "note"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("notebooks", nargs="*", default=HEALTHY)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--twice", action="store_true", help="runs each cell twice in a row")
    parser.add_argument("--param", action="append", default=[])
    args = parser.parse_intermixed_args()
    failures = 0
    for name in args.notebooks:
        for seed in range(1, args.seeds + 1):
            found = alarms(name, seed, args)
            failures += bool(found)
            print(f"{name}, seed {seed}:", "\n".join(found) or "ok", flush=True)
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
