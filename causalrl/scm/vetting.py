"""Trying a user's mechanism out, to refuse one that would give wrong numbers without failing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from causalrl.data import Column
from causalrl.errors import ModelError, listing
from causalrl.scm.equation import Equation, Values
from causalrl.scm.handlers import seeded, unvalidated
from causalrl.scm.noise import Deterministic

_ROWS = 9


@torch.no_grad()
def vet(equation: Equation, column: Column | None, sizes: Mapping[str, int]) -> None:
    """Run a mechanism and its noise rule on made-up rows.

    A latent trait has no `column`. `sizes` are the numbers of levels of the labelled parents.
    """
    name, rule = equation.name, equation.rule
    if column is None and not (
        equation.levels or (rule.exact and rule.ordered and rule.width == 1)
    ):
        raise ModelError(
            f"The latent trait {name!r} needs a continuous, Bernoulli or categorical distribution."
        )
    # Small whole numbers suit a parent that is a count, or that is used as an index.
    steps = (torch.arange(_ROWS) % 3 == 1).double()[None]
    parents = {p: steps * (sizes.get(p, 2) - 1) for p in equation.parents}
    noise = torch.linspace(-1, 1, _ROWS * rule.width, dtype=torch.float64).reshape(1, _ROWS, -1)
    with seeded(0), unvalidated():
        sites = equation.run(None, equation.example)[1].sites
        parameters = {site: value[None] for site, (_, value) in sites.items()}
        try:
            values = equation.replay(parameters, parents, noise)
            equation.log_density(parameters, parents, values)
            back = equation.abduct(parameters, parents, values, noise)
        except ModelError:
            raise
        except Exception as error:
            raise ModelError(
                f"The noise or the density of {name!r} cannot be computed "
                f"({type(error).__name__}: {error}). A transform needs an inverse, and a "
                "NoiseRule both `abduct` and `replay`."
            ) from error
        if values.shape != (1, _ROWS) or back.shape != noise.shape:
            raise ModelError(
                f"The NoiseRule of {name!r} must give a value for each row, and noise with one "
                f"more axis, of length {rule.width}."
            )
        _check_rows(equation, parameters, parents, noise)
        if column is not None and column.levels is not None:
            _check_labels(equation, column.levels, equation.replay(parameters, parents, 30 * noise))


def _check_rows(equation: Equation, parameters: Values, parents: Values, noise: Tensor) -> None:
    """Rows are batched in many ways, so a row's value must depend on that row alone."""
    for lift in (0, 0.5):  # The second keeps clear of zero, whose log would hide everything.
        rows = {p: x if p in equation.labelled else x.clamp(min=lift) for p, x in parents.items()}
        whole = equation.replay(parameters, rows, noise)[:, 2:4]
        part = equation.replay(parameters, {p: x[:, 2:4] for p, x in rows.items()}, noise[:, 2:4])
        if not torch.allclose(whole, part, 1e-4, 1e-6, equal_nan=True):
            raise ModelError(
                f"The mechanism of {equation.name!r} gives a row another distribution when the "
                "other rows change, or when it is run again. Use fixed numbers in place of a mean "
                "or a scale over rows, and draw random numbers with pyro.sample only."
            )


def _check_labels(equation: Equation, levels: Sequence[Any], extremes: Tensor) -> None:
    """A labelled column holds level numbers, so any other value would be misread."""
    if isinstance(equation.rule, Deterministic):
        return
    stray = equation.rule.exact or bool(((extremes < 0) | (extremes >= len(levels))).any())
    if stray or equation.levels not in (0, len(levels)):
        raise ModelError(
            f"{equation.node!r} has the {len(levels)} labels {listing(levels)}, so the mechanism "
            f"of {equation.name!r} must give level numbers from 0 to {len(levels) - 1}. Return a "
            "Bernoulli, Categorical or OrderedLogistic with that many levels."
        )
