"""How much work an audit does, and how it is cut into pieces that fit in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from causalrl._runtime.executor import Task, Workers, can_travel, in_order, run
from causalrl._runtime.progress import track
from causalrl._runtime.shortcuts import check_effort, ledger, shortcut
from causalrl._runtime.threads import side_by_side
from causalrl.constants.work import (
    AUDIT_WORK,
    MAX_PIECE_CELLS,
    MIN_EFFORT_FOR_PROCESSES,
    MIN_WORK_FOR_PROCESSES,
    PIECE_CELL_WIDTH,
)
from causalrl.data import Trajectories
from causalrl.errors import HeldWarning
from causalrl.inference.fit import Fit
from causalrl.model.model import Model
from causalrl.policies.protocol import Policy, self_contained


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
    said: set[HeldWarning] = field(default_factory=set, compare=False, repr=False)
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
        """The evaluations that each part of the audit may spend."""
        return AUDIT_WORK * self.effort

    @property
    def crowd(self) -> float:
        """The factor on the number of simulated people. Above 1 it grows more slowly than the
        `work` that is allowed, so that more effort also lifts the shortcuts."""
        return min(self.effort, self.effort**0.5)

    def threaded(self, model: Model, policies: Iterable[Policy] = ()) -> bool:
        """Whether work on these is shared among threads, which none of the user's code may be."""
        ours = model.compiled and all(map(self_contained, policies))
        return ours and self.workers is None and self.effort < MIN_EFFORT_FOR_PROCESSES

    def gather(
        self,
        tasks: Sequence[Task],
        label: str,
        work: float,
        fold: Callable[[int, Any], None],
        threads: bool = False,
    ) -> None:
        """Run the tasks at this effort, and hand each result to `fold` in the tasks' order.

        They run in `threads` if that is allowed. Otherwise they go to the `workers`, unless none
        were asked for and the `work`, in evaluations, is too little to be worth processes.
        """
        results: Iterable[Any]
        with ledger(self.effort) as taken:
            if threads:
                results = side_by_side(tasks, label, self.progress)
            else:
                workers = self.workers
                if workers is None and (work < MIN_WORK_FOR_PROCESSES or not can_travel(tasks[0])):
                    workers = 1
                outcomes = track(run(tasks, workers), label, self.progress, len(tasks))
                results = in_order(outcomes, self.said)
            for number, result in enumerate(results):
                fold(number, result)
        shortcut(*taken)


def cost(model: Model, replays: int, worlds: int) -> float:
    """Roughly the evaluations that one person's step takes in so many worlds, for a policy that
    builds `replays` sets of worlds for a decision."""
    equations = [model.equations_of(node)[0] for node in model.states]
    step = sum((4 if x.rule.exact else 8) + len(x.parents) / 3 for x in equations) or 1
    if model.schema.dosed:  # Every candidate is weighed, or as many of the care's quantiles.
        step += len(model.schema.actions) / 4
    return worlds * step * (1 + replays * model.schema.worlds)


def piece(model: Model, replays: int, worlds: int) -> int:
    """How many (draw, person) pairs go into one piece."""
    held = replays * model.schema.worlds * len(model.states)
    if model.schema.dosed:
        held += max(replays, 2) * len(model.schema.actions)
    return max(1, int(MAX_PIECE_CELLS / worlds / max(1, held / PIECE_CELL_WIDTH)))
