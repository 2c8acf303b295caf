"""How much work an audit does, and how it is cut into pieces that fit in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pickle import PicklingError
from typing import Any, Literal

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from causalrl._runtime.parallel import Workers, run
from causalrl._runtime.progress import track
from causalrl._runtime.shortcuts import check_effort, shortcut, with_ledger
from causalrl._runtime.threads import side_by_side
from causalrl.data import Trajectories
from causalrl.errors import Held
from causalrl.inference.fit import Fit
from causalrl.model.model import Model
from causalrl.policies.protocol import Policy, self_contained

Task = Callable[[], Any]
_WORK = 4e8  # Evaluations that each part of an audit may spend: a few seconds of a core.
_LONG = 3.5e8  # The evaluations from which a part is spread over processes.
_GREAT_EFFORT = 5  # From here, a process on every core beats a few threads.
_CELLS = 60_000  # Draws x worlds x people in one piece.


@dataclass(frozen=True)
class Plan:
    """What all parts of an audit share. The pieces, and so the results, ignore `workers`."""

    seed: int = 0
    effort: float = 1.0
    shared: float = 1.0
    """The correlation of a person's noise between any two worlds."""
    workers: Workers = None
    progress: bool | None = None
    kept: list[tuple[Any, Any]] = field(default_factory=list, compare=False, repr=False)
    """Work that its passes share, each with what it was done for."""
    said: set[Held] = field(default_factory=set, compare=False, repr=False)
    """The warnings that its passes have given, so that each is given once."""
    order: tuple[str, ...] = ()
    """The order in which the states keep their quantiles between worlds, if not as listed."""
    population: Literal["model", "fitted", "audited"] = "model"
    """Whom the simulated people stand for. The 'model' has its own groups' shares and first states.
    So have the 'fitted' people, but sites vary the shares. The 'audited' people give both."""

    def __post_init__(self) -> None:
        check_effort(self.effort)

    def for_people(self, fit: Fit, data: Trajectories) -> Plan:
        """The plan for an audit of these people. A model fitted to nobody keeps its own."""
        if fit.method in ("given", "prior"):
            return replace(self, population="model")
        return replace(self, population="fitted" if fit.fitted_to == data.digest else "audited")

    @property
    def work(self) -> float:
        return _WORK * self.effort

    @property
    def crowd(self) -> float:
        """Scales the simulated people. Above 1 it grows more slowly than the `work` that is
        allowed, so that more effort also lifts the shortcuts."""
        return min(self.effort, self.effort**0.5)

    def threaded(self, model: Model, policies: Iterable[Policy] = ()) -> bool:
        """Whether work on these is shared among threads, which none of the user's code may be."""
        ours = model.compiled and all(map(self_contained, policies))
        return ours and self.workers is None and self.effort < _GREAT_EFFORT

    def gather(
        self,
        tasks: Sequence[Task],
        label: str,
        work: float,
        fold: Callable[[int, Any], None],
        threads: bool = False,
    ) -> None:
        """Run the tasks, and hand each result to `fold` in the tasks' order."""
        tasks, waiting, turn = [partial(with_ledger, task, self.effort) for task in tasks], {}, 0
        results: Iterable[tuple[int, Any]]
        if threads:
            results = enumerate(side_by_side(tasks, label, self.progress))
        else:  # Starting processes takes seconds, which only a long audit wins back.
            here = self.workers is None and (work < _LONG or not _can_travel(tasks[0]))
            results = run(tasks, 1 if here else self.workers, said=self.said)
            results = track(results, label, self.progress, len(tasks))
        for number, result in results:
            waiting[number] = result
            while turn in waiting:
                found, taken = waiting.pop(turn)
                fold(turn, found)
                shortcut(*taken)
                turn += 1


def _can_travel(task: Task) -> bool:
    """A user's policy may hold a lock or a connection, and must then stay in this process."""
    try:
        cloudpickle.dumps(task)
    except (TypeError, PicklingError):
        return False
    return True


def cost(model: Model, replays: int, worlds: int) -> float:
    """Roughly the evaluations that one person's step takes in so many worlds, for a policy that
    builds so many sets of worlds for a decision."""
    equations = [model.equations_of(node)[0] for node in model.states]
    step = sum((4 if e.rule.exact else 8) + len(e.parents) / 3 for e in equations)
    return worlds * step * (1 + replays * model.schema.worlds)


def piece(model: Model, replays: int, worlds: int) -> int:
    """How many (draw, person) pairs go into one piece."""
    held = replays * model.schema.worlds * len(model.states)
    return max(1, int(_CELLS / worlds / max(1, held / 24)))


def distances(probabilities: Tensor) -> Tensor:
    """Total variation, (draw, pair, person), from (action, draw, world, person)."""
    firsts = range(probabilities.shape[2] - 1)
    gaps = [
        (probabilities[:, :, w, None] - probabilities[:, :, w + 1 :]).abs_().sum(0) for w in firsts
    ]
    return (gaps[0] if len(gaps) == 1 else torch.cat(gaps, 1)).mul_(0.5)


def barred(probabilities: Tensor, allowed: Tensor) -> np.ndarray:
    """The part of the `distances` that is on actions which one world allows and the other does
    not, the larger of the two ways round. `allowed` is 0 where an action is not."""
    closed = allowed.numpy() == 0
    lost = np.einsum("adwp,advp->dwvp", probabilities.numpy() * ~closed, closed * 1.0)
    one, other = np.triu_indices(lost.shape[1], 1)
    return np.maximum(lost[:, one, other], lost[:, other, one])
