"""The probabilities of actions: restricting them, drawing from them, and the behaviour policy's."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from causalrl.engine.dosing import behaviour_doses, behaviour_equation, behaviour_prescriptions
from causalrl.engine.prescriptions import to_table
from causalrl.engine.worlds import Worlds
from causalrl.model.nodes import Parent


def restricted(probabilities: np.ndarray, choices: np.ndarray) -> np.ndarray:
    """The same odds among the actions that are allowed, or even odds if none of them had any.

    Both arrays are (..., action).
    """
    kept = probabilities * choices
    kept = np.where(kept.sum(-1, keepdims=True) > 1e-9, kept, choices)
    return kept / kept.sum(-1, keepdims=True)


def sample_actions(probabilities: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """Level numbers, by inverse CDF. `uniform` broadcasts with the probabilities' leading axes."""
    reached = np.zeros(probabilities.shape[:-1])
    actions = reached * uniform  # Zeros, in the shape of both.
    for k in range(probabilities.shape[-1] - 1):
        reached += probabilities[..., k]
        actions += uniform >= reached
    return actions


def behaviour_actions(
    worlds: Worlds, uniform: np.ndarray, rng: np.random.Generator, *, others: bool
) -> np.ndarray:
    """The behaviour policy's actions, (draw, world, person), for uniform numbers that the worlds
    share."""
    if worlds.schema.dosed:
        return behaviour_doses(worlds, uniform, rng, others=others)
    return sample_actions(behaviour_probabilities(worlds, others=others), uniform)


def behaviour_probabilities(worlds: Worlds, *, others: bool) -> np.ndarray:
    """The behaviour policy's probabilities, in the factual world or in the others.

    They are those of the action's equation, among the actions that are allowed, mixed with the
    exceptions that the records show: (draw, world, person, action). A dose is spread over the
    candidates.
    """
    schema = worlds.schema
    if schema.dosed:
        return to_table(behaviour_prescriptions(worlds, others=others), schema.action_column.values)
    action = worlds.model.action
    shape = 1, worlds.n_others if others else 1, len(worlds)
    probabilities = np.ones((*shape, 1))
    if not action or action.space.levels == 1:
        return probabilities
    draws = worlds.draws
    equation = behaviour_equation(worlds)
    if equation:
        parents = worlds.parents(equation, others=others)
        probabilities = equation.probabilities(
            draws.parameters, parents, shape, action.space.levels
        ).numpy()
        if not schema.allowed:
            return probabilities
    # Where there is no decision, only the action that stands is allowed.
    choices = np.moveaxis(
        schema.choices(worlds.known(worlds.elsewhere if others else worlds.get)), 0, -1
    )
    probabilities = restricted(probabilities, choices)
    if draws.exceptions is None or not equation:
        return probabilities
    # Exceptions are by group, which is read from the attributes as the action's parents are.
    attributes = replace(equation, parents={name: Parent(name) for name in schema.sensitive})
    values = worlds.parents(attributes, others=others)
    group = schema.group_of({name: x.numpy() for name, x in values.items()})
    made = draws.exceptions[np.arange(len(draws))[:, None, None], group] * ~choices
    made /= made.sum(-1, keepdims=True).clip(min=1)
    return made + probabilities * (1 - made.sum(-1, keepdims=True))
