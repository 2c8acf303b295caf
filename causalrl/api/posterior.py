"""A fitted model."""

from __future__ import annotations

import html
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from causalrl import archive
from causalrl.api import worlds
from causalrl.data import Schema, Trajectories
from causalrl.errors import CausalRLError, DataError
from causalrl.inference import export
from causalrl.inference.fit import Fit
from causalrl.inference.storage import centre_to_dict, draws_to_dict
from causalrl.parallel import one_thread
from causalrl.policies.base import Lottery, Policy
from causalrl.scm.default.mechanism import Default
from causalrl.scm.panel import Panel
from causalrl.scm.support import check_deterministic, check_support
from causalrl.seeds import stream
from causalrl.simulation import cohort

_FEWEST_DRAWS = 40


def require(value: Any, kind: type, name: str, hint: str) -> None:
    if not isinstance(value, kind):
        raise CausalRLError(
            f"{name} must be a {kind.__name__}, not a {type(value).__name__}. {hint}"
        )


def require_data(data: Any) -> None:
    require(data, Trajectories, "data", "Make one with causalrl.read or Trajectories.from_frame.")


def require_draws(draws: Any) -> None:
    if not isinstance(draws, int | np.integer) or not 1 <= draws <= 100_000:
        raise CausalRLError(f"draws must be a whole number from 1 to 100,000, not {draws!r}.")


