"""Times rankbook and its peers in turn, on 2 ranks of one thread, and prints a table. `scripts/benchmark` runs it."""

import argparse
import itertools
import json
import os
import random
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import peers
from client import Kernel, peak_bytes
from peers import FIRST_CELL, seconds_of, small_cell

MODELS = (Path(__file__).parent / "cells/models.rs").read_text()
DIGITS = (Path(__file__).parents[2] / "README.md").read_text().split("```rust\n")[1].split("trainer.run")[0]
# Of the matrix products in one rank's step. Attention counts whole, with no saving by its mask.
OPERATIONS = {
    "mlp": 128 * (4 * 784 * 1024 + 6 * 1024 * 1034),
    "gpt": 6 * 1024 * (4 * 128 * (384 + 128 + 2 * 512 + 2 * 128) + 128 * 256),
}
CELLS = 7
# Each one's title, and its rows for each rank, tokens in a row, steps to warm up and steps to time.
ARCHITECTURES = {
    "mlp": ("MLP", [128, 0, 10, 50]),
    "resnet": ("ResNet-18", [4, 0, 2, 5]),
    "vit": ("ViT-S/16", [2, 0, 2, 5]),
    "bert": ("BERT-base", [2, 128, 2, 3]),
    "gpt": ("DistilGPT2", [1, 1024, 2, 3]),
    "llama": ("stock Llama", [1, 256, 2, 3]),
    "lora": ("SmolLM2 LoRA", [1, 256, 2, 3]),
}

# What is measured, the peer, the unit, and then rankbook's figure and the peer's.
Pair = tuple[str, str, str, float, float]
UNITS = {"s": 1, "ms": 1e3, "µs": 1e6, "MB": 1e-6, "GFLOP/s": 1e-9}


def steps(kernel: Kernel) -> Iterator[Pair]:
    peak = peers.pytorch("peak")["peak"]
    for model, operations in OPERATIONS.items():
        ours, name = {}, model.upper()
        for precision in ["F32", "Bf16", "F16"]:
            kernel.run(":restart")
            ours[precision] = float(kernel.run(f'time_steps("{model}", Precision::{precision})?'))
            memory, measure = max(map(peak_bytes, kernel.rank_pids())), f"{model}/{precision.lower()}"
            if precision == "F16":
                yield f"{name} step, f16", "rankbook in f32", "ms", ours["F16"], ours["F32"]
                continue
            theirs = peers.pytorch(measure)
            yield f"{name} step, {precision.lower()}", "PyTorch DDP", "ms", ours[precision], theirs[measure]
            if precision == "F32":
                yield f"{name} step's products, f32", "matmul peak", "GFLOP/s", operations / ours["F32"], peak
                yield f"{name} rank's peak memory, 60 steps", "PyTorch DDP", "MB", memory, theirs["peak_bytes"]


def architectures(kernel: Kernel, names: list[str], precisions: list[str]) -> Iterator[Pair]:
    kernel.run(":dep rankbook-lm\n" + (Path(__file__).parent / "cells/architectures.rs").read_text())
    for precision, name in itertools.product(precisions, names):
        title, sizes = ARCHITECTURES[name]
        kernel.run(":restart")
        idle = max(map(peak_bytes, kernel.rank_pids()))
        printed = kernel.run(f'time_architecture("{name}", Precision::{precision}, {sizes})?;')
        ours = json.loads(printed[printed.index('{"seconds"') :].splitlines()[0])
        memory = max(map(peak_bytes, kernel.rank_pids())) - idle
        longest = sorted(ours["operations"].items(), key=lambda it: -it[1])[:5]
        total = sum(ours["operations"].values())
        print(f"{title}, {precision.lower()}:", ", ".join(f"{it} {seconds / total:.0%}" for it, seconds in longest))
        if (name, precision) == ("gpt", "F32"):
            profiles = (f'architecture("gpt", Precision::F32, 1, {length})?.profile(1)?' for length in [1024, 512])
            long, short = (float(kernel.run(it).split("and saved ")[1].split()[0]) * 1e6 for it in profiles)
            yield f"{title} activations, 1,024 tokens", "512 tokens", "MB", long, short
        kernel.run(":restart")
        # Without the processor's help, PyTorch's bf16 can take many minutes for one step.
        limit = round(4 * ours["seconds"] + 5) if precision == "Bf16" else 0
        theirs = peers.pytorch_architecture(name, precision, *sizes, limit)
        measure = f"{title} step, {precision.lower()}"
        if theirs is None:
            yield measure, "PyTorch DDP, stopped in its first step", "ms", ours["seconds"], limit
            continue
        assert f" {theirs['weights']} elements" in ours["params"], f"{title} is not its twin's size: {ours}, {theirs}"
        yield measure, "PyTorch DDP", "ms", ours["seconds"], theirs["seconds"]
        yield f"{title} memory above idle, {precision.lower()}", "PyTorch DDP", "MB", memory, theirs["bytes"]


