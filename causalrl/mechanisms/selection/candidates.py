"""The terms that a default regression must have and may have, and the evidence that each needs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations

from causalrl.constants.priors import (
    INTERCEPT_PRIOR_SCALE,
    MEMORY_THRESHOLD,
    NEWNESS_PRIOR_SCALE,
    OTHER_TERM_THRESHOLD,
    PLAIN_TERM_THRESHOLD,
)
from causalrl.constants.work import MAX_UNTESTED_WEIGHTS
from causalrl.data.schema import STAGE, TIME
from causalrl.mechanisms.regression.form import Regression
from causalrl.mechanisms.regression.terms import INTERCEPT, NOISE_SCALE, RECORDS, Names, Term
from causalrl.mechanisms.selection.inputs import latest_actions
from causalrl.model.mechanism import Observations


@dataclass
class Hints:
    """Which of very many inputs' terms are worth a try. By default, all are."""

    signs: dict[str, set[tuple[str, bool, Names]]] = field(default_factory=dict)
    """For each input that was tested, where it showed a sign: (part, whether of a curve, by)."""
    tested: Collection[Term] = ()
    """A term without a basis for each part and moderators that were looked at. For the others, any
    sign will do."""
    products: set[Names] = field(default_factory=set)
    """The products of two of the graph's parents that showed a sign."""

    def is_quiet(self, name: str) -> bool:
        """Whether an input was tested, and showed no sign at all."""
        return not self.signs.get(name, True)

    def favours(self, term: Term) -> bool:
        if term.basis in ("product", "neural") or not term.of or term.of[0] not in self.signs:
            return True
        signs = self.signs[term.of[0]]
        if Term(term.part, by=term.by) not in self.tested:
            return bool(signs)
        return any((term.part, bent, term.by) in signs for bent in {False, term.basis == "smooth"})


def _terms(
    basis: str, of: Iterable[str | Names], by: Sequence[Names] = ((),), part: str = "location"
) -> list[Term]:
    """A term for each parent, or tuple of parents, with each tuple of moderators."""
    return [Term(part, basis, (x,) if isinstance(x, str) else x, m) for x in of for m in by]


