"""The peer of the store's benchmark: PyTorch's TensorBoard writer, and TensorBoard's reader for scripts."""

import json
import random
import tempfile
from pathlib import Path
from time import perf_counter

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

POINTS = 200_000
TAGS = [f"figure/{number}" for number in range(8)]


def measure(folder: str) -> dict[str, float]:
    values = [random.random() for _ in range(POINTS)]
    began = perf_counter()
    # A long queue is its fastest setting.
    writer = SummaryWriter(folder, max_queue=POINTS)
    for index, value in enumerate(values):
        step, tag = divmod(index, len(TAGS))
        writer.add_scalar(TAGS[tag], value, step)
    writer.close()
    written = perf_counter()
    events = EventAccumulator(folder, size_guidance={"scalars": 0}).Reload()
    return {
        "open_ms": round((perf_counter() - written) * 1e3),
        "points": sum(len(events.Scalars(tag)) for tag in TAGS),
        "points_a_second": round(POINTS / (written - began)),
        "bytes_a_point": sum(path.stat().st_size for path in Path(folder).iterdir()) / POINTS,
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(measure(scratch), indent=2))
