"""Running the package's own tasks in threads, with the results that they would have in turn.

A thread costs nothing to start, and while it is in a kernel the others run. The rest of the work
holds the interpreter, so a few are enough. A user's code may not be written for threads at all.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from threadpoolctl import get_cached_controller

from causalrl._runtime.parallel import free_cores, one_thread
from causalrl._runtime.progress import track
from causalrl._runtime.shortcuts import shortcut, with_ledger
from causalrl.errors import Held, holding_warnings, pass_on

Item = TypeVar("Item")
_MOST = 4


@dataclass(frozen=True)
class _Crew:
    """What tasks share with the tasks that they start."""

    seats: threading.Semaphore
    stopped: threading.Event = field(default_factory=threading.Event)


_CREW: ContextVar[_Crew | None] = ContextVar("crew", default=None)


def side_by_side(
    tasks: Sequence[Callable[[], Item]],
    label: str = "",
    progress: bool | None = False,
    *,
    threads: bool = True,
) -> list[Item]:
    """The tasks' results. Their shortcuts, warnings and errors reach the caller in their order."""
    cores, outer, found = min(free_cores(), _MOST) if threads else 1, _CREW.get(), []
    with one_thread(), ExitStack() as undo:
        if min(cores, len(tasks)) < 2:
            return [_unless_stopped(task) for task in track(tasks, label, progress)]
        crew = outer or _Crew(threading.Semaphore(cores))
        pool = ThreadPoolExecutor(cores, initializer=_alone)
        if outer:  # This task only waits for its own, so one of them gets its seat.
            outer.seats.release()
            undo.callback(outer.seats.acquire)
        undo.callback(pool.shutdown, cancel_futures=True)
        if not outer:  # After an error or Ctrl-C, nothing more is begun.
            undo.callback(crew.stopped.set)
        futures = [pool.submit(copy_context().run, _seated, crew, task) for task in tasks]
        said = set[Held]()
        for future in track(futures, label, progress):
            (result, taken), messages = future.result()
            shortcut(*taken)
            pass_on(messages, said)
            found.append(result)
    return found


def _unless_stopped(task: Callable[[], Item]) -> Item:
    if (crew := _CREW.get()) and crew.stopped.is_set():
        raise CancelledError
    return task()


def _seated(crew: _Crew, task: Callable[[], Any]) -> tuple[tuple[Any, list[str]], list[Held]]:
    _CREW.set(crew)
    with crew.seats, holding_warnings() as messages:
        return _unless_stopped(lambda: with_ledger(task)), messages


def _alone() -> None:
    """A thread has its own limits for OpenMP and MKL, and its own mode for gradients."""
    torch.get_num_threads()
    get_cached_controller().select(internal_api=["openmp", "mkl"]).limit(limits=1)
    torch.set_grad_enabled(False)
