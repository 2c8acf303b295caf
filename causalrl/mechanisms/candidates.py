"""The terms that a default regression must have and may have, and the evidence that each needs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from causalrl.mechanisms.form import Regression
from causalrl.mechanisms.terms import Term
from causalrl.scm.graph import TIME
from causalrl.scm.mechanism import Observations

_LEVEL = 3.0  # The prior scale of an intercept, in SDs of the column.


@dataclass(frozen=True)
class Candidates:
    """The terms that one regression may have."""

    node: str
    regression: Regression
    action: str | None
    additive: bool
    summaries: tuple[str, ...]
    """Of the past states and actions."""
    outcomes: tuple[str, ...]
    """Summaries of an outcome's own past. The states do not read them, so simulation would lose
    how the two go together. They only add to the location, whose mean that leaves right."""
    newness: tuple[str, ...]

    @classmethod
    def of(
        cls, regression: Regression, observed: Observations, action: str | None, additive: bool
    ) -> Candidates:
        sources = {x: observed.history[x] for x in regression.inputs if x in observed.history}
        own = set() if observed.node in observed.schema.states else {observed.node}
        outcomes = tuple(name for name, source in sources.items() if source in own)
        newness = tuple(name for name, source in sources.items() if source is None)
        summaries = tuple(name for name in sources if name not in (*outcomes, *newness))
        return cls(observed.node, regression, action, additive, summaries, outcomes, newness)

    @property
    def _past(self) -> set[str]:
        return {*self.summaries, *self.outcomes, *self.newness}

    @property
    def moderators(self) -> list[str]:
        return [name for name, spec in self.regression.inputs.items() if spec.moderates]

    @property
    def networked(self) -> tuple[str, ...]:
        """The graph's own parents, which a network reads."""
        past = self._past
        return tuple(name for name in self.regression.inputs if name not in past)

    @property
    def regressors(self) -> list[str]:
        return [name for name in self.networked if not self.regression.inputs[name].moderates]

    def groups(self, term: Term) -> tuple[str, ...]:
        return tuple(name for name in term.by if name != self.action)

    def required(self) -> list[Term]:
        """Terms that are shrunk but never dropped."""
        inputs, groups = self.regression.inputs, [m for m in self.moderators if m != self.action]
        slopes = [name for name in self.regressors if name != TIME]
        terms = [Term("location", prior_scale=_LEVEL)]
        terms += [Term("location", by=(name,)) for name in self.moderators]
        terms += [Term("location", "linear", (name,)) for name in slopes]
        if self.action in self.moderators:
            terms += [Term("location", by=tuple(sorted((g, str(self.action))))) for g in groups]
        for names in (groups, [m for m in self.moderators if m == self.action]):
            if len(slopes) * sum(inputs[name].levels - 1 for name in names) <= 12:
                terms += [Term("location", "linear", (x,), (m,)) for x in slopes for m in names]
        if len(self.regression.family.cuts) != 1:
            terms.append(Term("scale", prior_scale=_LEVEL))
        return terms

    def companions(self, present: Iterable[Term]) -> list[Term]:
        """Terms that are required once the past is read, and whose priors stay wide.

        A summary starts at everyone's mean, and comes to tell the groups apart as it fills. So
        what is left for the group to explain must be free to change while the history is new.
        """
        if not any(name in self.summaries for term in present for name in term.of):
            return []
        by = [(), *((m,) for m in self.moderators if m != self.action)]
        return [Term("location", "linear", (x,), m, 0.15) for x in self.newness for m in by]

    def _without_main_effects(self, regressors: Sequence[str], shaping: bool) -> list[Term]:
        """Interactions that may cancel out over groups or actions, and leave no main effect."""
        inputs, terms = self.regression.inputs, list[Term]()
        for m in self.moderators:
            slopes = (*regressors, *self.summaries * (m == self.action))
            terms += [Term("location", "linear", (name,), (m,)) for name in slopes]
            if m != self.action:
                bent = [
                    name for name in regressors if inputs[name].knots and name not in self._past
                ]
                terms += [Term("location", "smooth", (name,), (m,)) for name in bent]
                terms += [Term("scale", "bounded", (name,), (m,)) for name in regressors] * shaping
                if TIME in bent and shaping:
                    terms.append(Term("scale", "smooth", (TIME,), (m,)))
                if shaping and not self.regression.family.values:
                    terms += [Term("skew", by=(m,)), Term("tail", by=(m,))]
                if self.action in self.moderators:
                    both = tuple(sorted((m, str(self.action))))
                    terms += [Term("location", "linear", (name,), both) for name in regressors]
        return terms

    def additions(self, present: tuple[Term, ...], noisy: bool) -> list[Term]:
        """Mostly, a term is tried once the simpler one that it builds on is present."""
        regression, read = self.regression, {name for term in present for name in term.of}
        regressors = self.regressors + [name for name in self.summaries if name in read]
        regressors += self.newness * bool(read & self._past)
        curved = [x for x in regressors if regression.inputs[x].knots and x not in self.newness]
        slopes = *regressors, *self.summaries, *self.outcomes
        terms = [Term("location", "linear", (name,)) for name in slopes]
        terms += [Term("location", "smooth", (name,)) for name in curved]
        terms += [Term("location", "product", pair) for pair in combinations(regressors, 2)]
        terms += [Term("location", "neural", self.networked)] * bool(regression.layers)
        present_ones = [term for term in present if not set(term.of) & set(self.outcomes)]
        terms += [
            replace(term, basis="smooth")
            for term in present_ones
            if term.part == "location"
            and term.basis in ("linear", "curve")
            and term.of[0] in curved
        ]
        shaping = noisy and not self.additive and Term("scale") in present
        terms += self._without_main_effects(regressors, shaping)
        if shaping:
            terms += [Term("scale", "bounded", (name,)) for name in regressors]
            terms += [Term("scale", "smooth", (name,)) for name in curved]
            terms += [Term("skew"), Term("tail")] * (not regression.family.values)
            terms += [Term("warp")] * (len(regression.knots) > 2)
        for term in present_ones:
            # A spread takes far more data to learn than a mean, so it gets fewer interactions.
            most = 3 if term.part == "location" else 2 - len(term.of) - (term.basis == "smooth")
            if len(term.by) < most and (term.part == "location" or shaping) and term.part != "warp":
                others = [m for m in self.moderators if m not in term.by]
                terms += [replace(term, by=tuple(sorted((*term.by, m)))) for m in others]
        return [term for term in dict.fromkeys(terms) if term not in present]

    def threshold(self, term: Term, present: Sequence[Term]) -> float:
        """The log Bayes factor that a term must reach: c + (parents in it) log(regressors) / 2.

        c is 0.5 for a group's or a parent's plain effect, and 2 for anything else. The second part
        is a prior that thins out as there are more terms to try (Scott and Berger 2010). The first
        term that reads the past needs more, since it says that the process has a memory at all.
        """
        read = {name for x in present for name in x.of}
        for past in map(set, (self.summaries, self.outcomes)):
            if past.intersection(term.of) and not past & read:
                return 2.5 + math.log(len(self._past))
        remembers = bool(self._past.intersection(term.of))
        pool = len(self.regressors) + remembers * len(self._past)
        plain = term.part == "location" and term.basis in ("constant", "linear")
        plain &= len(term.by) + remembers < 2 and term.of != (TIME,)
        return math.log(max(pool, 1)) * len(term.of) / 2 + (0.5 if plain else 2.0)
