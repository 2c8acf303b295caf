"""Integrating out each person's latent nodes, and drawing them given the whole record.

Discrete nodes are summed over exactly. For the continuous ones, with q the normal at their peak,

    p(records) ≈ Σ_k w_k p(records, u_k) / q(u_k).

For a few traits the particles u_k are q's Gauss-Hermite nodes (Naylor and Smith 1982). Otherwise
they are fixed antithetic draws from it (Durbin and Koopman 1997). Both follow q as the parameters
move, so the sum is smooth in those, and it is exact if the model is linear with normal noise. But
if a mechanism has a threshold they would cross it unseen by any gradient, so they then stay put.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from causalrl._runtime.slices import spans
from causalrl.constants.checks import MIN_EFFECTIVE_PARTICLE_SHARE
from causalrl.constants.work import (
    LIKELIHOOD_PARTICLES,
    MAX_LATENT_DENSITIES_AT_ONCE,
    QUADRATURE_NODES,
    SMOOTHER_PARTICLES,
    THRESHOLD_PARTICLES,
)
from causalrl.inference.latent.chains import IMPOSSIBLE, backward_sample, choose
from causalrl.inference.latent.gaussian import Gaussian
from causalrl.inference.latent.newton import Peak, find_peak, is_near
from causalrl.inference.latent.paths import OWN, Expansion, Paths, Placement, Term
from causalrl.inference.latent.smoothness import Roughness, roughness
from causalrl.inference.latent.start import prior_path, with_stand_ins
from causalrl.inference.latent.window import Window, combinations, of_kind
from causalrl.inference.objective import Objective, blocks
from causalrl.model.bound import Values
from causalrl.model.equation import Equation, log_prior
from causalrl.model.graph import Names
from causalrl.model.handlers import thawing, unvalidated
from causalrl.model.nodes import Parent
from causalrl.model.records import Records

_CLOSE = 0.1
_NEAR = 0.7
"""The Newton step, in SDs, within which a peak counts as found, and as still good enough."""

_STARTS = 0.7, -0.7
"""The normal scores from which a first search begins. If they end apart, there are two peaks."""

_WIDER = 1.5
"""The SD of the wide half of a defensive rule."""

_TRIFLE = 0.01
"""The posterior SDs by which a coarser rule may move the mode."""


class Rule(NamedTuple):
    """A rule for integrating against the standard normal."""

    noise: Tensor
    """(particle, path, 1 or person)."""
    log_weights: Tensor


def _gauss_hermite(nodes: int, size: int) -> Rule:
    """The product rule with so many nodes on each of so many axes."""
    points, weights = np.polynomial.hermite_e.hermegauss(nodes)
    grid = torch.tensor(list(product(points, repeat=size)), dtype=torch.float64)
    logs = np.sum(list(product(np.log(weights / weights.sum()), repeat=size)), 1)
    return Rule(grid[..., None], torch.from_numpy(logs)[:, None])


def _defensive(rule: Rule) -> Rule:
    """A rule of random draws with every other one widened, to reach tails that a normal misses.

    The weights are for the even mixture of both widths (Hesterberg 1995), so none exceeds 2.
    """
    noise = rule.noise.clone()
    noise[1::2] *= _WIDER
    squares = noise.square().sum(1)
    log_ratio = (1 - _WIDER**-2) * squares / 2 - noise.shape[1] * math.log(_WIDER)
    return Rule(noise, rule.log_weights + math.log(2) + torch.nn.functional.logsigmoid(-log_ratio))


class Particles(NamedTuple):
    """Weighted paths, whose tensors begin with the axes (draw, class, particle)."""

    paths: Tensor
    table: Tensor
    log_weights: Tensor
    """A person's weights sum to their marginal likelihood."""


class Sample(NamedTuple):
    """Draws of the latent nodes, given the records."""

    values: dict[str, Tensor]
    """Each node's: (draw, person), or (draw, person, step)."""
    log_likelihood: Tensor
    """The estimate from each draw's particles: (draw, person)."""
    poor: np.ndarray
    """The people for whom the normal was a poor proposal: (person,)."""


