"""With very many parents, a shortlist of terms leads to the model that trying them all does."""

import numpy as np
import pytest
from cohorts import chain, load, table

import causalrl
from causalrl.mechanisms.selection import screening as shortlist

PLANTED = {
    "a curve": (lambda x, g, a: np.cos(1.5 * x[3]), "smooth(x3)"),
    "a product": (lambda x, g, a: 0.2 * x[5] * x[6], "product(x5, x6)"),
    "a slope by group": (lambda x, g, a: 0.15 * x[7] * (2 * g - 1), "linear(x7) x group"),
    "a slope by action": (lambda x, g, a: 0.15 * x[8] * (2 * a - 1), "linear(x8) x action"),
    "a spread": (lambda x, g, a: 0, "bounded(x9)"),
    "a memory": (lambda x, g, a: 0.3 * np.pad(x[2, :, :-1], ((0, 0), (1, 0))), "last(x2)"),
}


@pytest.fixture(scope="module")
def fits():
    rng = np.random.default_rng(0)
    group, action = rng.integers(2, size=400), rng.integers(2, size=(400, 5))
    shocks = rng.normal(size=(18, 400, 5)) + 0.5 * rng.normal(size=(400, 5))
    x = np.stack([chain(one, 0.3) for one in shocks])
    reward = sum(effect(x, group[:, None], action) for effect, _ in PLANTED.values())
    reward = reward + np.exp(0.2 * x[9]) * rng.normal(size=action.shape)
    states = {f"x{k}": one for k, one in enumerate(x)}
    data = load(table(group, **states, action=action, reward=reward), states=list(states))
    found = [causalrl.SCM.default(data).fit(data, draws=10)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shortlist, "MAX_UNSCREENED_PARENTS", 100)
        found.append(causalrl.SCM.default(data).fit(data, draws=10))
    return found


@pytest.mark.parametrize("kind", PLANTED)
def test_each_kind_of_term_is_still_found(fits, kind):
    for posterior in fits:
        assert PLANTED[kind][1] in posterior.mechanisms.loc["reward", "form"]


def test_the_shortlist_is_reported_and_loses_next_to_nothing(fits):
    said = [any("so many parents" in words for words in fit.shortcuts) for fit in fits]
    assert said == [True, False]
    quick, full = (
        {
            (name, term)
            for name, form in fit.mechanisms["form"].items()
            for term in form.replace(";", " +").split(" + ")
        }
        for fit in fits
    )
    assert len(quick ^ full) <= 0.005 * len(full)
