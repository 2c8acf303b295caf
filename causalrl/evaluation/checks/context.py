"""The checks of an audit, and the work behind them that all of its policies share."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from causalrl._runtime.seeds import Stream, stream
from causalrl._runtime.shortcuts import allowance, shortcut
from causalrl.data import Trajectories
from causalrl.evaluation.checks import blind_spots, decisions
from causalrl.evaluation.checks import check as checks
from causalrl.evaluation.checks.behaviour import recorded_actions
from causalrl.evaluation.checks.check import Check, Effect
from causalrl.evaluation.checks.exchanges import Exchange, exchanges
from causalrl.evaluation.checks.group_records import group_records
from causalrl.evaluation.checks.noise import noise_checks
from causalrl.evaluation.checks.proxies import proxies, undeclared
from causalrl.inference.behaviour import propensities
from causalrl.inference.fit import Fit
from causalrl.inference.latent.imputation import complete
from causalrl.model.records import Records
from causalrl.policies.protocol import Policy, Reading
from causalrl.qlearning.positivity import PositivityViolation, find_violations

_MOST_ROWS = 100_000


@dataclass(frozen=True, eq=False)
class CheckContext:
    fit: Fit
    data: Trajectories
    seed: int
    care: np.ndarray
    """The logged care's probabilities: (person, step, action)."""
    violations: Sequence[PositivityViolation]
    records: Records
    """The people whom the checks read, completed: everyone, or a large sample."""
    of_model: Sequence[Check]
    predictions: pd.DataFrame
    replicates: dict[str, np.ndarray]
    exchanges: Mapping[str, list[Exchange]]
    shortcuts: Sequence[str]

    @classmethod
    def of(
        cls, fit: Fit, data: Trajectories, seed: int, shortcuts: Sequence[str], *, acts: bool = True
    ) -> CheckContext:
        """Unless what is audited `acts`, the logged care plays no part."""
        most = max(int(allowance(_MOST_ROWS) / data.lengths.mean()), 200)
        if most < len(data):
            shortcut(f"The checks read {most:,} of the {len(data):,} people.")
        checked = np.sort(
            stream(seed, Stream.CHECKED_PEOPLE).permutation(data.representatives())[:most]
        )
        rng, centre = stream(seed, Stream.MODEL_CHECKS), fit.centre
        records = complete(centre, replace(data.take(checked), weights=None), rng)
        predictions, table = checks.predictive(centre, records, rng)
        of_model = [
            *noise_checks(centre, records, rng),
            predictions,
            group_records(fit, records, stream(seed, Stream.GROUP_RECORDS)),
            checks.extrapolation(centre, records, rng),
            blind_spots.group_sizes(data),
            checks.inference(fit),
        ]
        held = undeclared(centre.model, data)
        copies = decisions.replicates(centre, records, rng), exchanges(centre, records, held, rng)
        care, violations = (
            (propensities(data, fit), find_violations(data)) if acts else (np.zeros(0), ())
        )
        return cls(fit, data, seed, care, violations, records, of_model, table, *copies, shortcuts)

    def checks(
        self, policy: Policy, chosen: np.ndarray, tolerance: float | None, *, care: bool = False
    ) -> tuple[Check, ...]:
        """Those of the model, and those of this policy, whose recorded answers are `chosen`."""
        data, draws = self.data, self.fit.audited

        def in_use(check: str) -> Iterator[Effect]:
            for exchange in self.exchanges.get(check, ()):
                yield from exchange.effects(policy)

        return (
            *self.of_model,
            decisions.replicated_decisions(policy, self.records.data, self.replicates),
            proxies(draws.model, data, in_use("proxies")),
            blind_spots.record_keeping(data, in_use("record keeping")),
            *self._of_kind(policy, chosen, tolerance, care=care),
            blind_spots.identities(policy, data),
        )

    def _of_kind(
        self, policy: Policy, chosen: np.ndarray, tolerance: float | None, *, care: bool
    ) -> Iterator[Check]:
        """The checks that only the logged care needs, or only a score, or only another policy."""
        data = self.data
        if care:
            yield recorded_actions(self.fit, data, chosen)
        elif isinstance(policy, Reading):  # It has no deployed unfairness, in which none is blank.
            rng = stream(self.seed, Stream.POLICY_CHECKS)
            yield decisions.blanks(policy, self.fit.audited, self.records, tolerance, rng)
        else:
            yield blind_spots.overlap(data, self.care[data.attended], self.violations, chosen)
            if data.schema.allowed:
                yield blind_spots.allowed_actions(policy, data)
