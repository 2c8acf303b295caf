"""Time causalrl and PyCFRL 0.3.2 in one run, and print the ratios, growth and peak memory.

    python benchmarks/run.py [--small pycfrl_uni.csv] [--methadone methadone.csv]

Without --small, a file of the same process and size is simulated. Each case has a fresh process,
and its imports are not timed. Peak memory is that of the process and its workers together.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import io
import multiprocessing
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path
from typing import Any

import psutil


def _case(module: str, name: str, *arguments: Any) -> Any:
    function = getattr(importlib.import_module(module), name)
    with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
        warnings.simplefilter("ignore")
        return function(*arguments)


def _memory() -> float:
    total = 0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += child.memory_info().rss
    return total / 1e9


def measure(module: str, name: str, *arguments: Any) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        job, peak = pool.submit(_case, module, name, *arguments), 0.0
        while wait([job], 0.1).not_done:
            peak = max(peak, _memory())
        figures = (job.result() or {}) | {"GB": peak}
        for child in psutil.Process().children(recursive=True):
            if "loky" in " ".join(child.cmdline()) and "tracker" not in " ".join(child.cmdline()):
                child.terminate()  # Idle workers would hold the case's process open.
    return figures


def show(label: str, seconds: float, note: str = "") -> None:
    print(f"{label:<42}{seconds:>10.4g} s   {note}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--small", type=Path, help="PyCFRL's tutorial data")
    parser.add_argument("--methadone", type=Path, help="the methadone cohort, to time the command")
    parser.add_argument("--quick", action="store_true", help="only the comparison with PyCFRL")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        small = options.small or Path(folder, "small.csv")
        if not options.small:
            measure("ours", "write_small", small)
        peer, ours = measure("peer", "workflow", small), measure("ours", "small", small)
        serving = measure("ours", "serving", small)
    for stage in ("preprocessing", "learning", "audit", "total", "cpu"):
        show(stage, ours[stage], f"PyCFRL {peer[stage]:.4g} s: {peer[stage] / ours[stage]:.0f}x")
    for step in ("step 10", "step 1000"):
        show(f"one decision at {step}", serving[step], f"PyCFRL {peer['decision']:.3g} s")
    if options.quick:
        return

    def against_peer(label: str, case: dict[str, float], more: str = "") -> None:
        share = case["total"] / peer["total"]
        show(label, case["total"], f"{share:.2f} of PyCFRL's total, {case['GB']:.1f} GB{more}")

    for sizes in ([(1000, 10), (10_000, 10), (100_000, 10)], [(1000, 100), (1000, 1000)]):
        for people, steps in sizes:
            case = measure("ours", "linear", people, steps)
            if (people, steps) == (1000, 10):
                base = case["total"]
            if (people, steps) == sizes[0]:
                before = base
            growth = f", {case['total'] / before:.1f}x the last" * ((people, steps) != (1000, 10))
            against_peer(f"{people:,} people x {steps:,} steps", case, growth)
            before = case["total"]
    against_peer("20 states, 8 worlds, 5 actions, 2,000 people", measure("ours", "wide"))
    few, many = (measure("ours", "states", count)["total"] for count in (10, 100))
    show("the fit with 10 states", few)
    show("the fit with 100 states", many, f"{many / few:.1f}x the last")
    if options.methadone:
        against_peer("the command on methadone", measure("ours", "command", options.methadone))


if __name__ == "__main__":
    main()
