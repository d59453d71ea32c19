"""Checks `rankbook record` on real PyTorch jobs: python scripts/check-record.py RANKBOOK [CHECK...]

The jobs run in this Python, so run it in one with an older PyTorch too. The frameworks need transformers, accelerate
and lightning.
"""

from __future__ import annotations

import csv
import functools
import json
import math
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

RANKBOOK = str(Path(sys.argv[1]).resolve())
JOBS = Path(__file__).resolve().parents[1] / "tests/pytorch"
LAUNCH = [sys.executable, "-m", "torch.distributed.run"]
TORCHRUN = [*LAUNCH, "--standalone", "--nproc-per-node", "2"]
TRAIN, FRAMEWORKS = str(JOBS / "train.py"), str(JOBS / "frameworks.py")
RECORD = [RANKBOOK, "record", "--"]


def run(*command: str, code: int = 0) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == code, f"{command} exited with {done.returncode}:\n{done.stderr}"
    return done


def report(run_id: str = "latest") -> Any:
    return json.loads(run(RANKBOOK, "report", run_id, "--json").stdout)


def alarms() -> dict[str, tuple[list[int], int]]:
    return {it["kind"]: (it["ranks"], it["steps"][0]) for it in report()["findings"] if it["level"] != "note"}


def printed(output: str, word: str) -> list[list[str]]:
    return sorted(line.split()[1:] for line in output.splitlines() if line.startswith(f"{word} "))


def check_figures(output: str) -> None:
    rows = csv.DictReader(run(RANKBOOK, "export", "latest", "--format", "csv").stdout.splitlines())
    stored = {(row["series"], row["rank"], row["step"]): float(row["value"]) for row in rows}
    losses = printed(output, "loss")
    assert report()["steps"] == max(int(step) for _, step, *_ in losses)
    for rank, step, loss, *norm in losses:
        ranks = ["0", "1"] if rank == "mean" else [rank]
        found = sum(stored["loss", it, step] for it in ranks) / len(ranks)
        assert math.isclose(found, float(loss), rel_tol=1e-6), f"the loss of step {step} is {found}, not {loss}"
        if norm and math.isfinite(float(norm[0])):
            found = stored["grad_norm", "", step]
            assert math.isclose(found, float(norm[0]), rel_tol=1e-5), f"the norm of step {step} is {found}, not {norm}"
    assert report()["state"] == "finished" and not alarms(), report()


def changes_nothing(*command: str) -> None:
    plain, recorded = run(*command), run(*RECORD, *command)
    assert printed(recorded.stdout, "weights") == printed(plain.stdout, "weights") != []
    assert "Training goes on" not in recorded.stderr, recorded.stderr
    check_figures(recorded.stdout)


def names(faults: str, expected: dict[str, tuple[list[int], int]], code: int = 0) -> None:
    run(*RECORD, *TORCHRUN, TRAIN, "--fault", *faults.split(), code=code)
    assert alarms() == expected, report()["findings"]


def is_healthy(job: str, steps: list[int]) -> None:
    run(*RECORD, sys.executable, str(JOBS / "unusual.py"), job)
    reports = [report(it["id"]) for it in json.loads(run(RANKBOOK, "runs", "--json").stdout)]
    assert [(it["state"], it["steps"], it["findings"]) for it in reports] == [("finished", it, []) for it in steps], (
        reports
    )


def learning(faults: dict[str, dict[str, str]]) -> None:
    """`faults` has the kinds of finding that each must give, each with a part of its evidence."""
    output = run(*RECORD, *TORCHRUN, str(JOBS / "learning.py"), *faults).stdout
    runs = json.loads(run(RANKBOOK, "runs", "--json").stdout)[::-1]
    assert len(runs) == len(faults), runs
    for index, (fault, expected) in enumerate(faults.items()):
        summary = runs[index]
        found = {it["kind"]: it["evidence"] for it in report(summary["id"])["findings"] if it["level"] != "note"}
        assert found.keys() == expected.keys(), (fault, found)
        assert all(expected[kind] in evidence for kind, evidence in found.items()), (fault, found)
        rows = csv.DictReader(run(RANKBOOK, "export", summary["id"], "--format", "csv").stdout.splitlines())
        stored = {(row["series"], row["step"]): float(row["value"]) for row in rows}
        for name, step, tensor, *norms in printed(output, "norms"):
            for series, norm in {"weight_norm": norms[0], "grad_norm": norms[1], "update_ratio": norms[2]}.items():
                if name == fault and int(step) <= 200:
                    value = stored[f"layers/{series}/{tensor}", step]
                    assert math.isclose(value, float(norm), rel_tol=1e-4), (fault, step, tensor, series, value, norm)