def sums(kernel: Kernel, work: Path) -> Iterator[Pair]:
    for name, size, calls in [
        ("4 B", 4, 2000),
        ("4 KiB", 4096, 2000),
        ("1 MiB", 1 << 20, 500),
        ("64 MiB", 1 << 26, 20),
    ]:
        ours = float(kernel.run(f"time_all_reduce({size}, {calls})?"))
        yield f"all-reduce, {name}", "Open MPI", "µs", ours, peers.open_mpi(work, size, calls)
        if size <= 4096:
            measure = f"sum/{size}/{calls}"
            yield f"all-reduce, {name}", "gloo", "µs", ours, peers.pytorch(measure)[measure]


def recording(kernel: Kernel) -> Iterator[Pair]:
    count = 1000
    # A whole step of a model that computes nothing is more than what a step spends on its events. A rank that is alone
    # records the same events, and waits for no other.
    events = float(kernel.run(':ranks 1\ntime_steps("tiny", Precision::F32)?'))
    kernel.run(':ranks 2\n:restart\nlet trainer = build("mlp", Precision::F32)?;')
    ranks = kernel.rank_pids()
    before = kernel.recording_seconds(ranks)
    step = seconds_of(kernel.run, f":train {count}\n:wait") / count
    beside = (kernel.recording_seconds(ranks) - before) / count / len(ranks)
    times, snapshots, held = kernel.series("step_ms", "sys/snapshot_ms", "sys/snapshots_mib")
    # Each tenth step surveys the gradients, and after the first 200 each fiftieth samples the layers too.
    plain, surveyed, sampled = (
        statistics.median(
            ms for number, ms in times if number > 200 and (number % 10 == 0) + (number % 50 == 0) == kind
        )
        for kind in range(3)
    )
    survey = (max(0, surveyed - plain) / 10 + max(0, sampled - surveyed) / 50) / 1e3
    checksum = float(kernel.run("time(1, 9, || trainer.params().checksum().map(drop))?")) / 100

    yield "recording, for each rank", "the MLP step", "ms", events + beside + survey + checksum, step
    yield "snapshots", "the MLP step", "ms", sum(ms for _, ms in snapshots) / 1e3 / count, step
    yield "snapshots' memory", "their budget", "MB", max(mib for _, mib in held) * 2**20, 2**30
    memory = max(map(peak_bytes, ranks))
    yield "MLP rank's peak memory, 1,000 steps", "PyTorch DDP", "MB", memory, peers.pytorch("mlp/f32")["peak_bytes"]


def touch(args: argparse.Namespace) -> Iterator[Pair]:
    their_start, their_cell = peers.plain_evcxr(args.plain_evcxr, args.work, CELLS)
    began = time.perf_counter()
    with Kernel(args.rankbook) as kernel:
        kernel.run(f":ranks 2\n{FIRST_CELL}")
        yield "warm start to the first result", "plain evcxr", "s", time.perf_counter() - began, their_start
        on_two = statistics.median(seconds_of(kernel.run, small_cell(number)) for number in range(CELLS))
        yield "small cell", "plain evcxr", "s", on_two, their_cell
        kernel.run(f":ranks 8\n{FIRST_CELL}")
        on_eight = statistics.median(seconds_of(kernel.run, small_cell(number)) for number in range(CELLS))
        yield "small cell on 8 ranks", "the same on 2", "s", on_eight, on_two
        kernel.run(f":ranks 2\n{DIGITS}")
        step = statistics.median([seconds_of(kernel.run, ":step") for _ in range(220)][20:])
    yield "`:step` on the digits", "ipyparallel's empty cell", "ms", step, peers.empty_python_cell(args.work)


def long_run(kernel: Kernel) -> Iterator[Pair]:
    kernel.run(f":restart\n{DIGITS}")
    peaks = []
    for count in [10_000, 90_000]:
        kernel.run(f":train {count}\n:wait")
        peaks.append(max(map(peak_bytes, kernel.rank_pids())))
    yield "digits rank's peak memory, 100,000 steps", "after 10,000", "MB", peaks[1], peaks[0]


def tables(kernel: Kernel) -> Iterator[Pair]:
    def measure(mode: str, rows: int, cache: int = 20_000) -> tuple[float, int]:
        kernel.run(":restart")
        seconds = float(kernel.run(f'time_table("{mode}", {rows}, {cache})?'))
        return seconds, max(map(peak_bytes, kernel.rank_pids()[:2]))

    def hold_matrix(blocks: int) -> int:
        kernel.run(f":restart\nhold_matrix({blocks})?;")
        return max(map(peak_bytes, kernel.rank_pids()[:2]))

    kernel.run(":ranks 2 --servers 1")
    large = {}
    for mode in ["host", "sliced", "served", "cached"]:
        large[mode], small = measure(mode, 20_000_000), measure(mode, 2_000_000)
        table = f"{mode} table of 20 million rows"
        yield f"step, {table}", "2 million rows", "ms", large[mode][0], small[0]
        if mode in ["served", "cached"]:
            yield f"rank's peak memory, {table}", "2 million rows", "MB", large[mode][1], small[1]
    theirs = peers.pytorch("table")["table"]
    yield "step, host table of 20 million rows", "PyTorch DDP, sparse", "ms", large["host"][0], theirs
    roomy = measure("cached", 20_000_000, 1_000_000)[1]
    yield "rank's peak memory, cache of a million rows", "of 20,000", "MB", roomy, large["cached"][1]
    yield "rank's peak memory, sliced table", "the whole table", "MB", large["sliced"][1], large["host"][1]
    yield "rank's peak memory, sharded matrix", "the whole matrix", "MB", hold_matrix(2), hold_matrix(1)


