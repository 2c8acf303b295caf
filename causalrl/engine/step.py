"""The one step and the one loop: abduction, action and prediction (Pearl 2009, section 7.1).

For a node Y = f(parents, U) that was recorded as y,

    u ~ p(U | f(factual parents, U) = y),    Y in world w = f(parents in world w, u).

Where nothing was recorded u is fresh, so simulation is a case of this too. What was recorded, where
noise comes from, what is set and who decides are all `Layer`s.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from causalrl.data.schema import ELAPSED, STAGE, TIME
from causalrl.engine.worlds import Key, Worlds, ring
from causalrl.errors import ModelError
from causalrl.kernels.rings import add_by_group
from causalrl.model.bound import Values
from causalrl.model.equation import Equation
from causalrl.model.nodes import Node, Phase

_ROUNDING = 1e-11
"""A counterfactual that differs from the factual value by less than this share of it is equal."""
_MEDIAN = torch.zeros(1, 1, 1, 1).double()
"""The noise of a node to which no layer gives any."""


@dataclass(eq=False)
class Message:
    """What the layers say of one node at one step. Tensors are (draw, world, person, ...)."""

    node: Node
    equation: Equation | None
    value: Tensor | None = None
    """What was observed in the factual world; NaN where nothing was."""
    noise: Tensor = _MEDIAN
    """Standard normal numbers, for whatever the value leaves open."""
    unshared: tuple[float, Tensor] | None = None
    """Other worlds keep this multiple of the noise, and add this of their own."""
    forced: Tensor | None = None
    """The other worlds' value, wherever it is not NaN."""
    shift: Tensor | None = None
    """What other worlds add to the first noise, if the states' correlation differs there."""
    simulated: bool = False
    """Whether the step has had to draw the factual value for anyone."""
    abducted: bool = False
    """Whether the step has conditioned `noise` on the value."""
    fellows: Sequence[Message] = ()
    """The messages of all the nodes that a joint mechanism gives. The last holds their noise."""

    @property
    def observed(self) -> bool:
        """Whether there is a value, and it has no blanks."""
        return self.value is not None and not np.isnan(self.value.numpy()).any()


class Layer:
    """Changes how a step runs, as one of Pyro's handlers does. Layers act in the order given."""

    def before(self, worlds: Worlds, messages: Sequence[Message]) -> None:
        """Called with all the nodes of a phase, if it has any, before any has its value."""

    def at(self, worlds: Worlds, message: Message) -> None:
        """Called for one node, once its parents have their factual values."""


def run(
    worlds: Worlds,
    layers: Sequence[Layer],
    lengths: np.ndarray | int,
    *,
    decisions: float = math.inf,
    outcomes: bool = True,
) -> Iterator[int]:
    """Follow each person for so many steps, and yield each step's number once `worlds` hold it.

    After `decisions` steps, a step ends at its states. Without `outcomes`, only the nodes that a
    policy may see get values.
    """
    for step, _, kept in follow_up(np.broadcast_to(lengths, len(worlds))):
        worlds.keep(kept)
        to_decision(worlds, layers, outcomes=outcomes)
        if step < decisions:
            from_decision(worlds, layers, outcomes=outcomes)
        yield step


def follow_up(lengths: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray | None]]:
    """Each step, who is followed, and which of the last step's people they are if not all."""
    people = np.arange(len(lengths))
    for step in range(lengths.max(initial=0)):
        kept = lengths[people] > step
        people = people[kept]
        yield step, people, None if kept.all() else kept


def at_baseline(worlds: Worlds, layers: Sequence[Layer]) -> None:
    """Give the nodes that never change their values. A filter does so anew as it learns."""
    _phase(worlds, layers, Phase.BASELINE)


def to_decision(worlds: Worlds, layers: Sequence[Layer], *, outcomes: bool = True) -> None:
    """The first half of a step: all that is known when the action is chosen."""
    worlds.tick()
    if worlds.step == 0:
        at_baseline(worlds, layers)
    if worlds.schema.clock.irregular:
        _phase(worlds, layers, Phase.ARRIVAL)
        worlds.factual[TIME, 0] = worlds.factual[TIME, 0] + worlds.get((ELAPSED, 0), 0)
    _phase(worlds, layers, Phase.STATE, outcomes)


