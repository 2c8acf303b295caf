"""Wall-clock time by stage."""

from __future__ import annotations

import time


class Stopwatch:
    def __init__(self) -> None:
        self.laps: dict[str, float] = {}
        self.start = self.last = time.perf_counter()
        self.cpu = time.process_time()

    def lap(self, stage: str) -> None:
        now = time.perf_counter()
        self.laps[stage], self.last = now - self.last, now

    def finish(self) -> dict[str, float]:
        total = time.perf_counter() - self.start
        return self.laps | {"total": total, "cpu": time.process_time() - self.cpu}
