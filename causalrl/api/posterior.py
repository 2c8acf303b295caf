"""A fitted model."""

from __future__ import annotations

import html
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from causalrl._runtime.seeds import Stream, stream
from causalrl._runtime.torch_state import one_thread
from causalrl.constants.checks import MIN_TAIL_DRAWS
from causalrl.constants.work import MAX_POSTERIOR_DRAWS
from causalrl.data import Schema, Trajectories, limits
from causalrl.engine.layers import Decide
from causalrl.engine.simulation import simulate
from causalrl.errors import CausalRLError, DataError
from causalrl.evaluation.counterfactuals import counterfactuals
from causalrl.evaluation.labelled.forecasts import forecast
from causalrl.inference.behaviour import with_behaviour
from causalrl.inference.fit import Fit
from causalrl.model.admissible import check_deterministic, check_records
from causalrl.policies.behaviour import LoggedCare
from causalrl.policies.protocol import Policy, actions_of
from causalrl.policies.rules import ConstantPolicy
from causalrl.policies.runner import Follow, FollowEverywhere, PolicyRunner
from causalrl.qlearning.fair_table import cross_fitted, fair_table
from causalrl.report.export import to_arviz
from causalrl.storage import archive
from causalrl.storage.models import fit_to_dict


def require(value: Any, kind: type, name: str, hint: str) -> None:
    """Refuse an argument of the wrong type, with a `hint` on how to get the right one."""
    if not isinstance(value, kind):
        raise CausalRLError(
            f"{name} must be a {kind.__name__}, not a {type(value).__name__}. {hint}"
        )


def require_data(data: Any) -> None:
    require(data, Trajectories, "data", "Make one with causalrl.read or Trajectories.from_frame.")


def require_policy(policy: Any, name: str = "policy") -> None:
    require(policy, Policy, name, "Wrap a function in causalrl.Rule, or subclass causalrl.Policy.")


def require_draws(draws: Any) -> None:
    if not isinstance(draws, int | np.integer) or not 1 <= draws <= MAX_POSTERIOR_DRAWS:
        raise CausalRLError(f"draws must be a whole number from 1 to 100,000, not {draws!r}.")


