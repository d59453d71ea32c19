"""What one rank has seen of one step."""

from __future__ import annotations

import collections
from typing import Any

from .collectives import POINT_TO_POINT, Call, seconds_blocked
from .gradients import Survey
from .layers import Jumps, Sample
from .readback import Readback, read
from .timeline import Timeline

# A job that never takes a step must not fill the memory with its calls.
MAX_CALLS = 10_000


class Step:
    def __init__(self, number: int, timeline: Timeline) -> None:
        self.number = number
        self.timeline = timeline
        self.readback = Readback()
        self.has_begun = False
        self.has_backward = False
        self.calls: collections.deque[Call] = collections.deque(maxlen=MAX_CALLS)
        self.gradients: Survey | None = None
        self.layers: list[Sample] = []
        # The rest are copies that `readback` has made. Each loss comes with the scale that it must be divided by.
        self.losses: list[tuple[Any, Any]] = []
        self.sums_before_reduction: list[Any] = []
        self.lr: Any = None
        self.scale: Any = None
        self.next_scale: Any = None
        self.infs_found: list[Any] = []
        self.checksums: list[tuple[str, Any]] = []

    def message(self, rank: int, origin: float, jumps: Jumps) -> dict[str, object]:
        """`origin` is the time at which the recording began."""
        timeline = self.timeline
        calls = [call for call in self.calls if call.op not in POINT_TO_POINT]
        sums = [read(copied) for copied in self.sums_before_reduction]
        is_skipped = any(read(found) for found in self.infs_found)
        norms = self.gradients.norms_by_name() if self.gradients and (self.layers or rank == 0) else {}
        scale = 1.0 if self.scale is None else read(self.scale)
        # JSON has no NaN, so a number that may be one is sent as text.
        return {
            "step": self.number,
            "loss": str(sum(read(loss) / read(scale) for loss, scale in self.losses)) if self.losses else None,
            "lr": None if self.lr is None else str(read(self.lr)),
            "scale": None
            if self.next_scale is None
            else {"used": str(read(self.scale)), "next": str(read(self.next_scale)), "is_skipped": is_skipped},
            "gradients": self.gradients and self.gradients.message(),
            "layers": [sample.message(norms) for sample in self.layers] if self.gradients else [],
            "gradient_jumps": jumps.find(norms, scale) if rank == 0 and scale else [],
            "sum_before_reduction": str(sum(sums)) if sums else None,
            "checksums": [[name, read(copied)] for name, copied in self.checksums],
            "ended_us": round((timeline.last_change - origin) * 1e6),
            "duration_us": round((timeline.last_change - timeline.began) * 1e6),
            "phases": timeline.milliseconds(seconds_blocked([call for call in calls if call.began >= timeline.began])),
            "calls": [
                {
                    "op": call.op,
                    "bytes": call.bytes,
                    "group": call.group,
                    "sequence": call.sequence,
                    "is_leader": call.members[0] == rank,
                    "is_in_step": call.began >= timeline.began,
                    "duration_ns": round(call.seconds * 1e9),
                }
                for call in calls
                if call.seconds is not None
            ],
        }
