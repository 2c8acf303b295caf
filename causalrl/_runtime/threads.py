"""Running the package's own tasks in threads, with the results that they would have in turn.

A thread costs nothing to start, and while it is in a kernel the others run. The rest of the work
holds the interpreter, so a few are enough. A user's code may not be written for threads at all.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import ContextVar, copy_context

import torch
from threadpoolctl import get_cached_controller

from causalrl._runtime.executor import Outcome, Task, free_cores, in_order, perform
from causalrl._runtime.progress import Item, track
from causalrl._runtime.torch_state import one_thread
from causalrl.constants.work import MAX_THREADS


class _Team(threading.Semaphore):
    """A permit for each core, which tasks share with the tasks that they start."""

    stopped = False
    """After an error or Ctrl-C, nothing more is begun."""


_TEAM: ContextVar[_Team | None] = ContextVar("team", default=None)


def side_by_side(
    tasks: Sequence[Callable[[], Item]],
    label: str = "",
    progress: bool | None = False,
    *,
    threads: bool = True,
) -> list[Item]:
    """The tasks' results. Their shortcuts, warnings and errors reach the caller in their order.

    Without `threads`, which is for tasks that may run the user's code, they run in this thread.
    """
    cores = min(free_cores(), MAX_THREADS) if threads else 1
    with one_thread(), ExitStack() as undo:
        if min(cores, len(tasks)) < 2:
            return [_unless_stopped(task)() for task in track(tasks, label, progress)]
        outer = _TEAM.get()
        team = outer or _Team(cores)
        pool = ThreadPoolExecutor(cores, initializer=_limit_thread)
        if outer:  # This task only waits for its own, so one of them gets its permit.
            team.release()
            undo.callback(team.acquire)
        undo.callback(pool.shutdown, cancel_futures=True)
        if not outer:
            undo.callback(setattr, team, "stopped", True)
        futures = [pool.submit(copy_context().run, _in_team, team, task) for task in tasks]
        outcomes = (future.result() for future in track(futures, label, progress))
        return list(in_order(enumerate(outcomes), set()))


def _unless_stopped(task: Task) -> Task:
    team = _TEAM.get()
    if team and team.stopped:
        raise CancelledError
    return task


def _in_team(team: _Team, task: Task) -> Outcome:
    _TEAM.set(team)
    with team:
        return perform(_unless_stopped(task), whole_core=False)


def _limit_thread() -> None:
    """Do as `one_thread` in a new thread, which has its own limits and mode for gradients."""
    torch.get_num_threads()
    get_cached_controller().select(internal_api=["openmp", "mkl"]).limit(limits=1)
    torch.set_grad_enabled(False)
