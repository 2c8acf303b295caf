"""The terms that a default regression must have and may have, and the evidence that each needs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

from causalrl.data.schema import STAGE, TIME
from causalrl.mechanisms.regression.form import Regression
from causalrl.mechanisms.regression.terms import RECORDS, Term
from causalrl.model.mechanism import Observations
from causalrl.model.summaries import Summary

_LEVEL = 3.0  # The prior scale of an intercept, in SDs of the column.
_FEW = 12  # So many weights are cheap enough to keep, shrunk, without asking for evidence.

Block = tuple[str, ...]


@dataclass(frozen=True)
class Hints:
    """Which of very many inputs' terms are worth a try."""

    signs: Mapping[str, Set[tuple[str, bool, Block]]]
    """For each input that was tested, where it showed a sign: (part, whether of a curve, by)."""
    plain: Set[str]
    pairs: Set[tuple[str, str]]
    """The inputs whose products were tested, and the products that showed a sign."""
    tested: Set[tuple[str, Block]]
    """Each (part, by) that was looked at. For the others, any sign will do."""

    @cached_property
    def quiet(self) -> set[str]:
        return {name for name, signs in self.signs.items() if not signs}

    def multiplies(self, pair: tuple[str, str]) -> bool:
        return pair in self.pairs or pair[0] not in self.plain or pair[1] not in self.plain

    def favours(self, term: Term) -> bool:
        if term.basis in ("product", "neural") or not term.of or term.of[0] not in self.signs:
            return True
        signs = self.signs[term.of[0]]
        if (term.part, term.by) not in self.tested:
            return bool(signs)
        return any((term.part, bent, term.by) in signs for bent in {False, term.basis == "smooth"})


