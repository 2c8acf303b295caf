"""Seeding a user's scikit-learn estimator, which would otherwise draw from NumPy's generator."""

from __future__ import annotations

import copy
import inspect
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import clone


def seeded_copy(estimator: Any, seed: int) -> Any:
    """An unfitted copy, in which every `random_state` that was left unset is `seed`.

    `get_params` does not reach those of splitters, of a search's candidates or of functions.
    """
    # A frozen estimator is its own clone.
    return _seeded(copy.deepcopy(clone(estimator)), seed, set())


def _seeded(part: Any, seed: int, seen: set[int]) -> Any:
    """The part, changed in place if it can be."""
    if type(part) in (list, tuple):
        return type(part)(_seeded(x, seed, seen) for x in part)
    if type(part) is dict:
        return {name: _setting(name, x, seed, seen) for name, x in part.items()}
    if inspect.isfunction(part) or isinstance(part, partial):
        return partial(part, random_state=seed) if _takes_a_seed(part) else part
    if isinstance(part, np.ndarray) and part.dtype == object:
        for place, x in np.ndenumerate(part):
            part[place] = _seeded(x, seed, seen)
    known = any(hasattr(part, name) for name in ("get_params", "get_n_splits", "split"))
    if known and not inspect.isclass(part) and not inspect.ismodule(part) and id(part) not in seen:
        seen.add(id(part))
        for name, value in list(getattr(part, "__dict__", {}).items()):
            vars(part)[name] = _setting(name, value, seed, seen)
    return part


def _setting(name: Any, value: Any, seed: int, seen: set[int]) -> Any:
    if str(name).endswith("random_state"):
        if isinstance(value, list):  # A search's candidates.
            return [seed if x is None else x for x in value]
        return seed if value is None else value
    return _seeded(value, seed, seen)


def _takes_a_seed(function: Any) -> bool:
    """Whether it has an unset `random_state`, as `mutual_info_regression` has."""
    try:
        return inspect.signature(function).parameters["random_state"].default is None
    except (KeyError, ValueError):
        return False