class Candidates:
    """The terms that one regression may have.

    The past enters in blocks: a variable's last value, its running averages, or in a trial its
    value at each stage. The averages come and go together. They are so alike that a choice among
    them would be luck, and what it left out would understate how long things last.
    """

    def __init__(self, regression: Regression, observed: Observations, additive: bool) -> None:
        """`regression` has inputs but no terms."""
        inputs = regression.inputs
        schema = observed.schema
        self.regression = regression
        self.observed = observed
        self.node = observed.node
        self.actions = actions = latest_actions(observed)
        self.additive = additive
        self.history = {name: x for name, x in observed.history.items() if name in inputs}
        """The inputs that are summaries of the past."""
        self.sites = [name for name in inputs if name == schema.cluster]
        """The input whose levels are sites, if any. Their effects share a scale, and are pooled."""
        self.parents = tuple(x for x in inputs if x not in (*self.history, STAGE, *self.sites))
        """The graph's own parents, which a network reads."""
        self.moderators = [name for name in self.parents if inputs[name].moderates]
        """The attributes and the action. A numeric one's constant term is its slope."""
        self._graded = [name for name in self.moderators if not inputs[name].levels]
        """The numeric ones, which may have curves of their own too."""
        self.regressors = [name for name in self.parents if name not in self.moderators]
        self._slopes = [name for name in self.regressors if name != TIME]
        # These two are each a list of moderators for a term.
        self._by_group: list[Names] = [(m,) for m in self.moderators if m not in actions]
        self._by_action: list[Names] = [(m,) for m in self.moderators if m in actions]

        self._newness = self.summaries_of(None)
        self._own = set() if self.node in schema.states else {*self.summaries_of(self.node)}
        """An outcome's own past. The states do not read it, so simulation loses how the two go
        together. It therefore only adds to the location, whose mean is then still right."""
        self._design = {TIME, STAGE, *self.sites}
        self._incidental = self._design | self._own | {*self._newness}
        """The inputs that say nothing of a person's covariates and states."""
        blocks: dict[tuple, Names] = defaultdict(tuple)
        for name, summary in self.history.items():
            if summary.source:
                blocks[summary.source, summary.lasting, summary.stage is None] += (name,)
        self._blocks = list(blocks.values())
        self._others_blocks = [block for block in self._blocks if block[0] not in self._own]
        self.required = dict.fromkeys(self._required())
        """Terms that are shrunk but never dropped, in order."""

    def summaries_of(self, node: str | None) -> list[str]:
        return [name for name, summary in self.history.items() if summary.source == node]

    def groups(self, term: Term) -> Names:
        """The attributes among a term's moderators, and any that it is a curve in."""
        moderators = (
            *term.by,
            *(x for x in term.of if x in self._graded and term.basis != "neural"),
        )
        return tuple(name for name in moderators if name not in (*self.actions, STAGE))

    def attributes(self, term: Term) -> Names:
        """Whose effect the term carries, if the fit is to average over it.

        The behaviour policy may have been random, and then no slope may pass on what the group does
        to the states.
        """
        is_action = self.node == self.observed.schema.action
        return self.groups(term) or (RECORDS if is_action and {*term.of} - self._incidental else ())

    def _required(self) -> list[Term]:
        inputs = self.regression.inputs
        terms = [replace(INTERCEPT, prior_scale=INTERCEPT_PRIOR_SCALE)]
        terms += [Term("location", by=(name,)) for name in self.moderators]
        terms += _terms("linear", self._slopes)
        terms += [Term("location", by=pair) for pair in combinations(sorted(self.moderators), 2)]
        for by in self._by_group, self._by_action:
            if (
                len(self._slopes) * sum(max(inputs[m].levels - 1, 1) for (m,) in by)
                <= MAX_UNTESTED_WEIGHTS
            ):
                terms += _terms("linear", self._slopes, by)
        terms += _terms("linear", self.sites, [(), *self._by_action])
        if len(self.regression.family.cuts) != 1:  # A probit has no scale.
            terms.append(replace(NOISE_SCALE, prior_scale=INTERCEPT_PRIOR_SCALE))
        return terms

    def _past(self, present: Iterable[Term], *, own: bool = False) -> list[Term]:
        """The terms that read the past of the states or the action, or else the node's `own`."""
        return [x for x in present if x.basis == "past" and (x.of[0] in self._own) == own]

    def companions(self, present: Iterable[Term]) -> list[Term]:
        """Terms that are required once the past is read, and whose priors stay wide.

        A summary starts at everyone's mean, and comes to tell the groups apart as it fills. So
        what is left for the group to explain must be free to change while the history is new.
        """
        terms = _terms("linear", self._newness, [(), *self._by_group])
        return [replace(x, prior_scale=NEWNESS_PRIOR_SCALE) for x in terms if self._past(present)]

    def implied(self, present: Iterable[Term]) -> list[Term]:
        """Terms that come together: if something unrecorded lasts, every past is a sign of it."""
        lasting = [block for block in self._others_blocks if self.history[block[0]].lasting]
        seen = [term.by for term in self._past(present) if term.of in lasting]
        if not seen or sum(map(len, lasting)) > MAX_UNTESTED_WEIGHTS:
            return []
        terms = _terms("past", lasting, [(), *(by for by in self._by_action if by in seen)])
        return [replace(term, prior_scale=term.typical) for term in terms]

    def _without_main_effects(self, regressors: Sequence[str], shaping: bool) -> list[Term]:
        """Interactions that may cancel out over groups or actions, and leave no main effect."""
        bent = [name for name in self.regressors if self.regression.inputs[name].knots]
        terms = []
        for m in self.moderators:
            by = [(m,)]
            terms += _terms("linear", regressors, by)
            if m in self.actions:
                terms += _terms("past", self._others_blocks, by)
                continue
            terms += _terms("smooth", bent, by)
            terms += [x.also_by(m) for x in _terms("linear", regressors, self._by_action)]
            if shaping:
                terms += _terms("bounded", regressors, by, "scale")
                terms += _terms("smooth", {TIME} & {*bent}, by, "scale")
                terms += self._shapes(m)
        return terms

    def _shapes(self, *by: str) -> list[Term]:
        """The skew and the tail, unless the values are listed."""
        return [] if self.regression.family.values else [Term("skew", by=by), Term("tail", by=by)]

    def _of_the_design(self, present: Sequence[Term], shaping: bool) -> list[Term]:
        """How stages and sites may differ. An effect may even change its sign between stages."""
        inputs = self.regression.inputs
        terms = []
        if STAGE in inputs:
            acting = [(), *self._by_action]
            plain = _terms("constant", [()], acting) + _terms("linear", self._slopes, acting)
            plain += [x for x in present if x.part == "location" and len(x.by) < 3]
            if shaping:
                plain.append(NOISE_SCALE)
            terms += [x.also_by(STAGE) for x in plain if self._incidental.isdisjoint(x.parents)]
        for site in self.sites:
            terms += _terms("product", [(site, x) for x in self.regressors if not inputs[x].levels])
            if shaping:
                terms.append(Term("scale", "bounded", (site,)))
        return terms

    def additions(self, present: Sequence[Term], noisy: bool, hints: Hints) -> list[Term]:
        """The absent terms to try. Mostly, that is once the simpler one below each is present.

        The noise's scale and shape are only looked into if the node is `noisy`.
        """
        regression = self.regression
        past = self._past(present)
        own = [term.of[-1] for term in self._past(present, own=True)]
        plain = self.regressors + self._newness if past or own else self.regressors
        # One summary of a block stands for it in curves, products and the scale.
        summaries = [x.of[-1] for x in past if self.history[x.of[-1]].level is None]
        regressors = list(dict.fromkeys(plain + summaries))
        screened = set(self.regressors if hints.tested else ())
        pairs = [
            pair
            for pair in combinations(regressors, 2)
            if pair in hints.products or not screened.issuperset(pair)
        ]
        # Only to save time: their terms would not pass at the end.
        plain = [x for x in plain if not hints.is_quiet(x)]
        regressors = [x for x in regressors if not hints.is_quiet(x)]
        curved = [x for x in regressors if regression.inputs[x].knots and x not in self._newness]

        terms = _terms("linear", plain) + _terms("past", self._blocks) + _terms("smooth", curved)
        bending = [name for name in self._graded if regression.inputs[name].knots]
        for name in bending:
            others = [(m,) for m in self.moderators if m != name]
            terms += _terms("smooth", [name], [(), *others])
        terms += _terms("curve", [name for name in bending if regression.inputs[name].curve])
        terms += _terms("product", pairs + [(x, new) for x in own for new in self._newness])
        if regression.layers:
            terms.append(Term("location", "neural", self.parents))
        terms += [
            replace(x, basis="smooth")
            for x in present
            if x.part == "location" and x.basis in ("linear", "curve") and x.of[0] in curved
        ]
        shaping = noisy and not self.additive and NOISE_SCALE in present
        terms += self._without_main_effects(plain, shaping) + self._of_the_design(present, shaping)
        if shaping:
            terms += _terms("bounded", regressors, part="scale")
            terms += _terms("smooth", curved + bending, part="scale") + self._shapes()
            if len(regression.knots) > 2:
                terms.append(Term("warp"))
        for term in present:
            # A spread takes far more data to learn than a mean, so it gets fewer interactions.
            most = 3 if term.part == "location" else 2 - len(term.of) - (term.basis == "smooth")
            may_differ = term.part == "location" or (shaping and term.part != "warp")
            quiet = len(term.of) == 1 and hints.is_quiet(term.of[0])
            if len(term.by) < most and may_differ and not quiet and self._own.isdisjoint(term.of):
                # A network's units have no place for a number to multiply them.
                barred = (*term.by, *(self._graded if term.basis == "neural" else ()))
                free = [m for m in self.moderators if m not in barred and (m,) != term.of]
                terms += map(term.also_by, free)
        terms = list(filter(self._outlasts_heaping, terms))
        known = set(present)
        return [term for term in dict.fromkeys(terms) if term not in known and hints.favours(term)]

    def _outlasts_heaping(self, term: Term) -> bool:
        """Heaped values get no knots for a warp, and then their noise differs between groups in its
        plain scale alone. Any finer difference would be in which round numbers a few people got."""
        plain = term.part == "location" or (term.part == "scale" and not term.of)
        return bool(self.regression.knots) or plain or not self.groups(term)

    def threshold(self, term: Term, present: Sequence[Term]) -> float:
        """The log Bayes factor that a term must reach: c + (parents in it) log(regressors) / 2.

        c is less for a group's or a parent's plain effect than for anything else. The second part
        is a prior that thins out as there are more terms to try (Scott and Berger 2010). The first
        block of the past needs more, since it says that the process has a memory at all.
        """
        if term.basis == "past" and set(self._past(present, own=term.of[0] in self._own)) <= {term}:
            return MEMORY_THRESHOLD + math.log(len(self._blocks))
        remembers = any(name in self.history for name in term.of)
        pool = len(self.regressors) + remembers * len(self._blocks)
        plain = (
            term.part == "location"
            and term.basis in ("constant", "linear", "past")
            and len(term.by) + remembers < 2
            and self._design.isdisjoint(term.parents)
        )
        least = PLAIN_TERM_THRESHOLD if plain else OTHER_TERM_THRESHOLD
        return math.log(max(pool, 1)) * term.order / 2 + least