def skipped_collective() -> None:
    """gloo aborts at once, so the last steps may not have been sent. The evidence has the step all the same."""
    run(*RECORD, *TORCHRUN, TRAIN, "--fault", "skip@20", code=1)
    [finding] = report()["findings"]
    assert (finding["kind"], finding["ranks"]) == ("hang", [1]), finding
    assert (
        "rank 1 called all_reduce of 5.3 KiB in step 21, where rank 0 called all_reduce of 4 B" in finding["evidence"]
    )


def restart() -> None:
    # With the store that torchrun shares between attempts, gloo may dial the ranks of the last one.
    command = ["env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", *TORCHRUN, "--max-restarts", "1", TRAIN]
    run(*RECORD, *command, "scaler", "checkpoint", "--fault", "kill@20")
    child = report()
    assert (child["state"], child["steps"], report(child["parent"])["state"]) == ("finished", 45, "failed"), child


def two_hosts() -> None:
    """Each `record` has its own store, and they meet over TCP."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = ["--nnodes", "2", "--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]
    second = [RANKBOOK, "--store", "second", "record", "--", *LAUNCH, *place, "--node-rank", "1", TRAIN]
    with subprocess.Popen(second, stdout=subprocess.PIPE, text=True) as other:
        output = run(*RECORD, *LAUNCH, *place, "--node-rank", "0", TRAIN).stdout + other.communicate()[0]
    assert report()["ranks"] == 2 and not list(Path("second").glob("*"))
    check_figures(output)


def recorder_killed() -> None:
    command = [*TORCHRUN, TRAIN, "--fault", "slow@1"]
    with subprocess.Popen([*RECORD, *command], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        assert job.stdout and job.stdout.readline()
        time.sleep(1)
        job.kill()
        output, errors = job.communicate()
    assert printed(output, "weights") == printed(run(*command).stdout, "weights") != []
    assert errors.count("the recorder has gone") == 1, errors
    assert report()["state"] == "crashed"


CHECKS: dict[str, Callable[[], None]] = {
    "plain": functools.partial(changes_nothing, sys.executable, TRAIN),
    **{
        name: functools.partial(changes_nothing, *TORCHRUN, TRAIN, *name.split("+"))
        for name in ["ddp+workers", "scaler+accumulate", "fsdp", "compile+bf16"]
    },
    **{
        name: functools.partial(changes_nothing, *TORCHRUN, FRAMEWORKS, name)
        for name in ["trainer", "accelerate", "lightning"]
    },
    "folds": lambda: is_healthy("folds", [60, 60, 60]),
    "full-graph": lambda: is_healthy("full_graph", [5]),
    "no-loss": lambda: is_healthy("no_loss", [5]),
    "uneven": lambda: is_healthy("uneven", [31]),
    "nan": lambda: names("nan@20", {"bad-batch": ([1], 20), "diverged": ([0, 1], 21)}),
    "spike+slow+drift": lambda: names(
        "spike@30 slow@8 drift@25", {"bad-batch": ([1], 30), "straggler": ([1], 8), "replica-drift": ([1], 40)}
    ),
    "loader+sqrt": lambda: names("slow-loader@1 sqrt@40", {"input-bound": ([0, 1], 6), "nan-gradient": ([1], 40)}),
    "learning": lambda: learning(
        {
            **{healthy: {} for healthy in ["healthy", "frozen", "warm-up"]},
            "no-rate": {"not-learning": "the learning rate of 0."},
            "high-rate": {"rate-too-high": ""},
            "vanishing": {"vanishing-gradient": "in 0"},
            "overfitting": {"overfitting": "val_loss rose"},
            "same-data": {"same-data": "ranks 0-1"},
        }
    ),
    "leak+slowdown": lambda: learning({"leak+slowdown": {"memory-creep": "rank 1", "slowdown": "forward"}}),
    "skip": skipped_collective,
    "finish": lambda: names("finish@20", {"hang": ([1], 20)}, code=1),
    "kill": lambda: names("kill@20", {"rank-lost": ([1], 19)}, code=1),
    "raise": lambda: names("raise@20", {"rank-lost": ([1], 19)}, code=1),
    "restart": restart,
    "two-hosts": two_hosts,
    "recorder-killed": recorder_killed,
}


def main() -> int:
    failures = 0
    for name in sys.argv[2:] or CHECKS:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            os.environ.update(RANKBOOK_STORE=f"{folder}/store", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
            try:
                CHECKS[name]()
                print(f"{name}: ok", flush=True)
            except AssertionError as error:
                failures += 1
                print(f"{name}: FAILED: {error}", flush=True)
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
