"""Seeding a user's scikit-learn estimator, which would otherwise draw from NumPy's generator."""

from __future__ import annotations

import copy
import inspect
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import clone


def seeded_copy(estimator: Any, seed: int) -> Any:
    """An unfitted copy, in which every `random_state` that was left unset is `seed`.

    `get_params` does not reach those of splitters, of a search's candidates or of functions.
    """
    seen = set()

    def seeded(part: Any, name: Any = "") -> Any:
        """The part that goes by this name, changed in place if it can be."""
        if type(part) in (list, tuple):  # Perhaps a search's candidates for the name.
            return type(part)(seeded(item, name) for item in part)
        if str(name).endswith("random_state"):
            return seed if part is None else part
        if type(part) is dict:
            return {key: seeded(item, key) for key, item in part.items()}
        if inspect.isfunction(part) or isinstance(part, partial):
            with suppress(KeyError, ValueError):  # Few take a seed, as mutual_info_regression does.
                if inspect.signature(part).parameters["random_state"].default is None:
                    return partial(part, random_state=seed)
        elif isinstance(part, np.ndarray) and part.dtype == object:
            for place, item in np.ndenumerate(part):
                part[place] = seeded(item)
        elif not (inspect.isclass(part) or inspect.ismodule(part) or id(part) in seen):
            methods = "get_params", "get_n_splits", "split"
            if hasattr(part, "__dict__") and any(hasattr(part, method) for method in methods):
                seen.add(id(part))
                vars(part).update(seeded(dict(vars(part))))
        return part

    # A frozen estimator is its own clone.
    return seeded(copy.deepcopy(clone(estimator)))
