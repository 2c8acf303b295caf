"""The one step and the one loop: abduction, action and prediction (Pearl 2009, section 7.1).

For a node Y = f(parents, U) that was recorded as y,

    u ~ p(U | f(real parents, U) = y),    Y in world w = f(parents in world w, u).

What was recorded, where noise comes from, what is set and who decides are all `Layer`s.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from causalrl.engine.worlds import Worlds, ring
from causalrl.errors import ModelError
from causalrl.kernels.rings import add_by_group
from causalrl.model.bound import Values
from causalrl.model.equation import Equation
from causalrl.model.nodes import Node, Phase

_ROUNDING = 1e-11


@dataclass
class Message:
    """What the layers say of one node at one step. Tensors are (draw, world, person, ...)."""

    node: Node
    equation: Equation | None
    value: Tensor | None = None
    """What was observed in the real world; NaN where nothing was."""
    noise: Tensor | None = None
    """Standard normal numbers, for whatever the value leaves open."""
    unshared: tuple[float, Tensor] | None = None
    """Other worlds keep this multiple of the noise, and add this of their own."""
    forced: Tensor | None = None
    """The other worlds' value, wherever it is not NaN."""
    shift: Tensor | None = None
    """What other worlds add to the first noise, if the states' correlation differs there."""
    abducted: Tensor | None = None
    """The real world's noise, once it has been needed."""
    _looked: tuple[Tensor | None, Tensor | None] = None, None

    @property
    def gaps(self) -> Tensor | None:
        """Where the value is blank, if there is a value and it is blank anywhere."""
        if self.value is not self._looked[0]:
            blank = None if self.value is None else np.isnan(self.value.numpy())
            found = torch.from_numpy(blank) if blank is not None and blank.any() else None
            self._looked = self.value, found
        return self._looked[1]


class Layer:
    """Changes how a step runs, as one of Pyro's handlers does. Layers act in the order given."""

    def before(self, worlds: Worlds, messages: Sequence[Message]) -> None:
        """Called with all the nodes of a phase, before any has its value."""

    def at(self, worlds: Worlds, message: Message) -> None:
        """Called for one node, once its parents have their values."""


def to_decision(worlds: Worlds, layers: Sequence[Layer], *, outcomes: bool = True) -> None:
    """The first half of a step: all that is known when the action is chosen."""
    worlds.tick()
    if worlds.step == 0:
        _phase(worlds, layers, Phase.BASELINE)
    if worlds.schema.clock.irregular:
        _phase(worlds, layers, Phase.ARRIVAL)
        worlds.arrive()
    _phase(worlds, layers, Phase.STATE, outcomes)


def from_decision(worlds: Worlds, layers: Sequence[Layer], *, outcomes: bool = True) -> None:
    """The second half: the action, and what follows it."""
    _phase(worlds, layers, Phase.ACTION)
    _phase(worlds, layers, Phase.OUTCOME, outcomes)


def follow_up(lengths: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray | None]]:
    """Each step, who is followed, and which of the last step's people they are if not all."""
    people = np.arange(len(lengths))
    for step in range(int(lengths.max(initial=0))):
        kept = lengths[people] > step
        people = people[kept]
        yield step, people, None if kept.all() else kept


def run(
    worlds: Worlds,
    layers: Sequence[Layer],
    lengths: np.ndarray | int,
    *,
    decisions: int | None = None,
    outcomes: bool = True,
) -> Iterator[int]:
    """Follow each person for so many steps, and yield each step's number once `worlds` hold it.

    After `decisions` steps, a step ends at its states. Without `outcomes`, only the nodes that a
    policy may see get values.
    """
    for step, _, kept in follow_up(np.broadcast_to(lengths, len(worlds))):
        worlds.keep(kept)
        to_decision(worlds, layers, outcomes=outcomes)
        if decisions is None or step < decisions:
            from_decision(worlds, layers, outcomes=outcomes)
        yield step