class Marginal(Objective):
    """The log posterior of the equations that read or give a latent node, with those summed out."""

    def __init__(self, records: Records, equations: Sequence[Equation]) -> None:
        super().__init__(records, equations)
        model = records.model
        traits = of_kind(model, model.traits, discrete=False)
        self.window = self._window(traits, of_kind(model, model.latent_states, discrete=False))
        self.chain = self._window((), of_kind(model, model.latent_states, discrete=True))
        self.classes = combinations(
            model, [*map(Parent, of_kind(model, model.traits, discrete=True))]
        )
        self.placement: Placement | None = None
        """Where the last search ended, for one draw."""
        self.fallback: Gaussian | None = None
        """The normal there. It serves anyone whose peak is not found under another draw."""
        self.tractable = torch.ones(len(records.data), dtype=torch.bool)
        """Whose one peak that search found. The others are not waited for again."""
        self.rule = -1
        """Which of the `_rules` is in use."""
        self.roughness = Roughness.SMOOTH
        self.held: Values | None = None
        """If there are thresholds, the one draw of the parameters at which q stays."""
        self.tilt: np.ndarray | None = None
        """What a finer estimate found the log likelihood's gradient to lack: (coordinate,)."""

    def _window(self, traits: Names, states: Names) -> Window:
        read = (parent for equation in self.equations for parent in equation.parents.values())
        depth = max((lag for node, lag in read if node in states), default=0)
        return Window(self.records.model, traits, states, depth)

    def on(self, records: Records) -> Marginal:
        other = Marginal(records, self.equations)
        other.coordinates = self.coordinates
        if records.data is self.records.data:
            other.placement = self.placement
            other.fallback = self.fallback
            other.tractable = self.tractable
            other.rule = self.rule
            other.roughness = self.roughness
            other.held = self.held
            other.tilt = self.tilt
        return other

    # The density of paths.

    def _term(self, records: Records, equation: Equation, cells: tuple) -> Term:
        latent = records.model.latent
        if equation.node in latent:
            cells = records.cells(equation)
        keys = {**equation.parents, OWN: Parent(equation.node)}
        known = records.rows({name: x for name, x in keys.items() if x.node not in latent}, cells)
        return Term(
            equation,
            torch.from_numpy(cells[0]),
            torch.from_numpy(cells[1]),
            {name: key for name, key in keys.items() if name not in known},
            {name: with_stand_ins(x) for name, x in known.items()},
        )

    def _existence(self, window: Window) -> Tensor:
        """Which places of a window's paths hold a value: (path, person)."""
        data = self.records.data
        exists = np.zeros((window.path_length(data.steps), len(data)), bool)
        exists[: len(window.traits)] = True
        for node in window.states:
            first = window.keys.index(Parent(node))
            exists[first :: len(window.states)] = self.records.exists(node).T
        return torch.from_numpy(exists)

    def _paths(self, records: Records) -> Paths:
        rows = zip(self.equations, self.cells, strict=True)
        terms = [self._term(records, *x) for x in rows if not x[0].deterministic]
        terms = [term for term in terms if len(term.person)]
        chain = self.chain
        absent = None
        if chain.states:
            digits = combinations(records.model, chain.keys)
            absent = sum(
                (digits[Parent(node)] > 0)[:, None, None] & torch.tensor(~records.exists(node).T)
                for node in chain.states
            ).double()  # type: ignore[union-attr]
        exists = self._existence(self.window)
        return Paths(
            self.window, exists, self.classes, terms, chain if chain.states else None, absent
        )

    @cached_property
    def _fixed_paths(self) -> Paths:
        return self._paths(self.records)

    def _derived(self, parameters: Values) -> Records:
        """The records, with the derived nodes that depend on these draws."""
        return self.records.derive(parameters, only=self.moving) if self.moving else self.records

    def _paths_under(self, parameters: Values) -> Paths:
        return self._paths(self._derived(parameters)) if self.moving else self._fixed_paths

    # Peaks.

    @torch.no_grad()
    def _locate(self, paths: Paths, records: Records, parameters: Values) -> None:
        """Set the `placement`, the `fallback` and who is `tractable`, for one draw."""
        if self.placement:
            self.placement, found, settled = find_peak(paths, parameters, self.placement, _CLOSE)
            self.fallback = found.normal
            self.tractable = settled.all(1)[0]
            return
        classes = max(map(len, self.classes.values()), default=1)
        peaks: list[Peak] = []
        for score in _STARTS:
            start = prior_path(records, self.window, parameters, score)
            start = Placement(*(x.expand(1, classes, -1, -1) for x in start))
            peaks.append(find_peak(paths, parameters, start, _CLOSE))
        one, other = peaks
        lead = one.expansion.value - other.expansion.value
        better = (lead >= 0)[:, :, None]
        pairs = zip(one.placement, other.placement, strict=True)
        self.placement = Placement(*(x.where(better, y) for x, y in pairs))
        self.fallback = paths.expand(parameters, self.placement).normal
        apart = (one.placement.centre - other.placement.centre).abs() > 2 * self.placement.width
        rivals = apart.any(2) & (lead.abs() < 7)
        self.tractable = (one.settled.where(lead >= 0, other.settled) & ~rivals).all(1)[0]

    def adapt(self, point: np.ndarray) -> bool:
        if len(self.window):
            parameters = self.coordinates.parameters(point)
            draw = {site: x[None] for site, x in parameters.items()}
            paths = self._paths_under(draw)
            self._locate(paths, self._derived(draw), draw)
            with torch.no_grad():
                spread = self._particles(paths, draw, self._random_rule(8).noise).paths[0, 0]
            self.roughness = max(self.roughness, roughness(paths, draw, spread))
            if self.roughness == Roughness.JUMPS:
                self.held = draw
            else:
                self._coarsen(parameters)
        return bool(len(self.window))

    def _expanded(self, paths: Paths, parameters: Values) -> tuple[Placement, Expansion]:
        """The expansion about a point near each peak, with gradients. That point stays put while
        the parameters move a little."""
        if not self.placement:
            self._locate(paths, self._derived(parameters), parameters)
        assert self.placement
        if torch.is_grad_enabled():
            expansion = paths.expand(parameters, self.placement)
            if (is_near(self.placement, expansion, _NEAR) | ~self.tractable).all():
                return self.placement, expansion
        placement, expansion, _ = find_peak(
            paths, parameters, self.placement, _NEAR, self.tractable
        )
        if torch.is_grad_enabled():
            expansion = paths.expand(parameters, placement)
        return placement, expansion

    # Particles.

    @cached_property
    def _rules(self) -> list[Rule]:
        """The rules that may be used, from the coarsest, Laplace's method, to the finest."""
        size = self.window.path_length(self.records.data.steps)
        if not self.window.states and size < len(QUADRATURE_NODES):
            return [
                _gauss_hermite(nodes, size) for nodes in range(1, QUADRATURE_NODES[size] + 1, 2)
            ]
        return [_gauss_hermite(1, size), self._random_rule(LIKELIHOOD_PARTICLES)]

    @property
    def biased(self) -> bool:
        """Whether the likelihood is the log of a mean over random draws, which is too low."""
        if self.held is not None:
            return True
        return self._rules[self.rule].noise.shape[-1] > 1

    def _random_rule(self, count: int, batch: int = 0) -> Rule:
        """So many fixed antithetic draws for each person, so that people's errors cancel."""
        data = self.records.data
        shape = count // 2, self.window.path_length(data.steps), len(data)
        half = torch.from_numpy(np.random.default_rng(batch).standard_normal(shape))
        rule = Rule(torch.cat([half, -half]), torch.tensor(-math.log(count), dtype=torch.float64))
        return _defensive(rule) if batch else rule

    @torch.no_grad()
    def _coarsen(self, parameters: Values) -> None:
        """Choose the coarsest rule that gives the finest's likelihood, but for a trifle."""
        self.rule = -1
        finest, _ = self.log_likelihoods(parameters)
        # An error moves the mode by about its sum over the root of the people, in posterior SDs.
        tolerance = _TRIFLE * len(finest) ** 0.5
        for rule in range(len(self._rules) - 1):
            self.rule = rule
            if (self.log_likelihoods(parameters)[0] - finest).abs().sum() < tolerance:
                return
        self.rule = -1

    def _particles(
        self, paths: Paths, parameters: Values, noise: Tensor, held: Values | None = None
    ) -> Particles:
        """The paths that this noise gives, each weighted by p / q, with q at any `held` draw."""
        values = noise.new_zeros(1, 1, 1, 0, paths.people)
        proposal: Tensor | float = 0.0
        if len(self.window):
            with torch.set_grad_enabled(held is None and torch.is_grad_enabled()):
                own = (paths, parameters) if held is None else (self._paths_under(held), held)
                placement, expansion = self._expanded(*own)
            values = placement.centre[:, :, None] + expansion.normal.at(noise)
            proposal = expansion.normal.log_density(noise)
            lost = ~is_near(placement, expansion, _NEAR)[:, :, None]
            if lost.any():  # Newton's step could be anywhere.
                assert self.placement and self.fallback
                centre = self.placement.centre - self.fallback.mean
                safe = centre[:, :, None] + self.fallback.at(noise)
                values = safe.where(lost[:, :, :, None], values)
                proposal = self.fallback.log_density(noise).where(lost, proposal)
        table = paths.table(parameters, values)
        return Particles(values, table, paths.total(table) - proposal)

    @thawing
    def _weighted(self, parameters: Values, batch: int = 0) -> tuple[Paths, Particles, Tensor]:
        """The particles of the marginal likelihood, and the log prior, for one draw."""
        draw = {site: x[None] for site, x in parameters.items()}
        paths = self._paths_under(draw)
        if batch or self.held is not None:
            count = LIKELIHOOD_PARTICLES if self.held is None else THRESHOLD_PARTICLES
            noise, log_weights = self._random_rule(count, batch)
        else:
            noise, log_weights = self._rules[self.rule]
        particles = self._particles(paths, draw, noise, self.held)
        with unvalidated():
            prior = log_prior(
                (x, x.run(parameters, x.example)[1]) for x in self.equations if x.sites
            )
        return paths, particles._replace(log_weights=particles.log_weights + log_weights), prior

    def log_likelihoods(self, parameters: Values, batch: int = 0) -> tuple[Tensor, Tensor]:
        """Each person's log marginal likelihood, and the log prior, for one draw.

        A `batch` above 0 has other random particles, which reach further.
        """
        _, particles, prior = self._weighted(parameters, batch)
        each = particles.log_weights[0].logsumexp((0, 1))
        return each.where(each > IMPOSSIBLE / 2, -torch.inf), prior

    def likelihood_and_prior(self, parameters: Values) -> tuple[Tensor, Tensor]:
        each, prior = self.log_likelihoods(parameters)
        return each @ self.evidence, prior

    @cached_property
    def evidence(self) -> Tensor:
        """How much each person counts."""
        read = {parent for equation in self.equations for parent in equation.parents}
        return torch.tensor(self.records.data.evidence(read))

    def __call__(self, point: Tensor, weight: float = 1.0) -> Tensor:
        density = super().__call__(point, weight)
        return density if self.tilt is None else density + weight * point @ torch.tensor(self.tilt)

    def curvature(self, point: np.ndarray) -> np.ndarray:
        """Minus the Hessian. Derivatives miss a kink, so with any it is by central differences of
        the gradient, over about a posterior SD of each coordinate."""
        exact = super().curvature(point)
        if not self.roughness:
            return exact
        steps = abs(exact.diagonal()).clip(min=len(self.evidence) / 10) ** -0.5
        changes = [
            self.gradient(point - x)[1] - self.gradient(point + x)[1] for x in np.diag(steps)
        ]
        rough = np.array(changes) / steps[:, None] / 2
        return (rough + rough.T) / 2

    def _values(
        self, paths: Paths, particles: Particles, chosen: Tensor, rng: np.random.Generator
    ) -> dict[str, Tensor]:
        """The latent nodes of the `chosen` particles, (draw, person), by their flat positions.

        Each node's are (draw, person) or (draw, person, step). Discrete states are drawn now.
        """
        shape = particles.log_weights.shape[:3]

        def picked(tensor: Tensor) -> Tensor:
            flat = tensor.expand(*shape, *tensor.shape[3:]).flatten(1, 2)
            index = chosen.view(len(chosen), *[1] * (flat.ndim - 2), -1)
            return flat.take_along_dim(index, 1)[:, 0]

        values = {key.node: x[chosen // shape[2]] for key, x in self.classes.items()}
        window = self.window
        path = picked(particles.paths) if len(window) else particles.paths
        for node, transform in window.transforms.items():
            first = window.keys.index(Parent(node))
            if node in window.traits:
                values[node] = transform(path[:, first])
            else:
                values[node] = transform(path[:, first :: len(window.states)].mT)
        if self.chain.states:
            drawn = backward_sample(picked(particles.table), paths.levels, rng)
            levels = combinations(window.model, list(map(Parent, self.chain.states)))
            values |= {key.node: x[drawn] for key, x in levels.items()}
        for node in window.model.latent_states:
            values[node] = values[node].where(torch.tensor(self.records.exists(node)), torch.nan)
        return values

    def smooth(self, parameters: Values) -> tuple[Tensor, Tensor, Values]:
        paths, particles, prior = self._weighted(parameters)
        log_weights = particles.log_weights[0].flatten(0, 1)
        every = torch.arange(len(log_weights))[:, None].expand_as(log_weights)
        return log_weights, prior, self._values(paths, particles, every, np.random.default_rng(0))

    @torch.no_grad()
    def sample(self, parameters: Values, count: int, rng: np.random.Generator) -> Sample:
        """The latent nodes under so many draws of the parameters.

        It is sampling importance resampling (Rubin 1988) of fresh particles. The records may have
        a filling of their gaps for each draw.
        """
        people = len(self.records.data)
        size = self.window.path_length(self.records.data.steps)
        tries = max(SMOOTHER_PARTICLES, LIKELIHOOD_PARTICLES // count) if size else 1
        points = max(tries, 2 * len(self.window) ** 2)  # The particles, or a stencil.
        classes = max(map(len, self.classes.values()), default=1)
        each = points * classes * self._fixed_paths.combinations * self.records.data.present.size
        parts = []
        totals = []
        effective = torch.zeros(people).double()
        for span in spans(count, MAX_LATENT_DENSITIES_AT_ONCE // each):
            if size and not self.placement:
                first = {site: x[:1] for site, x in parameters.items()}
                records = self.records.draw(0)
                self._locate(self._paths(records), records, first)
            draws = {site: x[span] for site, x in parameters.items()}
            paths = self._paths(self.records.fillings(span))
            length = len(range(count)[span])
            noise = torch.from_numpy(rng.standard_normal((length, 1, tries, size, people)))
            particles = self._particles(paths, draws, noise)
            logs = particles.log_weights.nan_to_num(IMPOSSIBLE).expand(length, -1, -1, -1)
            parts.append(self._values(paths, particles, choose(logs.flatten(1, 2), rng), rng))
            totals.append(logs.logsumexp((1, 2)) - math.log(tries))
            shares = logs.logsumexp(2).softmax(1)
            effective += (shares / logs.softmax(2).square().sum(2)).sum((0, 1)) / tries / count
        poor = (effective < MIN_EFFECTIVE_PARTICLE_SHARE) | ~self.tractable
        values = {node: torch.cat([part[node] for part in parts]) for node in parts[0]}
        return Sample(values, torch.cat(totals), poor.numpy())


def objectives(records: Records, equations: Sequence[Equation]) -> list[Objective]:
    """One for each independent block. That of the latent nodes, if there are any, comes last."""
    latent = records.model.latent
    return [
        (Marginal if any(e.node in latent for e in block) else Objective)(records, block)
        for block in blocks(records.model, equations)
    ]
