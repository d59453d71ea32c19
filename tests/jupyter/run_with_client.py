"""Runs a notebook on the installed kernel, as any Jupyter front end would, and prints its output."""

import json
import sys
from pathlib import Path

from jupyter_client.manager import start_new_kernel


def print_streams(message):
    if message["msg_type"] == "stream":
        print(message["content"]["text"], end="")


notebook = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
manager, client = start_new_kernel(kernel_name=notebook["metadata"]["kernelspec"]["name"])
try:
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            reply = client.execute_interactive("".join(cell["source"]), timeout=1200, output_hook=print_streams)
            assert reply["content"]["status"] == "ok", reply["content"]
finally:
    client.stop_channels()
    manager.shutdown_kernel()
