"""Random numbers, drawn from the caller's seed and never from a global generator."""

from enum import IntEnum

import numpy as np

from causalrl.errors import CausalRLError


class Stream(IntEnum):
    """The purposes that have a random stream of their own. Changing a number changes results."""

    FIT = 1
    RECORDED_HISTORIES = 2
    DONORS = 3
    ROLLOUTS = 4
    CHECKED_PEOPLE = 5
    MODEL_CHECKS = 6
    OFF_POLICY = 7
    COUNTERFACTUALS = 8
    FAIR_TABLE = 9
    FOLDS = 10
    SIMULATION = 11
    FAIR_STATES = 12
    STORY = 13
    BLANKS_CHECK = 14
    BEHAVIOUR_FIT = 15
    ADVANTAGES = 16
    CAPACITY = 17
    COMPLETION = 17  # One is for training and the other for audits, so they never meet.
    POLICY_SEARCH = 18
    Q_POSTERIOR = 19
    UNFAMILIAR_STATES = 20
    POPULATION = 22
    BLANKS = 23
    EXCEPTIONS = 24
    FLOOR_HALVES = 29
    OPTIMISM_PEOPLE = 30
    OPTIMISM_NOISE = 31
    OPTIMISM_IMPUTATION = 32
    GROUP_RECORDS = 33
    OPTIMISM_SPLITS = 34
    PROXIES = 35
    IMPROVEMENT = 36
    FORECAST = 37
    GROUP_METRICS = 38
    DISPARITY = 39
    KAPLAN_MEIER = 40
    MISRECORDING = 41


def stream(seed: int, *purpose: int) -> np.random.Generator:
    """A generator for one purpose, independent of those that the same seed gives for others."""
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise CausalRLError(f"A seed is a whole number from 0 up, not {seed!r}.")
    return np.random.default_rng([seed, *purpose])
