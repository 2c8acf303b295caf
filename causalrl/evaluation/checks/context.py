"""The list of an audit's checks, and the work behind them that all of its policies share.

A check (docs/contributing.md has the steps) is a function that hands its `Effect`s to `judge`, and
is called in one line: in `CheckContext.of` if it is a check of the model, or in
`CheckContext.checks` if it asks the policy. Two checks need the measured unfairness, so
`auditing.passes` adds them after these: `concentration`, and the order of the states.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from causalrl._runtime.seeds import Stream, stream
from causalrl._runtime.shortcuts import shortcut
from causalrl.constants.work import MAX_CHECKED_ROWS
from causalrl.data import Trajectories
from causalrl.evaluation.checks import behaviour, blind_spots, decisions, predictions, proxies
from causalrl.evaluation.checks.check import Check, CheckedSample, Decisions, people_within
from causalrl.evaluation.checks.noise import noise_checks
from causalrl.inference.behaviour import propensities
from causalrl.inference.fit import Fit
from causalrl.inference.latent.imputation import complete
from causalrl.policies.protocol import Policy, Reading
from causalrl.qlearning.positivity import PositivityViolation, find_violations


@dataclass(frozen=True)
class CheckContext:
    """The checks of a fitted model against some data, and what the checks of policies need."""

    fit: Fit
    data: Trajectories
    members: np.ndarray
    """A mask of the audited people. A condition on the first states would make those look wrongly
    modelled, so only what follows the first row is checked on these alone."""
    seed: int
    shortcuts: Sequence[str]
    sample: CheckedSample
    """Everyone or a large sample, in which people count equally."""
    of_model: list[Check]
    predictions: pd.DataFrame
    replicates: dict[str, np.ndarray]
    exchanges: proxies.Exchanges
    propensities: np.ndarray
    """The behaviour policy's probabilities: (person, step, action)."""
    violations: Sequence[PositivityViolation]
    """The positivity violations in the data."""

    @classmethod
    def of(
        cls,
        fit: Fit,
        data: Trajectories,
        seed: int,
        shortcuts: Sequence[str],
        *,
        acts: bool = True,
        members: np.ndarray | None = None,
    ) -> CheckContext:
        """Run the checks of the model. `shortcuts` is the ledger that is open meanwhile. Unless
        what is audited `acts`, the behaviour policy plays no part."""
        members = np.ones(len(data), bool) if members is None else members
        most = people_within(data, MAX_CHECKED_ROWS)
        if most < len(data):
            shortcut(f"The checks read {most:,} of the {len(data):,} people.")
        people = stream(seed, Stream.CHECKED_PEOPLE).permutation(data.representatives())[:most]
        rng = stream(seed, Stream.MODEL_CHECKS)
        records = complete(
            fit.posterior_mean, replace(data.take(np.sort(people)), weights=None), rng
        )
        sample = CheckedSample(fit.posterior_mean, records, rng)
        table = predictions.prediction_table(sample)
        of_model = [
            *noise_checks(sample),
            predictions.group_means(table, sample.model),
            predictions.group_records(
                replace(sample, rng=stream(seed, Stream.GROUP_RECORDS)), fit.audited
            ),
            predictions.extrapolation(sample),
            predictions.group_sizes(data),
            predictions.inference(fit),
        ]
        inside = np.flatnonzero(members[np.sort(people)])
        if not members.all():
            subgroup = replace(sample, records=records.take(inside))
            of_model.append(predictions.subgroup_means(subgroup))
        return cls(
            fit,
            data,
            members,
            seed,
            shortcuts,
            sample,
            of_model,
            table,
            decisions.replicated_states(sample),
            proxies.Exchanges(sample, proxies.undeclared(sample.model, data)),
            propensities(data, fit) if acts else np.zeros(0),
            find_violations(data) if acts else (),
        )

    def checks(
        self,
        policy: Policy,
        chosen: np.ndarray,
        tolerance: float | None,
        *,
        is_behaviour: bool = False,
    ) -> Iterator[Check]:
        """The checks of the model, and then those of this policy.

        `chosen` is its answers at the members' decisions, (decision, answer), which a score need
        not give. `is_behaviour` says that it is the estimate of the behaviour policy.
        """
        data = self.data
        exchanges = self.exchanges
        audited = Decisions(data, chosen, data.attended & self.members[:, None])
        yield from self.of_model
        yield decisions.replicated_decisions(policy, self.sample, self.replicates)
        yield proxies.proxies(
            self.sample.model, data, exchanges.effects(policy, exchanges.covariates)
        )
        yield proxies.record_keeping(data, exchanges.effects(policy, exchanges.record_keeping))
        if is_behaviour:
            yield behaviour.recorded_actions(self.fit, audited)
        elif isinstance(policy, Reading):
            # A score lacks deployed unfairness, the figure for which nothing is blank.
            yield decisions.blanks(policy, self.sample, self.fit.audited, tolerance, self.seed)
        else:
            yield behaviour.overlap(policy, audited, self.propensities, self.violations)
            if data.schema.allowed:
                yield blind_spots.allowed_actions(policy, data)
        yield blind_spots.identities(policy, data)
