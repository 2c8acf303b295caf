"""Sentences that were written for the analyst, as the report may repeat them.

A check names the group, label, step or cut that it is about, so that is what is looked for.
"""

import re
from typing import Any

import numpy as np

from causalrl.data import Trajectories
from causalrl.data.extremes import Extent, holders
from causalrl.data.limits import FEWEST
from causalrl.report.disclosure import few, unusual
from causalrl.report.words import rough_share

_NUMBER = r"(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)"
_RARE = "(a rare label)"


def _any_of(*labels: Any) -> str:
    """A pattern for any of the labels as sentences quote them. 1 is not the start of 10 or 1.5."""
    either = "|".join(re.escape(repr(label)) for label in labels)
    return rf"(?:{either})(?!\w|\.\d)"


def rare_labels(data: Trajectories, name: str) -> list[Any]:
    """The labels of a column that few people ever have."""
    values = data.values[name].reshape(len(data), -1)
    labels = data.schema.levels(name)
    return [label for level, label in enumerate(labels) if few((values == level).any(1).sum())]


class Discretion:
    """What few of these people have, and the text that would tell of it. They may have been picked
    `among` more, whom the checks of the model are about."""

    def __init__(self, data: Trajectories, among: Trajectories | None = None) -> None:
        self._wider = among and Discretion(among)
        schema = data.schema
        self._people = len(data)
        self._rare = {}
        """The rare labels of each covariate and state that has any."""
        self._extents = {}
        """The range that several people reach, in each column."""
        patterns = []
        for name in filter(
            None, (*schema.covariates, *schema.states, schema.action, *schema.graded)
        ):
            known = ~np.isnan(data.values[name])
            values = data.values[name][known]
            person = np.nonzero(known)[0]
            if len(values):
                self._extents[name] = Extent.of(values, person)
            rare = rare_labels(data, name)
            if rare and name != schema.action:
                self._rare[name] = rare
                patterns.append(f"{_any_of(name)}.* (?:is|was|been|not|or) {_any_of(*rare)}")
            if not schema.columns[name].levels and few(holders(unusual(values), person)):
                patterns.append(f"{_any_of(name)} (?:is|was|had)")
        self.pooled = set(self._rare)
        """The columns in which the tables merge some labels."""
        for world, name in enumerate(schema.world_names):
            size = np.sum(data.world == world)
            if few(size):
                self.pooled.update(schema.sensitive)
            # A group is compared with the others, so it tells of them too.
            if few(size) or few(len(data) - size):
                patterns.append(f"group,? {_any_of(name)}")
        steps = np.flatnonzero(few(data.followed.sum(0))).tolist()
        if steps:
            patterns.append(f"step (?:is )?{_any_of(*steps)}")
        self._patterns = patterns
        """What a sentence about a few people would hold."""

    def said(self, text: str) -> str:
        """The text with no share of fewer than five people, or else why it is withheld."""
        text = self._wider.said(text) if self._wider else text
        cuts_off_a_few = any(
            not extent.low <= float(cut) <= extent.high
            for name, extent in self._extents.items()
            for cut in re.findall(f"{_any_of(name)} is (?:below|above|at least) {_NUMBER}", text)
        )
        if cuts_off_a_few or any(re.search(pattern, text) for pattern in self._patterns):
            return f"The details are withheld, as they tell of fewer than {FEWEST} people."
        return re.sub(rf"{_NUMBER}%(?= of (?:the|its) (?:policy's|decisions))", self._bounded, text)

    def _bounded(self, percentage: re.Match) -> str:
        share = float(percentage[1]) / 100
        return rough_share(share, self._people) if few(share * self._people) else percentage[0]

    def unnamed(self, text: str) -> str:
        """A rule or a formula, without the labels that few people have."""
        text = self._wider.unnamed(text) if self._wider else text
        for name, labels in self._rare.items():
            for label in labels:
                text = text.replace(f"({name}={label})", f"({name}={_RARE})")
            rare = f"(?<= ){_any_of(*labels)}"
            clause = f"{_any_of(name)} is (?:(?! and ').)*"
            text = re.sub(clause, lambda match: re.sub(rare, _RARE, match[0]), text)  # noqa: B023
        return text
