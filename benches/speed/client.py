"""rankbook's kernel, through a real Jupyter client."""

import csv
import os
import subprocess
from pathlib import Path
from typing import Any, Self, cast

from jupyter_client.manager import start_new_kernel
from jupyter_client.provisioning import LocalProvisioner


class Kernel:
    def __init__(self, program: str) -> None:
        self.program = program
        self.manager, self.client = start_new_kernel(
            kernel_name="rankbook", env=os.environ | {"RAYON_NUM_THREADS": "1"}
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.client.stop_channels()
        self.manager.shutdown_kernel()

    def run(self, code: str) -> str:
        """The cell's value, or else what it printed."""
        shown: dict[str, str] = {}

        def keep(message: dict[str, Any]) -> None:
            kind, content = message["msg_type"], message["content"]
            shown[kind] = shown.get(kind, "") + (content.get("text") or content.get("data", {}).get("text/plain", ""))

        reply = self.client.execute_interactive(code, output_hook=keep)["content"]
        if reply["status"] != "ok":
            raise RuntimeError("\n".join(reply["traceback"]))
        return shown.get("execute_result", shown.get("stream", ""))

    def rank_pids(self) -> list[int]:
        return [int(row.split()[2]) for row in self.run(":status").splitlines()[1:] if row[:8] != "Training"]

    def recording_seconds(self, ranks: list[int]) -> float:
        """The processor time so far of the whole kernel, and of each rank's threads that talk to it."""
        threads = list(Path(f"/proc/{cast(LocalProvisioner, self.manager.provisioner).pid}/task").iterdir())
        for pid in ranks:
            own = Path(f"/proc/{pid}/task").iterdir()
            threads += [it for it in own if it.name == str(pid) or (it / "comm").read_text() == "events\n"]
        return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9

    def series(self, *names: str) -> list[list[tuple[int, float]]]:
        """Rank 0's steps and values, in the newest run."""
        text = subprocess.check_output([self.program, "export", "latest", "--format", "csv"], text=True)
        rows = [row for row in csv.DictReader(text.splitlines()) if row["rank"] == "0"]
        return [[(int(row["step"]), float(row["value"])) for row in rows if row["series"] == name] for name in names]


def peak_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024