def require_tails(fit: Fit, purpose: str) -> None:
    """Refuse a fit with too few draws for a `purpose` that rests on a tail probability."""
    if len(fit.draws) < MIN_TAIL_DRAWS and fit.method != "given":
        raise CausalRLError(
            f"{purpose} rests on a tail probability, which takes at least {MIN_TAIL_DRAWS} draws; "
            f"this posterior has {len(fit.draws)}. Fit with more."
        )


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """Draws of a model's parameters. It comes from `SCM.fit`, `from_samples`, `given` or `load`."""

    _fit: Fit
    _data: Trajectories | None = None
    _refit: Callable[[Trajectories], Fit] | None = None

    def __len__(self) -> int:
        return len(self._fit.draws)

    @property
    def schema(self) -> Schema:
        """The columns and levels that the model was fitted with."""
        return self._fit.draws.model.schema

    @property
    def parameters(self) -> dict[str, np.ndarray]:
        """Each site's draws, on the first axis. Correlated states add the site `copula`:
        (draw, first or later step, world, state, state), with the states as they were listed."""
        draws = self._fit.draws
        parameters = {site: values.numpy().copy() for site, values in draws.parameters.items()}
        correlations = draws.copula.among(self.schema.states)
        if np.triu(correlations, 1).any():
            parameters[draws.model.copula_site] = correlations.repeat(
                len(draws) // len(correlations), 0
            )
        return parameters

    @property
    def mechanisms(self) -> pd.DataFrame:
        """For each equation, the default's family and terms, or the user's function.

        Any summaries of the past that they read come last, in the family `history`.
        """
        model = self._fit.draws.model
        equations = *model.stated, *(model.equations[name] for name in model.summaries)
        rows = {e.name: (e.mechanism.family, e.form) for e in equations}
        return pd.DataFrame(rows.values(), pd.Index(rows, name="equation"), ["family", "form"])

    @property
    def diagnostics(self) -> pd.DataFrame:
        """For NUTS, each block's worst R-hat and effective sample size, and its divergences.
        A block that the default had to sample has them too.
        Otherwise its `mismatch` with a normal, which is fine up to 1.5, or for your own draws the
        `distance` of their centre from the mode, which is fine up to 2.5."""
        table = pd.DataFrame.from_dict(dict(self._fit.diagnostics), orient="index")
        return table.rename_axis("equations")

    @property
    def shortcuts(self) -> list[str]:
        """The work that the fit cut short. `fit(effort=)` lifts the limits."""
        return list(self._fit.shortcuts)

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
        many, or repeats them with fresh noise. Missing cells are imputed, latent nodes are
        inferred, and times outside a person's follow-up are blank. The coordinate `own_world` is
        each person's group.

        A DataArray in `do`, with any of those dims, sets a node by label, and NaN leaves it alone.
        Calls with the same data, `draws` and `seed` meet the same imputations and noise, so one
        call's result in another's `do` gives a nested counterfactual.
        """
        if draws is not None:
            require_draws(draws)
        if policy is not None:
            require_policy(policy)
            actions_of(self.schema)
        fit, data = accept(self, data)
        rng = stream(seed, Stream.COUNTERFACTUALS)
        acting = None if policy is None else partial(FollowEverywhere, policy, data, rng)
        chosen = np.linspace(0, len(self), draws or len(self), endpoint=False).astype(int)
        with one_thread():
            return counterfactuals(fit.draws.take(chosen), data, do or {}, acting, rng)

    def forecast(
        self,
        data: Trajectories,
        *,
        steps: int = 1,
        do: Mapping[str, Any] | None = None,
        policy: Policy | None = None,
        draws: int | None = None,
        seed: int = 0,
    ) -> xr.Dataset:
        """From every row, what follows, given only the rows up to it: (draw, id, time, ahead).

        One step `ahead` are the row's own action and outcomes, and the next row's states. The
        logged care chooses the actions, unless a `policy` does. `do` sets nodes, at every step
        ahead (`{"dose": "high"}`) or by a list (`{"dose": ["high", "low"]}`). `draws` keeps only so
        many, or repeats them with fresh noise. After an ending, all is blank.
        """
        if not isinstance(steps, int | np.integer) or not 1 <= steps <= limits.STEPS:
            raise CausalRLError(f"steps must be a whole number from 1 to {limits.STEPS:,}.")
        if draws is not None:
            require_draws(draws)
        if policy is not None:
            require_policy(policy)
            actions_of(self.schema)
        if not self.schema.has_time:
            raise CausalRLError("These data have one step, so there is nothing to forecast.")
        fit, data = accept(self, data)
        acting = None if isinstance(policy, LoggedCare) else policy
        chosen = np.linspace(0, len(self), draws or len(self), endpoint=False).astype(int)
        rng = stream(seed, Stream.FORECAST)
        with one_thread():
            return forecast(fit.draws.take(chosen), data, steps, do or {}, acting, rng)

    def fair_table(
        self, data: Trajectories, *, folds: int | None = None, seed: int = 0
    ) -> pd.DataFrame:
        """Fair states, the action and the fair reward, a row for each step, for any other learner.

        Where a value leaves its noise open, the worlds are one sample. With `folds`, the model is
        refitted that many times, and each person's rows come from a fit that left them out.
        """
        fit, data = accept(self, data)
        refit = self._refit
        with one_thread():
            if folds is None:
                table = fair_table(fit.frozen, data, seed)
            elif refit:
                table = cross_fitted(
                    lambda rest: with_behaviour(refit(rest), data).frozen, data, folds, seed
                )
            else:
                raise CausalRLError(
                    "Cross-fitting refits the model, so it needs a posterior straight from scm.fit."
                )
        return table.reset_index(drop=True)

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
        """New people in the real world and then, if `everywhere`, in each of the others."""
        like = population(self, data)
        rng = stream(seed, Stream.SIMULATION)
        draws = self._fit.posterior_mean
        if policy is not None:
            require_policy(policy)
        elif self.schema.action and not any(e.declared for e in draws.model.behaviour):
            policy = ConstantPolicy.even(self.schema)
        if draw is not None:
            if not 0 <= draw < len(self):
                raise CausalRLError(f"draw must be from 0 to {len(self) - 1}, not {draw}.")
            draws = self._fit.draws.take(np.array([draw]))
        if horizon is None:
            horizon = default_horizon(self, like)
        decide = Decide(rng) if policy is None else Follow(rng, PolicyRunner([policy]))
        with one_thread():
            return simulate(draws, decide, people, horizon, like, others=everywhere)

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
        """New people under a policy: by default the action's mechanism if you wrote one, as a
        benchmark has, and otherwise random actions.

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
        from its recorded parents. Both use `data`, or else the training data. Draws from
        `scm.prior` go in the groups `prior` and `prior_predictive`.
        """
        fit, data = (self._fit, self._data) if data is None else accept(self, data)
        with one_thread():
            return to_arviz(fit, data, likelihood=log_likelihood, predictive=predictive, seed=seed)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file for `causalrl.load`. It holds no one's records, and no code."""
        archive.write(fit_to_dict(self._fit), path)

    def __repr__(self) -> str:
        fit = self._fit
        count = sum(values[0].numel() for values in fit.draws.parameters.values())
        source = "your own sampler" if fit.method == "samples" else fit.method
        size = f"{len(self)} draws by {source} of {count} parameters"
        if fit.method == "given":
            size = "known parameters"
        warned = len(fit.problems) or "no"
        return f"<Posterior: {size}; {self.schema.worlds} worlds; {warned} warnings>"

    def _repr_html_(self) -> str:
        notes = "".join(
            f"<p>{html.escape(line)}</p>" for line in (repr(self)[1:-1], *self._fit.problems)
        )
        with pd.option_context("display.max_colwidth", None):
            return notes + self.mechanisms.to_html()


