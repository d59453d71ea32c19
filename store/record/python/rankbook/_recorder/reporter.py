"""The thread that sends a rank's steps, and says once a second where the rank is."""

from __future__ import annotations

import collections
import json
import os
import socket
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

import torch

from . import link, memory
from .collectives import Collectives
from .guard import guarded
from .readback import graph_capture

SEND_SECONDS = 0.1
# Beyond this many messages that wait, more are dropped and counted, so that training never waits.
MAX_QUEUED = 10_000
RENDEZVOUS_SECONDS = 30
LEADER_KEY = "rankbook/recorder"
LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), os.path.dirname(os.path.dirname(__file__)), "<frozen")


class Reporter:
    def __init__(self, hello: dict[str, Any], store: Any, collectives: Collectives) -> None:
        """`store` is the job's own key-value store. It is None if all ranks are known to be on this host."""
        self.hello, self.store, self.collectives = hello, store, collectives
        self.connection: socket.socket | None = None
        self.device: torch.device | None = None
        # Each entry says whether its message can be made yet, and makes it.
        self.queue: collections.deque[tuple[Callable[[], bool], Callable[[], object]]] = collections.deque()
        self.dropped = self.dropped_and_reported = 0
        self.is_stopping = threading.Event()
        self.is_alive = True
        self.thread = threading.Thread(target=self.run, name="rankbook-reporter", daemon=True)
        self.thread.start()

    def add(self, message: Callable[[], object], is_ready: Callable[[], bool] = lambda: True) -> None:
        if len(self.queue) < MAX_QUEUED:
            self.queue.append((is_ready, message))
        else:
            self.dropped += 1

    def stop(self) -> None:
        self.is_stopping.set()
        self.thread.join(3)

    def run(self) -> None:
        self.report()
        self.is_alive = False
        self.queue.clear()

    @guarded("this job")
    def report(self) -> None:
        try:
            self.send_until_stopped()
        except OSError:
            link.warn("the recorder has gone, so no more steps are recorded")
        finally:
            self.store = None

    def send_until_stopped(self) -> None:
        try:
            leader = None if self.store is None else self.find_leader()
        except LookupError:
            return link.warn("rank 0 is not being recorded. Put `rankbook record --` before the command on every host")
        # The job's store must be free to close when the job destroys its process group.
        self.store = None
        self.connection = link.connect()
        self.connection.settimeout(None)
        link.send(self.connection, {"Hello": {**self.hello, "leader": leader}})
        last_status = 0.0
        while True:
            is_last = self.is_stopping.wait(SEND_SECONDS)
            messages = self.take_ready()
            if is_last or time.monotonic() - last_status >= 1:
                last_status = time.monotonic()
                status = {**self.collectives.status(), "place": main_thread_place(), "gauges": self.gauges() or {}}
                messages.append({"Status": status})
            if missing := self.dropped - self.dropped_and_reported:
                messages.append({"Missing": missing})
                self.dropped_and_reported += missing
            if messages:
                link.send(self.connection, *messages)
            if is_last and not self.queue:
                return None

    def take_ready(self) -> list[object]:
        messages = []
        with graph_capture.lock:
            if not graph_capture.is_active:
                self.collectives.poll()
                while self.queue and self.queue[0][0]():
                    messages.append(self.queue.popleft()[1]())
        return messages

    def find_leader(self) -> object:
        """Returns the address and the key of rank 0's recorder, or None if that one records all ranks itself."""
        own = f"{self.hello['host']} {link.FOLDER}".encode()
        self.store.set(f"{LEADER_KEY}/{self.hello['rank']}", own)
        if self.hello["rank"] == 0:
            keys = [f"{LEADER_KEY}/{rank}" for rank in range(self.hello["ranks"])]
            is_alone = self.wait_for(keys, RENDEZVOUS_SECONDS / 2) and set(self.store.multi_get(keys)) == {own}
            self.store.set(LEADER_KEY, "null" if is_alone else ask_to_listen())
        if not self.wait_for([LEADER_KEY], RENDEZVOUS_SECONDS):
            raise LookupError
        leader = json.loads(self.store.get(LEADER_KEY))
        return leader and {**leader, "hosts": [*filter(None, [os.environ.get("MASTER_ADDR")]), *leader["hosts"]]}

    def wait_for(self, keys: list[str], seconds: float) -> bool:
        """The store's own `wait` would hold up the job's use of it."""
        deadline = time.monotonic() + seconds
        while not self.store.check(keys):
            if time.monotonic() > deadline or self.is_stopping.wait(SEND_SECONDS / 2):
                return self.store.check(keys)
        return True

    @guarded("memory")
    def gauges(self) -> dict[str, float]:
        return memory.gauges(self.device)


def ask_to_listen() -> str:
    with link.connect() as connection:
        link.send(connection, "Listen")
        with connection.makefile() as reply:
            return reply.readline()


def main_thread_place() -> str:
    """Names the innermost line of the user's own code, or the innermost of all if there is none."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    lines = [(it.f_code.co_filename, number) for it, number in traceback.walk_stack(frame)] if frame else []
    own = [it for it in lines if not it[0].startswith(LIBRARY_FOLDERS) and "-packages/" not in it[0]]
    return next((f"{os.path.basename(path)}:{number}" for path, number in own or lines), "an unknown line")