def from_decision(worlds: Worlds, layers: Sequence[Layer], *, outcomes: bool = True) -> None:
    """The second half of a step: the action, and what follows it."""
    _phase(worlds, layers, Phase.ACTION)
    _phase(worlds, layers, Phase.OUTCOME, outcomes)


def _phase(worlds: Worlds, layers: Sequence[Layer], phase: Phase, outcomes: bool = True) -> None:
    """Give the nodes of one phase their values: in the factual world, and then in the others."""
    model = worlds.model
    pending: dict[Key, Message] = {}
    for name, node in model.nodes.items():
        if node.phase != phase or name in (TIME, STAGE) or (name in model.unseen and not outcomes):
            continue
        equation = model.equation(name, worlds.step)
        parents = equation.parents.values() if equation else ()
        if not all(key in worlds.factual or key in pending for key in parents):
            # After a study's last stage an equation may lack a parent, and its node is absent too.
            if not node.held:
                continue
            equation = None  # A layer may still give it a value.
        if equation and name in model.summaries:
            _summarise(worlds, equation)
        elif node.exists(worlds.step):
            pending[name, 0] = Message(node, equation)
        elif node.stands:
            # A policy is still shown the step, for its memory's sake.
            for layer in layers if node.held else ():
                layer.before(worlds, [Message(node, None)])
            for values in worlds.factual, worlds.others:
                if (name, 1) in values:
                    values[name, 0] = values[name, 1]
    messages = list(pending.values())
    if not messages:
        return

    for layer in layers:
        layer.before(worlds, messages)
    for message in messages:
        if message.equation and message.equation.joint:
            message.fellows = [pending[name, 0] for name in message.equation.joint]
            message.noise = message.fellows[-1].noise
            message.unshared = message.fellows[-1].unshared
    for message in messages:
        for layer in layers:
            layer.at(worlds, message)
        _in_factual_world(worlds, message)
    if not worlds.n_others:
        return

    if phase == Phase.STATE and worlds.draws.copula.differs_by_world:
        _recouple(worlds, messages)
    for key, message in pending.items():
        if message.equation and not message.node.held:
            _in_other_worlds(worlds, message, message.equation)
        if message.forced is not None:
            worlds.set_others(
                key, worlds.elsewhere(key).where(message.forced.isnan(), message.forced)
            )


def _summarise(worlds: Worlds, equation: Equation) -> None:
    """Move a summary of the past on. No layer sets one and it has no noise, so this is quick."""
    key = equation.node, 0
    value = equation.mechanism(**worlds.parents(equation))
    worlds.factual[key] = value if value.ndim else value.expand(1, 1, len(worlds))
    if worlds.differs(equation):
        worlds.set_others(key, equation.mechanism(**worlds.parents(equation, others=True)))


def _in_factual_world(worlds: Worlds, message: Message) -> None:
    """Set a node's factual value: the observed one, or else that of its fresh noise."""
    value = message.value
    equation = message.equation
    if equation:
        message.noise = message.noise.expand(-1, -1, len(worlds), equation.rule.width)
        if not message.observed:
            message.simulated = True
            drawn = _replay(worlds, message, equation, worlds.parents(equation), message.noise)
            value = drawn if value is None else drawn.where(value.isnan(), value)
    if value is not None:
        worlds.factual[message.node.name, 0] = value


def _abduct(worlds: Worlds, message: Message, equation: Equation) -> Tensor:
    """A node's factual noise, given what was observed of it. The work is done once, if at all."""
    fellows = message.fellows or [message]
    message = fellows[-1]
    equation = message.equation or equation
    seen = [fellow.value for fellow in fellows if fellow.value is not None]
    if seen and not message.abducted:
        value = worlds.factual[equation.node, 0]
        noise = equation.abduct(
            worlds.draws.parameters, worlds.parents(equation), value, message.noise
        )
        if message.simulated:
            blank = reduce(torch.logical_and, map(torch.isnan, seen))
            noise = message.noise.where(blank[..., None], noise)
        message.noise = noise
        message.abducted = True
    return message.noise