def fit_of(
    posterior: Posterior, name: str = "posterior", hint: str = "Get one from scm.fit(data)."
) -> Fit:
    """The fit inside a posterior. Anything else, passed as the argument `name`, is refused."""
    require(posterior, Posterior, name, hint)
    return posterior._fit


def population(posterior: Posterior, data: Trajectories | None = None) -> Trajectories | None:
    """Whom simulated people resemble: these data, or else those of the fit."""
    if data is None:
        return posterior._data
    require_data(data)
    return data.conform(posterior.schema)


def default_horizon(posterior: Posterior, like: Trajectories | None) -> int:
    """The steps to simulate: those of the data, within any that the design allows."""
    schema = posterior.schema
    usual = like.horizon if like else schema.horizon or (10 if schema.has_time else 1)
    return min(usual, schema.horizon or usual) if schema.finite else usual


def accept(
    posterior: Posterior,
    data: Trajectories,
    doses: Iterable[float] | None = None,
    margin: float | None = None,
) -> tuple[Fit, Trajectories]:
    """The fit, ready for these data, and the data in its levels, if it could have given them.
    Both get any candidate `doses` and `margin`."""
    fit = fit_of(posterior)
    model = fit.posterior_mean.model
    schema = model.schema
    require_data(data)
    if not len(data):
        raise DataError("These data have no people.")
    for role in ("sensitive", "terminal"):
        theirs = getattr(data.schema, role)
        ours = getattr(schema, role)
        made = {theirs, ours} <= {None, *schema.made, *data.schema.made}
        if theirs != ours and not made and not (role == "sensitive" and set(theirs) == set(ours)):
            raise DataError(
                f"These data have {role}={theirs!r}, but the model was fitted with {ours!r}. "
                "Read them with the same keywords, or fit again."
            )
    reward = model.nodes.get(str(data.schema.reward))
    final = data.schema.payoffs[:2] == (0, None) and not model.graph.reward_causes_ending
    staged = data.schema.reward in data.schema.stages or final
    if staged and reward and reward.always and not reward.fixed:
        raise DataError(
            f"In these data {reward.name!r} is not earned at every step, but in the model it is. "
            f"Fit the model to these data or, if its blanks or zeros are like any other reward, "
            f"read them with stages={{{reward.name!r}: 'all'}}."
        )
    data = data.conform(schema)
    with one_thread():
        check_records(model, data)
        check_deterministic(fit.posterior_mean, data)
        fit = with_behaviour(fit, data)
    if doses is None and margin is None:
        return fit, data
    schema = schema.with_doses(doses, margin)
    return fit.with_schema(schema), replace(data, schema=schema)
