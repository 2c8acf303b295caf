"""The check that the values at which a numeric attribute is compared stand for all of its values.

A rule that turns away everyone over 85 answers alike at 30 and at 70. So the decisions in people's
real worlds are held against those in each compared one too.
"""

from __future__ import annotations

from collections.abc import Iterator

from causalrl.constants.checks import UNCOMPARED_SHARE_LIMIT
from causalrl.data import Schema
from causalrl.errors import listing
from causalrl.evaluation.checks.check import Check
from causalrl.evaluation.estimate import Estimate

COMPARED_VALUES = "compared values"


def compared_values(
    schema: Schema, unfairness: Estimate, from_real: Estimate, tolerance: float | None
) -> Iterator[Check]:
    """The check, if any attribute is numeric. `unfairness` is between the compared worlds, and
    `from_real` between the real world and the compared one that differs most from it."""
    if not schema.graded:
        return
    limit = unfairness.mean + UNCOMPARED_SHARE_LIMIT
    if tolerance is not None and unfairness.mean <= tolerance:
        limit = min(limit, tolerance)
    size = from_real.mean
    finding = (
        f"{size:.1%} of the decisions differ between people's own {listing(schema.graded)} and one "
        f"of the compared values (the limit is {limit:.1%}), and {unfairness.mean:.1%} between "
        "two of those."
    )
    advice = "The compared values miss where the decisions change. Give a wider range with worlds=."
    outcome = "failed" if size > limit else "passed"
    yield Check.of(COMPARED_VALUES, outcome, size, limit, finding, advice)