def _recouple(worlds: Worlds, messages: Sequence[Message]) -> None:
    """Shift the states' noises, so that each keeps its quantile given those before it.

    With L the Cholesky root of a world's copula, that is z_w = L_w L⁻¹ z for the factual noises z
    (Rosenblatt 1952). The states are taken in `worlds.order`.
    """
    named = {m.node.name: (m, m.equation) for m in messages if m.equation and not m.node.held}
    states = [name for name in worlds.order if name in named]
    others = ring(worlds.n_others, worlds.schema)[1:]
    changes = worlds.draws.copula.shifts(worlds.step, states, others)
    if not changes.any():
        return
    scores = [_abduct(worlds, *named[name]).double().numpy()[..., 0] for name in states]
    shape = max(changes.shape[2], *map(len, scores)), worlds.n_others, len(worlds)
    for k, j in np.argwhere(abs(changes).max((2, 3, 4)) > 1e-14):
        message, _ = named[states[k]]
        if message.shift is None:
            message.shift = torch.from_numpy(np.zeros(shape))
        add_by_group(scores[j], changes[k, j], worlds.group, message.shift.numpy())


def _in_other_worlds(worlds: Worlds, message: Message, equation: Equation) -> None:
    """Set a node's counterfactual values, unless nothing that it depends on differs."""
    shift = message.shift
    if shift is None and not worlds.differs(equation):
        return
    noise = _abduct(worlds, message, equation)
    if shift is not None:
        noise = noise.expand(*shift.shape, -1).clone()
        noise[..., 0] += shift
    if message.unshared:
        noise = message.unshared[0] * noise + message.unshared[1]
    parents = worlds.parents(equation, others=True)
    replayed = _replay(worlds, message, equation, parents, noise)
    # A value that should not change must not, or rounding could carry it across a threshold.
    key = equation.node, 0
    value = worlds.factual[key]
    same = (replayed - value).abs_() <= _ROUNDING * value.abs()
    unchanged: Any = True
    # Attributes are the smallest parents, and they usually settle it.
    for name in sorted(parents, key=lambda name: name not in worlds.model.worlds):
        if equation.parents[name] in worlds.others:
            unchanged = unchanged & (parents[name] == worlds.factual[equation.parents[name]])
            if not unchanged.any():
                break
    else:
        same |= unchanged if shift is None else unchanged & (shift == 0)
    worlds.set_others(key, value.where(same, replayed))


def _replay(
    worlds: Worlds, message: Message, equation: Equation, parents: Values, noise: Tensor
) -> Tensor:
    """f(parents, noise), checked to be finite, and kept plausible where it is simulated.

    A simulated value stays within its mechanism's limits, or no further out than the node just
    was. The counterfactuals of a recorded value are left alone, so that they keep its noise.
    """
    if not math.isfinite(noise.sum()):
        raise ModelError(
            f"The noise of {equation.name!r} is not finite for a recorded value. Look for a value "
            "outside its support or absurdly far in a tail, and in its mechanism for the log of a "
            "zero or a scale that can be negative."
        )
    values = equation.replay(worlds.draws.parameters, parents, noise)
    if not math.isfinite(values.sum()):
        raise ModelError(
            f"Replaying {equation.name!r} gave a value that is not finite. Its mechanism must work "
            "for every value that its parents can take in any world: look for the log of a zero, "
            "a scale that can be negative, or an exp that overflows."
        )
    limits = equation.mechanism.limits() if message.simulated else ()
    kept = values.clamp(*limits) if limits else values
    if kept is values or kept.equal(values):
        return values
    for name, parent in equation.parents.items():
        if parent == (equation.node, 1):
            last = parents[name]
            kept = values.clamp(last.clamp(max=limits[0]), last.clamp(min=limits[1]))
    kept = equation.settled(parents, kept)
    return kept if message.value is None else kept.where(message.value.isnan(), values)