@dataclass(frozen=True)
class Candidates:
    """The terms that one regression may have.

    The past enters in blocks: a variable's last value, its running averages, or in a trial its
    value at each stage. The averages come and go together. They are so alike that a choice among
    them would be luck, and what it left out would understate how long things last.
    """

    node: str
    regression: Regression
    action: str | None
    additive: bool
    history: Mapping[str, Summary]
    """The inputs that are summaries of the past."""
    outcome: bool
    """The states do not read an outcome's own past, so simulation loses how the two go together.
    That past therefore only adds to the location, whose mean is then still right."""
    site: str | None
    """The input whose levels are sites. Their effects share a scale, and so are pooled."""
    care: bool
    """Whether the node is the action."""
    reward: bool
    sources: Mapping[str, str]
    """The node of each input."""

    @classmethod
    def of(
        cls, regression: Regression, observed: Observations, action: str | None, additive: bool
    ) -> Candidates:
        history = {name: x for name, x in observed.history.items() if name in regression.inputs}
        outcome = observed.node not in observed.schema.states
        site = observed.schema.cluster if observed.schema.cluster in regression.inputs else None
        care = observed.node == observed.schema.action
        reward = observed.node == observed.schema.reward
        sources = {name: node for name, (node, _) in observed.sources.items()}
        roles = outcome, site, care, reward, sources
        return cls(observed.node, regression, action, additive, history, *roles)

    @cached_property
    def moderators(self) -> list[str]:
        """The attributes and the action."""
        return [name for name in self.networked if self.regression.inputs[name].moderates]

    @property
    def _acting(self) -> list[tuple[str, ...]]:
        """A term's `by` without the action, and with it."""
        return [(), *((m,) for m in self.moderators if m == self.action)]

    @property
    def site_weights(self) -> int:
        return self.regression.inputs[self.site].levels * 4 if self.site else 0

    @cached_property
    def networked(self) -> tuple[str, ...]:
        """The graph's own parents, which a network reads."""
        offered = {*self.history, STAGE, self.site}
        return tuple(name for name in self.regression.inputs if name not in offered)

    @cached_property
    def regressors(self) -> list[str]:
        return [name for name in self.networked if not self.regression.inputs[name].moderates]

    @cached_property
    def _newness(self) -> list[str]:
        return [name for name, summary in self.history.items() if summary.source is None]

    @cached_property
    def _own(self) -> set[str]:
        return {name for name, x in self.history.items() if self.outcome and x.source == self.node}

    @cached_property
    def _blocks(self) -> list[Block]:
        blocks: dict[tuple[str, bool, bool], list[str]] = {}
        for name, summary in self.history.items():
            if summary.source:
                kind = summary.source, summary.lasting, summary.stage is None
                blocks.setdefault(kind, []).append(name)
        return list(map(tuple, blocks.values()))

    @cached_property
    def pasts(self) -> dict[str, list[str]]:
        """For each regressor, the summaries of the node whose value it is."""
        found: dict[str | None, list[str]] = {}
        for name, summary in self.history.items():
            found.setdefault(summary.source, []).append(name)
        return {name: found.get(self.sources[name], []) for name in self.regressors}

    def groups(self, term: Term) -> tuple[str, ...]:
        return tuple(name for name in term.by if name not in (self.action, STAGE))

    def doubted(self, term: Term) -> tuple[str, ...]:
        """Whose effect the term carries, if the fit is to average over it. Care may have been
        randomised, and then no slope may pass on what the group does to the states."""
        alike = {TIME, STAGE, self.site, *self._newness, *self._own}
        return self.groups(term) or (RECORDS if self.care and set(term.of) - alike else ())

    @cached_property
    def required(self) -> dict[Term, None]:
        """Terms that are shrunk but never dropped, in order."""
        inputs, groups = self.regression.inputs, [m for m in self.moderators if m != self.action]
        slopes = [name for name in self.regressors if name != TIME]
        terms = [Term("location", prior_scale=_LEVEL)]
        terms += [Term("location", by=(name,)) for name in self.moderators]
        terms += [Term("location", "linear", (name,)) for name in slopes]
        terms += [Term("location", by=pair) for pair in combinations(sorted(self.moderators), 2)]
        for names in (groups, [m for m in self.moderators if m == self.action]):
            if len(slopes) * sum(inputs[name].levels - 1 for name in names) <= _FEW:
                terms += [Term("location", "linear", (x,), (m,)) for x in slopes for m in names]
        terms += [Term("location", "linear", (self.site,), by) for by in self._acting if self.site]
        if len(self.regression.family.cuts) != 1:
            terms.append(Term("scale", prior_scale=_LEVEL))
        return dict.fromkeys(terms)

    def _past(self, present: Iterable[Term]) -> list[Term]:
        """The terms that read the past of the states or the action."""
        return [term for term in present if term.basis == "past" and term.of[0] not in self._own]

    def companions(self, present: Iterable[Term]) -> list[Term]:
        """Terms that are required once the past is read, and whose priors stay wide.

        A summary starts at everyone's mean, and comes to tell the groups apart as it fills. So
        what is left for the group to explain must be free to change while the history is new.
        """
        by = [(), *((m,) for m in self.moderators if m != self.action)] * bool(self._past(present))
        return [Term("location", "linear", (x,), m, 0.15) for x in self._newness for m in by]

    def implied(self, present: Iterable[Term]) -> list[Term]:
        """If something unrecorded lasts, every variable's past is a sign of it."""
        lasting = [x for x in self._blocks if self.history[x[0]].lasting and x[0] not in self._own]
        found = [term.by for term in self._past(present) if term.of in lasting]
        if not found or sum(map(len, lasting)) > _FEW:
            return []
        by = [(), *[(str(self.action),)] * ((self.action,) in found)]
        return [Term("location", "past", block, m, 0.1) for block in lasting for m in by]

    def _without_main_effects(self, regressors: Sequence[str], shaping: bool) -> list[Term]:
        """Interactions that may cancel out over groups or actions, and leave no main effect."""
        inputs, terms = self.regression.inputs, list[Term]()
        bent = [name for name in self.regressors if inputs[name].knots]
        for m in self.moderators:
            terms += [Term("location", "linear", (name,), (m,)) for name in regressors]
            if m == self.action:
                blocks = (block for block in self._blocks if block[0] not in self._own)
                terms += [Term("location", "past", block, (m,)) for block in blocks]
                continue
            terms += [Term("location", "smooth", (name,), (m,)) for name in bent]
            if self.action in self.moderators:
                both = tuple(sorted((m, str(self.action))))
                terms += [Term("location", "linear", (name,), both) for name in regressors]
            if shaping:
                terms += [Term("scale", "bounded", (name,), (m,)) for name in regressors]
                terms += [Term("scale", "smooth", (TIME,), (m,))] * (TIME in bent)
            if shaping and not self.regression.family.values:
                terms += [Term("skew", by=(m,)), Term("tail", by=(m,))]
        return terms

    def _of_the_design(self, present: Sequence[Term], shaping: bool) -> list[Term]:
        """How stages and sites may differ. An effect may even change its sign between stages."""
        terms = []
        if STAGE in self.regression.inputs:
            plain = [Term("location", by=by) for by in self._acting]
            slopes = [x for x in self.regressors if x != TIME]
            plain += [Term("location", "linear", (x,), by) for x in slopes for by in self._acting]
            plain += [x for x in present if x.part == "location" and len(x.by) < 3]
            terms += [
                Term(x.part, x.basis, x.of, tuple(sorted((*x.by, STAGE))))
                for x in plain + [Term("scale")] * shaping
                if not {TIME, STAGE, self.site, *self._newness, *self._own} & {*x.of, *x.by}
            ]
        if self.site:
            numbers = [x for x in self.regressors if not self.regression.inputs[x].levels]
            terms += [Term("location", "product", (self.site, x)) for x in numbers]
            terms += [Term("scale", "bounded", (self.site,))] * shaping
        return terms

    def additions(
        self, present: tuple[Term, ...], noisy: bool, hints: Hints | None = None
    ) -> list[Term]:
        """Mostly, a term is tried once the simpler one that it builds on is present."""
        regression, past, known = self.regression, self._past(present), set(present)
        plain = self.regressors + self._newness * any(x.basis == "past" for x in present)
        # One summary of a block stands for it in curves, products and the scale.
        levels = [x.of[-1] for x in past if self.history[x.of[-1]].level is None]
        regressors = plain + list(dict.fromkeys(levels))
        curved = [x for x in regressors if regression.inputs[x].knots and x not in self._newness]
        pairs = [x for x in combinations(regressors, 2) if not hints or hints.multiplies(x)]
        if hints:  # Only to save time: their terms would not pass below.
            plain, regressors, curved = (
                [x for x in own if x not in hints.quiet] for own in (plain, regressors, curved)
            )
        terms = [Term("location", "linear", (name,)) for name in plain]
        terms += [Term("location", "past", block) for block in self._blocks]
        terms += [Term("location", "smooth", (name,)) for name in curved]
        terms += [Term("location", "product", pair) for pair in pairs]
        own = [x.of[-1] for x in present if x.basis == "past" and x not in past]
        terms += [Term("location", "product", (x, new)) for x in own for new in self._newness]
        terms += [Term("location", "neural", self.networked)] * bool(regression.layers)
        terms += [
            replace(term, basis="smooth")
            for term in present
            if term.part == "location"
            and term.basis in ("linear", "curve")
            and term.of[0] in curved
        ]
        shaping = noisy and not self.additive and Term("scale") in present
        terms += self._without_main_effects(plain, shaping) + self._of_the_design(present, shaping)
        if shaping:
            terms += [Term("scale", "bounded", (name,)) for name in regressors]
            terms += [Term("scale", "smooth", (name,)) for name in curved]
            terms += [Term("skew"), Term("tail")] * (not regression.family.values)
            terms += [Term("warp")] * (len(regression.knots) > 2)
        for term in (x for x in present if not self._own.intersection(x.of)):
            if hints and len(term.of) == 1 and term.of[0] in hints.quiet:
                continue
            # A spread takes far more data to learn than a mean, so it gets fewer interactions.
            most = 3 if term.part == "location" else 2 - len(term.of) - (term.basis == "smooth")
            if len(term.by) < most and (term.part == "location" or shaping) and term.part != "warp":
                others = [m for m in self.moderators if m not in term.by]
                terms += [replace(term, by=tuple(sorted((*term.by, m)))) for m in others]
        absent = [term for term in dict.fromkeys(terms) if term not in known]
        return list(filter(hints.favours, absent)) if hints else absent

    def threshold(self, term: Term, present: Sequence[Term]) -> float:
        """The log Bayes factor that a term must reach: c + (parents in it) log(regressors) / 2.

        c is 0.5 for a group's or a parent's plain effect, and 2 for anything else. The second part
        is a prior that thins out as there are more terms to try (Scott and Berger 2010). The first
        block of the past needs more, since it says that the process has a memory at all.
        """
        if term.basis == "past":
            own = term.of[0] in self._own
            kin = [x for x in present if x.basis == "past" and (x.of[0] in self._own) == own]
            if not set(kin) - {term}:
                return 3 + math.log(len(self._blocks))
        remembers = any(name in self.history for name in term.of)
        pool = len(self.regressors) + remembers * len(self._blocks)
        plain = term.part == "location" and term.basis in ("constant", "linear", "past")
        plain &= len(term.by) + remembers < 2 and not {TIME, STAGE, self.site} & {
            *term.of,
            *term.by,
        }
        return math.log(max(pool, 1)) * term.order / 2 + (0.5 if plain else 2.0)