def require_tails(posterior: Posterior, purpose: str) -> None:
    if len(posterior) < _FEWEST_DRAWS and posterior._fit.method != "given":
        raise CausalRLError(
            f"{purpose} rests on a tail probability, which takes at least {_FEWEST_DRAWS} draws; "
            f"this posterior has {len(posterior)}. Fit with more."
        )


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """Draws of a model's parameters. It comes from `SCM.fit`, `SCM.given` or `load`."""

    _fit: Fit
    _data: Trajectories | None = None
    _refit: Callable[[Trajectories], Posterior] | None = None
    _care: Policy | None = None

    def __len__(self) -> int:
        return len(self._fit.draws)

    @property
    def schema(self) -> Schema:
        """The columns and levels that the model was fitted with."""
        return self._fit.draws.model.schema

    @property
    def parameters(self) -> dict[str, np.ndarray]:
        """Each site's draws, on the first axis."""
        return {site: values.numpy().copy() for site, values in self._fit.draws.parameters.items()}

    @property
    def mechanisms(self) -> pd.DataFrame:
        """For each equation, the default's family and terms, or the user's function."""
        rows = {
            name: (e.function.family.name, e.function.describe())
            if isinstance(e.function, Default)
            else ("own", f"{getattr(e.function, '__name__', 'function')}({', '.join(e.parents)})")
            for name, e in self._fit.draws.model.equations.items()
        }
        return pd.DataFrame(rows.values(), pd.Index(rows, name="equation"), ["family", "form"])

    @property
    def diagnostics(self) -> pd.DataFrame:
        """For NUTS, each block's worst R-hat and effective sample size, and its divergences.
        Otherwise its `mismatch` with a normal, which is fine up to 1.5."""
        return pd.DataFrame.from_dict(dict(self._fit.diagnostics), orient="index").rename_axis(
            "equations"
        )

    def _accept(self, data: Trajectories) -> Trajectories:
        """The data in this model's levels, if the model could have given them."""
        require_data(data)
        if not len(data):
            raise DataError("These data have no people.")
        for role in ("sensitive", "terminal"):
            theirs, ours = getattr(data.schema, role), getattr(self.schema, role)
            if theirs != ours and not (role == "sensitive" and set(theirs) == set(ours)):
                raise DataError(
                    f"These data have {role}={theirs!r}, but the model was fitted with {ours!r}. "
                    "Read them with the same keywords, or fit again."
                )
        data, model = data.conform(self.schema), self._fit.draws.model
        check_support(model, data)
        check_deterministic(self._fit.centre, Panel.of(model, data))
        return data

    def counterfactuals(
        self,
        data: Trajectories,
        *,
        do: Mapping[str, Any] | None = None,
        policy: Policy | None = None,
        draws: int | None = None,
        seed: int = 0,
    ) -> xr.Dataset:
        """Each person's states and rewards in every world, with dims (draw, world, id, time).

        Actions stay as recorded, unless a `policy` chooses them in each world. `do` sets nodes,
        at all times (`{"dose": "high"}`) or at some (`{"pain": {3: 0.0}}`). `draws` keeps only so
        many, or repeats them with fresh noise. Missing cells are imputed, latent traits are
        inferred, and times outside a person's follow-up are blank. The coordinate `own_world` is
        each person's group.
        """
        if draws is not None:
            require_draws(draws)
        if policy is not None:
            require(policy, Policy, "policy", "Wrap a function in causalrl.Rule.")
        chosen = np.linspace(0, len(self), draws or len(self), endpoint=False).astype(int)
        with one_thread():
            return worlds.counterfactuals(
                self._fit.draws.take(chosen), self._accept(data), do or {}, policy, seed
            )

    def fair_table(
        self, data: Trajectories, *, folds: int | None = None, seed: int = 0
    ) -> pd.DataFrame:
        """Fair states, the action and the fair reward, a row for each step, for any other learner.

        Where a value leaves its noise open, the worlds are one sample. With `folds`, the model is
        refitted that many times, and each person's rows come from a fit that left them out.
        """
        data, rng = self._accept(data), stream(seed, 10)
        if folds is None:
            with one_thread():
                return worlds.fair_table(self._fit.frozen, data, seed).reset_index(drop=True)
        sizes = np.bincount(data.world)
        if self._refit is None:
            raise CausalRLError(
                "Cross-fitting refits the model, so it needs a posterior straight from scm.fit."
            )
        if not 2 <= folds <= len(data) or 1 in sizes:
            raise CausalRLError(
                "Cross-fitting needs from 2 folds to one per person, and two people in each group."
            )
        fold, parts = np.empty(len(data), int), []
        fold[np.lexsort((rng.random(len(data)), data.world))] = np.arange(len(data)) % folds
        for k in range(folds):
            frozen, own = self._refit(data.take(fold != k))._fit.frozen, np.flatnonzero(fold == k)
            with one_thread():
                parts.append(
                    worlds.fair_table(frozen, data.take(own), seed + k).rename(
                        own.__getitem__, level=0
                    )
                )
        return pd.concat(parts, join="inner").sort_index().reset_index(drop=True)

    def _simulate(
        self,
        people: int | Sequence[Any],
        policy: Policy | None,
        horizon: int | None,
        draw: int | None,
        data: Trajectories | None,
        seed: int,
        everywhere: bool,
    ) -> list[Trajectories]:
        like = self._data if data is None else data.conform(self.schema)
        if draw is not None and not 0 <= draw < len(self):
            raise CausalRLError(f"draw must be from 0 to {len(self) - 1}, not {draw}.")
        if self.schema.action:
            policy = policy or self._care or Lottery.even(self.schema)
        if horizon is None:
            horizon = like.horizon if like else 10 if self.schema.has_time else 1
        one = self._fit.centre if draw is None else self._fit.draws.take(np.array([draw]))
        with one_thread():
            return cohort.simulate(
                one,
                policy,
                people,
                horizon,
                like,
                stream(seed, 11),
                worlds=everywhere,
            )

    def simulate(
        self,
        people: int | Sequence[Any],
        policy: Policy | None = None,
        *,
        horizon: int | None = None,
        draw: int | None = None,
        data: Trajectories | None = None,
        seed: int = 0,
    ) -> Trajectories:
        """New people under a policy: by default random actions, or a benchmark's logged care.

        `people` is how many, or a list of each one's group.
        The parameters are the posterior's centre, or those of one `draw`. Covariates, times of
        entry and the default horizon come from `data`, or else from the training data.
        """
        return self._simulate(people, policy, horizon, draw, data, seed, False)[0]

    def simulate_worlds(
        self,
        people: int | Sequence[Any],
        policy: Policy | None = None,
        *,
        horizon: int | None = None,
        draw: int | None = None,
        data: Trajectories | None = None,
        seed: int = 0,
    ) -> tuple[Trajectories, dict[Any, Trajectories]]:
        """What `simulate` gives, and the same people, noise and actions in each world."""
        real, *others = self._simulate(people, policy, horizon, draw, data, seed, True)
        return real, dict(zip(self.schema.world_names, others, strict=True))

    def to_arviz(
        self,
        *,
        log_likelihood: bool = False,
        predictive: bool = False,
        data: Trajectories | None = None,
        seed: int = 0,
    ) -> Any:
        """The draws and observed data for ArviZ: `InferenceData`, or a `DataTree` from ArviZ 1.

        `log_likelihood` adds one for each person, and `predictive` adds each node drawn afresh
        from its recorded parents. Both use `data`, or else the training data.
        """
        data = self._data if data is None else self._accept(data)
        with one_thread():
            return export.to_arviz(
                self._fit, data, likelihood=log_likelihood, predictive=predictive, seed=seed
            )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `causalrl.load`. It holds no one's records, and no code."""
        fit = self._fit
        apart = ("draws", "centre", "shrunk")
        about = {f.name: getattr(fit, f.name) for f in fields(fit) if f.name not in apart}
        parts = {
            "centre": centre_to_dict(fit.centre),
            "draws": draws_to_dict(fit.draws),
            "frozen": draws_to_dict(fit.frozen),
            "fit": about,
        }
        archive.write({"kind": "posterior", **parts}, path)

    def __repr__(self) -> str:
        fit = self._fit
        count = sum(values[0].numel() for values in fit.draws.parameters.values())
        size = (
            "known parameters"
            if fit.method == "given"
            else f"{len(self)} draws by {fit.method} of {count} parameters"
        )
        return (
            f"<Posterior: {size}; {self.schema.worlds} worlds; {len(fit.problems) or 'no'} "
            "warnings>"
        )

    def _repr_html_(self) -> str:
        notes = "".join(
            f"<p>{html.escape(line)}</p>" for line in (repr(self)[1:-1], *self._fit.problems)
        )
        with pd.option_context("display.max_colwidth", None):
            return notes + self.mechanisms.to_html()