def _phase(worlds: Worlds, layers: Sequence[Layer], phase: Phase, unseen: bool = True) -> None:
    model, step = worlds.model, worlds.step
    for name in model.schema.standing:
        if (node := model.nodes[name]).phase == phase and not node.exists(step):
            _stand(worlds, layers, node)
    messages = [
        Message(node, model.equation(name, step))
        for name, node in model.nodes.items()
        if node.phase == phase
        and node.exists(step)
        and (unseen or name not in model.unseen)
        and not (node.kind == "given" and phase == Phase.STATE)
        and name not in model.summaries
    ]
    if phase == Phase.STATE:
        _summarise(worlds, unseen)
    if step >= (model.schema.horizon or np.inf) or model.schema.stages or model.schema.decides:
        messages = _possible(worlds, messages)
    for layer in layers if messages else ():
        layer.before(worlds, messages)
    for message in messages:
        for layer in layers:
            layer.at(worlds, message)
        if not needs_equation(message):
            message.equation = None
        _in_real_world(worlds, message)
    if phase == Phase.STATE and worlds.n_others and worlds.draws.copula.differs_by_world:
        _recouple(worlds, messages)
    for message in messages:
        key = message.node.name, 0
        if message.equation and not message.node.held:
            _in_other_worlds(worlds, message, message.equation)
        if message.forced is not None:
            chosen = torch.where(message.forced.isnan(), worlds.elsewhere(key), message.forced)
            worlds.others[key] = chosen.expand(-1, worlds.n_others, -1)


def _stand(worlds: Worlds, layers: Sequence[Layer], node: Node) -> None:
    """Carry a node's last value on. A policy is still shown the step, for its memory's sake."""
    for layer in layers if node.phase == Phase.ACTION else ():
        layer.before(worlds, [Message(node, None)])
    for values in (worlds.factual, worlds.others):
        if (node.name, 1) in values:
            values[node.name, 0] = values[node.name, 1]


def _summarise(worlds: Worlds, unseen: bool) -> None:
    """Move the summaries of the past on. They have no noise, and no layer sets them."""
    model, factual, others = worlds.model, worlds.factual, worlds.others
    for name, summary in model.summaries.items():
        equation = model.equation(name, worlds.step)
        if equation is None or (name in model.unseen and not unseen):
            continue
        if not (keys := equation.parents):
            factual[name, 0] = worlds.start.new_full((1, 1, 1), summary.start).expand(
                1, 1, len(worlds)
            )
        elif all(key in factual for key in keys.values()):
            factual[name, 0] = equation.mechanism(**{p: factual[key] for p, key in keys.items()})
            if any(key in others for key in keys.values()):
                theirs = equation.mechanism(**{p: worlds.elsewhere(key) for p, key in keys.items()})
                others[name, 0] = theirs.expand(-1, worlds.n_others, -1)


def _possible(worlds: Worlds, messages: Sequence[Message]) -> list[Message]:
    """After a study's last stage, a node whose equation has lost a parent is absent too."""
    have, kept = set(worlds.factual), []
    for message in messages:
        if message.equation and not have.issuperset(message.equation.parents.values()):
            if message.node.phase != Phase.ACTION:
                continue
            message.equation = None
        have.add((message.node.name, 0))
        kept.append(message)
    return kept


def needs_equation(message: Message) -> bool:
    """A held node that was observed has its value in every world."""
    return not message.node.held or message.value is None or message.gaps is not None


def _real_parents(worlds: Worlds, equation: Equation) -> dict[str, Tensor]:
    return {name: worlds.factual[key] for name, key in equation.parents.items()}


def _fresh(worlds: Worlds, message: Message, equation: Equation) -> Tensor:
    if message.noise is not None:
        return message.noise
    return torch.zeros((), dtype=torch.float64).expand(1, 1, len(worlds), equation.rule.width)


def _in_real_world(worlds: Worlds, message: Message) -> None:
    """Where nothing was observed the noise is fresh, so simulation is a case of this too."""
    value, equation = message.value, message.equation
    if equation and (value is None or message.gaps is not None):
        real, fresh = _real_parents(worlds, equation), _fresh(worlds, message, equation)
        drawn = _plausible(
            equation, real, _replayed(equation, worlds.draws.parameters, real, fresh)
        )
        value = drawn if value is None else torch.where(value.isnan(), drawn, value)
    if value is not None:
        worlds.factual[message.node.name, 0] = value


def _abducted(worlds: Worlds, message: Message, equation: Equation) -> Tensor:
    if message.abducted is None:
        fresh, value = _fresh(worlds, message, equation), worlds.factual[message.node.name, 0]
        message.abducted = fresh
        if message.value is not None:
            real = _real_parents(worlds, equation)
            noise = equation.abduct(worlds.draws.parameters, real, value, fresh)
            gaps = message.gaps
            message.abducted = noise if gaps is None else torch.where(gaps[..., None], fresh, noise)
    return message.abducted