def finetune(kernel: Kernel, work: Path) -> Iterator[Pair]:
    source, data = "HuggingFaceTB/SmolLM2-135M-Instruct", work / "tokens.jsonl"
    rows = ({"input_ids": random.Random(row).choices(range(49152), k=256)} for row in range(24))
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    kernel.run(":dep rankbook-lm\n" + (Path(__file__).parent / "cells/finetune.rs").read_text())
    for ranks, precision, dtype in [(1, "F32", "float32"), (4, "F32", "float32")]:
        is_lora, batch = ranks == 1, 4 // ranks
        kernel.run(f":ranks {ranks}\n:restart")
        arguments = f'"{source}", "{data}", Precision::{precision}, {json.dumps(is_lora)}, {batch}'
        seconds = float(kernel.run(f"time_finetune({arguments})?"))
        memory = max(map(peak_bytes, kernel.rank_pids()))
        kernel.run(":restart")
        their_seconds, their_memory, idle = peers.pytorch_finetune(ranks, source, str(data), dtype, str(batch))
        what, peer = (f"LoRA, {precision.lower()}", "PEFT") if is_lora else ("sharded on 4 ranks, f32", "FSDP2")
        yield f"SmolLM2 step, {what}", peer, "s", seconds, their_seconds
        yield f"SmolLM2 rank's peak memory, {what}", peer, "MB", memory, their_memory
        yield f"SmolLM2 rank's peak memory, {what}", f"{peer} less its imports", "MB", memory, their_memory - idle


def one_round(args: argparse.Namespace, is_first: bool) -> Iterator[Pair]:
    if "touch" in args.parts:
        yield from touch(args)
    if set(args.parts) == {"touch"}:
        return
    with Kernel(args.rankbook) as kernel:
        kernel.run(f":ranks 2\n{MODELS}")
        yield from steps(kernel) if "steps" in args.parts else []
        if "architectures" in args.parts and is_first:
            yield from architectures(kernel, args.models, args.precisions)
        yield from sums(kernel, args.work) if "sums" in args.parts else []
        yield from recording(kernel) if "recording" in args.parts else []
        yield from long_run(kernel) if "memory" in args.parts and is_first else []
        yield from tables(kernel) if "tables" in args.parts and is_first else []
        yield from finetune(kernel, args.work) if "finetune" in args.parts and is_first else []


def row(measure: str, peer: str, unit: str, pairs: list[tuple[float, float]]) -> str:
    ours, theirs = (statistics.median(side) * UNITS[unit] for side in zip(*pairs, strict=True))
    ratios = [own / other for own, other in pairs]
    figure = [f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in (ours, theirs)]
    spread = f"{min(ratios):.2g} to {max(ratios):.2g}" if len(ratios) > 1 else ""
    return f"| {measure} | {figure[0]} {unit} | {peer} | {figure[1]} {unit} | {ours / theirs:.2g} | {spread} |"


def main() -> None:
    parts = ["architectures", "steps", "sums", "recording", "touch", "memory", "tables", "finetune"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--models", nargs="+", choices=ARCHITECTURES, default=list(ARCHITECTURES))
    parser.add_argument("--precisions", nargs="+", choices=["F32", "Bf16"], default=["F32", "Bf16"])
    parser.add_argument("--work", type=Path, required=True, help="keeps the peers' builds")
    parser.add_argument("--built", type=Path, required=True, help="cargo's JSON messages, which name the programs")
    args = parser.parse_args()
    messages = [json.loads(line) for line in args.built.read_text().splitlines()]
    programs = {message["target"]["name"]: message["executable"] for message in messages if message.get("executable")}
    args.rankbook, args.plain_evcxr = programs["rankbook"], programs["plain_evcxr"]
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])

    found = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"RANKBOOK_STORE": f"{folder}/store", "JUPYTER_PATH": f"{folder}/share/jupyter"}
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        subprocess.run([args.rankbook, "install", "--prefix", folder], check=True)
        if "touch" in args.parts:
            peers.plain_evcxr(args.plain_evcxr, args.work, 1)
        for number in range(args.rounds):
            for measure, peer, unit, ours, theirs in one_round(args, number == 0):
                found[measure, peer, unit].append((ours, theirs))
                print(f"round {number + 1}:", row(measure, peer, unit, [(ours, theirs)]), flush=True)
    print("\n| Measure | rankbook | Beside | Its figure | Ratio | Over the rounds |\n|---|---|---|---|---|---|")
    print("\n".join(row(*key, pairs) for key, pairs in found.items()))


if __name__ == "__main__":
    main()
