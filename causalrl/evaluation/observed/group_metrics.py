"""Selection rates, error rates and calibration among each group's own people.

Each is a weighted ratio of two sums over the recorded decisions, and a random policy's decision
counts by its probability. Intervals are from the Bayesian bootstrap over people or sites. Half a
person is added on each side of a rate, as in the Jeffreys interval (Brown, Cai and DasGupta 2001),
so that 0 of 12 does not seem certain.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from causalrl._runtime.seeds import Stream, stream
from causalrl._runtime.torch_state import one_thread
from causalrl.constants.work import RECORD_RESAMPLES
from causalrl.data import Trajectories
from causalrl.data.schema import existence, latest
from causalrl.errors import CausalRLError
from causalrl.evaluation.checks.check import Decisions
from causalrl.evaluation.resampling import resampled_sums, with_intervals

Partition = dict[Any, np.ndarray]
"""Groups that do not overlap, each by its name with a mask of its people."""

SELECTION = "selection rate"
IMPACT = "impact ratio"
MEAN_DOSE = "mean dose"


class Rate(NamedTuple):
    """How much each decision adds to a rate's numerator and denominator: (decision,)."""

    hits: np.ndarray
    tries: np.ndarray
    certain: bool = False
    """Whether it needs no prior count: it is a mean, or is the same for anyone, as a constant
    policy's selection rate is."""


def partitions(data: Trajectories) -> list[Partition]:
    """The groups and, with several attributes, the levels of each by itself as well."""
    schema = data.schema
    found = [{name: data.world == k for k, name in enumerate(schema.world_names)}]
    for attribute in schema.sensitive if len(schema.sensitive) > 1 else ():
        column = schema.columns[attribute]
        nearest = column.nearest(data.values[attribute])
        found.append({f"{attribute}={x}": nearest == k for k, x in enumerate(column.options)})
    return found


def outcomes_of(decisions: Decisions) -> np.ndarray | None:
    """The one reward that follows each decision before the next, if it is only ever 0 or 1.

    It is NaN where that is blank, and where there is none or there are several. A series of them is
    cut short by dropout, and so is a matter for survival curves.
    """
    data = decisions.data
    schema = data.schema
    steps = np.arange(data.horizon)
    late = schema.reward_is_state
    earning = existence(schema.presence(str(schema.reward)), data.horizon + late)[late:]
    earning |= bool(schema.endings)
    deciding = latest(schema.presence(str(schema.action)), data.horizon)
    follows = np.full(data.steps, -1)
    for step in steps[earning & (np.bincount(deciding, earning)[deciding] == 1)]:
        follows[deciding[step]] = step
    step = follows[decisions.step]
    usable = step >= 0
    if schema.final:  # Until then the reward is 0 by design.
        usable &= data.last_decisions[decisions.person, step]
    rewards = np.where(usable, data.rewards[decisions.person, step], np.nan)
    known = rewards[~np.isnan(rewards)]
    return rewards if len(known) and np.isin(known, (0, 1)).all() else None


def _rates(decisions: Decisions, labels: Sequence, constant: bool) -> Iterator[tuple[str, Rate]]:
    """Each rate with its name. A decision that nobody recorded has no probability in `chosen`."""
    chosen = decisions.chosen
    known = chosen.sum(1)
    if decisions.doses is not None:
        yield MEAN_DOSE, Rate(decisions.doses, known, certain=True)
        return
    if len(labels) != 2:
        for label, selected in zip(labels, chosen.T, strict=True):
            yield f"{SELECTION}: {label}", Rate(selected, known, constant)
        return
    passed, flagged = chosen.T
    yield SELECTION, Rate(flagged, known, constant)
    outcomes = outcomes_of(decisions)
    if outcomes is None:
        return
    positive = known * (outcomes == 1)
    negative = known * (outcomes == 0)
    yield "outcome rate", Rate(positive, positive + negative)
    yield "false positive rate", Rate(flagged * negative, negative, constant)
    yield "false negative rate", Rate(passed * positive, positive, constant)
    yield "precision", Rate(flagged * positive, flagged * (positive + negative))
    yield "false omission rate", Rate(passed * positive, passed * (positive + negative))