def _recouple(worlds: Worlds, messages: Sequence[Message]) -> None:
    """Each state keeps its quantile given those before it in `worlds.order` (Rosenblatt 1952).

    With L the Cholesky root of a world's copula, that is z_w = L_w L⁻¹ z for the real noises z.
    """
    named = {message.node.name: message for message in messages}
    joined = [(m, e) for x in worlds.order if (m := named.get(x)) and (e := m.equation)]
    if len(joined) < 2:
        return
    names = tuple(message.node.name for message, _ in joined)
    others = ring(worlds.n_others, worlds.schema.worlds)[1:]
    changes = worlds.draws.copula.shifts(worlds.step, names, others)
    if not changes.any():
        return
    scores = [_abducted(worlds, *pair).double().numpy()[..., 0] for pair in joined]
    shape = max(len(changes), *map(len, scores)), worlds.n_others, len(worlds)
    for (message, _), weights in zip(joined, changes.transpose(2, 3, 0, 1, 4), strict=True):
        if len(earlier := np.flatnonzero(np.abs(weights).max((1, 2, 3)) > 1e-14)):
            message.shift = torch.from_numpy(shift := np.zeros(shape))
            for k in earlier:
                add_by_group(scores[k], weights[k], worlds.group, shift)


def _in_other_worlds(worlds: Worlds, message: Message, equation: Equation) -> None:
    node, shift, parameters = message.node, message.shift, worlds.draws.parameters
    if shift is None and not any(key in worlds.others for key in equation.parents.values()):
        return
    real, value = _real_parents(worlds, equation), worlds.factual[node.name, 0]
    noise = _abducted(worlds, message, equation)
    if shift is not None:
        rest = noise[..., 1:].expand(*shift.shape, -1)
        noise = (noise[..., 0] + shift)[..., None]
        noise = torch.cat([noise, rest], -1) if rest.numel() else noise
    if message.unshared:
        noise = message.unshared[0] * noise + message.unshared[1]
    theirs = worlds.parents_elsewhere(equation)
    replayed = _replayed(equation, parameters, theirs, noise)
    if (gaps := message.gaps) is not None or message.value is None:
        kept = _plausible(equation, theirs, replayed)
        replayed = kept if gaps is None else kept.where(gaps, replayed)
    # A value that should not change must not, or rounding could carry it across a threshold.
    same = (replayed - value).abs_() <= _ROUNDING * value.abs()
    if (unchanged := _unchanged(worlds, real, theirs)) is not None:
        same |= unchanged if shift is None else unchanged & (shift == 0)
    replayed = torch.where(same, value, replayed)
    worlds.others[node.name, 0] = replayed.expand(-1, worlds.n_others, -1)


def _replayed(equation: Equation, parameters: Values, parents: Values, noise: Tensor) -> Tensor:
    if not math.isfinite(noise.sum()):
        raise ModelError(
            f"The noise of {equation.name!r} is not finite for a recorded value. Look for a value "
            "outside its support or absurdly far in a tail, and in its mechanism for the log of a "
            "zero or a scale that can be negative."
        )
    values = equation.replay(parameters, parents, noise)
    if not math.isfinite(values.sum()):
        raise ModelError(
            f"Replaying {equation.name!r} gave a value that is not finite. Its mechanism must work "
            "for every value that its parents can take in any world: look for the log of a zero, "
            "a scale that can be negative, or an exp that overflows."
        )
    return values


def _plausible(equation: Equation, parents: Values, values: Tensor) -> Tensor:
    """Simulated values within the mechanism's limits, or no further out than the node just was.

    The counterfactuals of a recorded value are left alone, so that they keep its noise.
    """
    if not (limits := equation.mechanism.limits()):
        return values
    if (kept := values.clamp(*limits)).equal(values):
        return values
    for last in (parents[name] for name, x in equation.parents.items() if x == (equation.node, 1)):
        kept = values.clamp(last.clamp(max=limits[0]), last.clamp(min=limits[1]))
    return equation.settled(parents, kept)


def _unchanged(worlds: Worlds, real: Values, theirs: Values) -> Tensor | None:
    """Where another world has the real world's parents, if it does anywhere."""
    same = torch.ones((), dtype=torch.bool)
    # Attributes are the smallest arrays, and they usually settle it.
    for name in sorted(real, key=lambda name: name not in worlds.schema.sensitive):
        if theirs[name] is not real[name]:
            same = same & (theirs[name] == real[name])
            if not same.any():
                return None
    return same
