"""The one step and the one loop: abduction, action and prediction (Pearl 2009, section 7.1).

For a node Y = f(parents, U) that was recorded as y,

    u ~ p(U | f(real parents, U) = y),    Y in world w = f(parents in world w, u).

What was recorded, where noise comes from, what is set and who decides are all `Layer`s.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from causalrl.counterfactuals.worlds import Worlds
from causalrl.errors import ModelError
from causalrl.scm.equation import Equation, Values
from causalrl.scm.nodes import Node, Phase


@dataclass
class Message:
    """What the layers say of one node at one step. Tensors are (draw, slot, person, ...)."""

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
    messages = [
        Message(node, model.equation(name, step))
        for name, node in model.nodes.items()
        if node.phase == phase
        and node.exists(step)
        and (unseen or name not in model.unseen)
        and not (node.kind == "given" and phase == Phase.STATE)
    ]
    for layer in layers if messages else ():
        layer.before(worlds, messages)
    for message in messages:
        for layer in layers:
            layer.at(worlds, message)
        key = message.node.name, 0
        if message.equation is not None and needs_equation(message):
            _counterfactual(worlds, message, message.equation)
        elif message.value is not None:
            worlds.factual[key] = message.value
        if message.forced is not None:
            natural = worlds.others.get(key, worlds.factual[key])
            chosen = torch.where(message.forced.isnan(), natural, message.forced)
            worlds.others[key] = chosen.expand(-1, worlds.slots, -1)


def needs_equation(message: Message) -> bool:
    """A held node that was observed has its value in every world."""
    return not message.node.held or message.value is None or bool(message.value.isnan().any())


def _counterfactual(worlds: Worlds, message: Message, equation: Equation) -> None:
    """Where nothing was observed the noise is fresh, so simulation is a case of this too."""
    node, value, noise = message.node, message.value, message.noise
    parameters = worlds.draws.parameters
    if noise is None:
        noise = torch.zeros((), dtype=torch.float64).expand(1, 1, len(worlds), equation.rule.width)
    real = {name: worlds.factual[key] for name, key in equation.parents.items()}
    gaps = None if value is None else value.isnan()
    if value is None or gaps is None:
        value = _replayed(equation, parameters, real, noise)
    elif gaps.any():
        value = torch.where(gaps, _replayed(equation, parameters, real, noise), value)
    worlds.factual[node.name, 0] = value
    if node.held or not any(key in worlds.others for key in equation.parents.values()):
        return
    if gaps is not None:
        abducted = equation.abduct(parameters, real, value, noise)
        noise = torch.where(gaps[..., None], noise, abducted) if gaps.any() else abducted
    if message.unshared:
        noise = message.unshared[0] * noise + message.unshared[1]
    theirs = {
        name: worlds.own(key)
        if (name, node.name) in worlds.model.graph.permitted or key not in worlds.others
        else worlds.others[key]
        for name, key in equation.parents.items()
    }
    replayed = _replayed(equation, parameters, theirs, noise)
    if (same := _unchanged(worlds, real, theirs)) is not None:
        # Exactly, or rounding could carry a value across a policy's threshold.
        replayed = torch.where(same, value, replayed)
    worlds.others[node.name, 0] = replayed.expand(-1, worlds.slots, -1)


def _replayed(equation: Equation, parameters: Values, parents: Values, noise: Tensor) -> Tensor:
    if not noise.sum().isfinite():
        raise ModelError(
            f"The noise of {equation.name!r} is not finite for a recorded value. Look for a value "
            "outside its support or absurdly far in a tail, and in its mechanism for the log of a "
            "zero or a scale that can be negative."
        )
    values = equation.replay(parameters, parents, noise)
    if not values.sum().isfinite():
        raise ModelError(
            f"Replaying {equation.name!r} gave a value that is not finite. Its mechanism must work "
            "for every value that its parents can take in any world: look for the log of a zero, "
            "a scale that can be negative, or an exp that overflows."
        )
    return values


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