@one_thread()
def _resampled(
    decisions: Decisions, rates: Sequence[Rate], groups: Partition, seed: int
) -> np.ndarray:
    """The rates, (1 + resample, rate, group), with the records' own first. 0 of 0 is NaN."""
    data = decisions.data
    rng = stream(seed, Stream.GROUP_METRICS)
    members = np.array([*groups.values()]).T
    table = decisions.by_person(np.array([(x.hits, x.tries) for x in rates]).transpose(2, 1, 0))
    sums = resampled_sums(data, table, RECORD_RESAMPLES, rng, members)
    hits, tries = sums.transpose(2, 0, 3, 1)
    with np.errstate(invalid="ignore"):
        # What one person counts for in a denominator, by their weight in it.
        person = (table[:, 1].T ** 2 @ members) / tries[0]
        halves = rng.gamma(0.5, size=(2, *hits.shape)) * person
        halves[:, 0] = 0
        halves[:, :, [rate.certain for rate in rates]] = 0
        return (hits + halves[0]) / (tries + halves.sum(0))


def _table(found: dict[tuple, np.ndarray], names: list[str]) -> pd.DataFrame:
    """The rows that have a value, from each one's (1 + resample,) figures."""
    found = {key: figures for key, figures in found.items() if np.isfinite(figures[0])}
    # The levels are in the order of the rows, so that pandas takes those to be sorted.
    codes, levels = zip(
        *map(pd.factorize, np.array([*found], object).reshape(-1, 2).T), strict=True
    )
    index = pd.MultiIndex(levels, codes, names=names)
    return with_intervals(np.reshape([*found.values()], (-1, 1 + RECORD_RESAMPLES)).T, index)


def group_metrics(
    decisions: Decisions, labels: Sequence, constant: bool, groups: Sequence[Partition], seed: int
) -> pd.DataFrame:
    """The metrics, by (metric, group). An impact ratio is a group's selection rate over the highest
    in its partition. `constant` says that anyone at all would get the same answer."""
    rates = dict(_rates(decisions, labels, constant))
    found: dict[str, dict] = {}
    for partition in groups:
        resampled = _resampled(decisions, [*rates.values()], partition, seed)
        for name, figures in zip(rates, resampled.swapaxes(0, 1), strict=True):
            metrics = {name: figures}
            if name.startswith(SELECTION):
                with np.errstate(invalid="ignore"):
                    ratios = figures / np.nan_to_num(figures).max(1, keepdims=True)
                metrics[name.replace(SELECTION, IMPACT, 1)] = ratios
            for metric, values in metrics.items():
                found.setdefault(metric, {}).update(zip(partition, values.T, strict=True))
    rows = {(metric, group): x for metric in found for group, x in found[metric].items()}
    return _table(rows, ["metric", "group"])


def calibration(
    decisions: Decisions, bands: dict[float, np.ndarray], groups: Sequence[Partition], seed: int
) -> pd.DataFrame:
    """The outcome's rate, by (score, group), among the decisions in each of the score's `bands`."""
    outcomes = outcomes_of(decisions)
    if outcomes is None:
        raise CausalRLError("Calibration takes an outcome of 0 or 1. Name it with reward=.")
    rates = [Rate(rows * (outcomes == 1), rows * ~np.isnan(outcomes)) for rows in bands.values()]
    resampled = [_resampled(decisions, rates, partition, seed) for partition in groups]
    rows = {
        (score, group): figures[:, band, k]
        for band, score in enumerate(bands)
        for partition, figures in zip(groups, resampled, strict=True)
        for k, group in enumerate(partition)
    }
    return _table(rows, ["score", "group"])
