"""The generative program, interventions on the flat one, and the user's own draws."""

import re
import runpy
from pathlib import Path

import networkx as nx
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from cohorts import load
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoMultivariateNormal, init_to_median
from scipy import special

import causalrl
from causalrl import ModelError
from causalrl.evaluation.likelihood import log_likelihood

FILE = runpy.run_path(str(Path(__file__).parents[2] / "models/carry_over.py"))
SCM, TRUE = FILE["scm"], {site: torch.tensor(x).double() for site, x in FILE["parameters"].items()}
TRUTH = SCM.given(FILE["parameters"], levels=FILE["levels"])
KNOWN = poutine.condition(SCM.program, TRUE)


@pytest.fixture(autouse=True)
def own_pyro():
    """Pyro's own inference uses the global generator and parameter store."""
    with torch.random.fork_rng(), pyro.get_param_store().scope():
        torch.manual_seed(0)
        yield


@pytest.fixture(scope="module")
def data():
    return TRUTH.simulate(500, horizon=4)


def log_joint(program, *arguments, **options):
    return float(poutine.trace(program).get_trace(*arguments, **options).log_prob_sum())


def test_the_flat_likelihood_is_the_log_joint_of_the_program(data):
    frame = data.to_frame()
    roles = {"states": "pain", "action": "dose", "reward": "relief"}
    ragged = load(frame[frame.time <= frame.id % 5], **roles)
    for cohort in (data, ragged):
        flat = log_joint(poutine.condition(SCM.model, TRUE), cohort)
        assert log_joint(KNOWN, cohort, observe=True) == pytest.approx(flat)
    trace = poutine.trace(KNOWN).get_trace(ragged, observe=True)
    outcomes = trace.log_prob_sum(lambda name, _: name.startswith(("pain[", "relief[")))
    assert log_likelihood(TRUTH._fit.draws, ragged).sum() == pytest.approx(float(outcomes))


def test_the_two_programs_agree_for_default_mechanisms(linear):
    scm, data = causalrl.SCM.default(linear.data), linear.data
    values = {site: torch.tensor(x[0]) for site, x in linear.posterior.parameters.items()}
    trace = poutine.trace(poutine.condition(scm.program, values)).get_trace(data, observe=True)
    without_care = trace.log_prob_sum(lambda name, _: not name.startswith("action"))
    assert float(without_care) == pytest.approx(
        log_joint(poutine.condition(scm.model, values), data)
    )


def test_default_mechanisms_take_back_what_predictive_gave(linear):
    scm, data = causalrl.SCM.default(linear.data), linear.data
    draws = {site: torch.tensor(x[:4, None]) for site, x in linear.posterior.parameters.items()}
    first = Predictive(scm.program, draws)(data)["state[0]"]
    assert float(first.mean()) == pytest.approx(data.values["state"][:, 0].mean(), abs=0.15)
    with pytest.raises(ModelError, match="parallel=False"):
        Predictive(scm.program, draws, parallel=True)(data)


def test_an_intervention_reaches_every_descendant_and_no_ancestor(data):
    def under(settings):
        with poutine.seed(rng_seed=1):
            return poutine.do(KNOWN, {f"dose[{t}]": 1 for t in range(4)} | settings)(data)

    low, high = (under({"pain[1]": value}) for value in (0.0, 1.0))
    change = np.array([0, 1, 0.4, 0.46, 0.4 * 0.46 + 0.3 * 0.4])
    np.testing.assert_allclose(high["pain"] - low["pain"], np.tile(change, (500, 1)), atol=1e-9)
    np.testing.assert_allclose((high["relief"] - low["relief"])[0, :4], 0.7 * change[:4], atol=1e-9)
    assert (high["total"][:, :4] == torch.arange(1, 5)).all()
    one, other = (under({"group": level})["pain"][:, 0] for level in (0, 1))
    np.testing.assert_allclose(other - one, 0.8)
    reset = under({"total[1]": 0.0})["total"]
    assert (reset[:, :4] == torch.tensor([1, 0, 1, 2])).all()


def test_conditioning_scores_the_value_and_passes_it_on(data):
    held = poutine.condition(KNOWN, {"pain[0]": torch.full((500,), 2.0)})
    nodes = poutine.trace(held).get_trace(data).nodes
    assert nodes["pain[0]"]["is_observed"]
    np.testing.assert_allclose(nodes["dose[0]"]["fn"].probs, special.expit(1.2 - 0.6 * data.world))


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_draws_whole_histories_as_simulate_does(data, parallel):
    draws = {site: x.expand(20) for site, x in TRUE.items()}
    drawn = Predictive(SCM.program, draws, parallel=parallel)(data)
    simulated = TRUTH.simulate(10_000, horizon=4)
    for node in ("pain", "dose", "relief"):
        ours, theirs = drawn[f"{node}[3]"].numpy(), simulated.values[node][:, 3]
        assert ours.shape == (20, 500)
        np.testing.assert_allclose(
            [ours.mean(), ours.std()], [theirs.mean(), theirs.std()], atol=0.05
        )


def test_draws_made_side_by_side_each_follow_their_own_parameters(data):
    draws = {site: x.expand(3) for site, x in TRUE.items()}
    draws |= {"pain.carry": torch.tensor([0.0, 0.5, 1.0]), "pain.echo": torch.zeros(3)}
    raised = poutine.do(SCM.program, {"pain[1]": 100.0})
    drawn = Predictive(raised, draws, parallel=True)(data)
    np.testing.assert_allclose(drawn["pain[3]"].mean(1), [0, 25, 100], atol=1)
    assert torch.equal(drawn["total[1]"], drawn["dose[0]"] + drawn["dose[1]"])


@pytest.mark.parametrize("particles", [1, 4])
def test_a_guide_meets_the_same_bound_on_both_programs(data, particles):
    elbo = Trace_ELBO(particles, 1, vectorize_particles=particles > 1)

    def guide(data, observe):
        for site, value in TRUE.items():
            pyro.sample(site, dist.Delta(value))

    flat, stepwise = (elbo.loss(x, guide, data, observe=True) for x in (SCM.model, SCM.program))
    assert stepwise == pytest.approx(flat)


def test_a_missing_cell_is_a_latent_site_that_its_children_read(data):
    frame = data.to_frame()
    frame.loc[(frame.time == 1) & (frame.id < 100), "pain"] = np.nan
    holed = load(frame, states="pain", action="dose", reward="relief")
    filled = poutine.condition(
        KNOWN, {"pain[1]_unobserved": torch.tensor(data.values["pain"][:, 1])}
    )
    assert log_joint(filled, holed, observe=True) == pytest.approx(
        log_joint(KNOWN, data, observe=True)
    )


def test_the_program_stops_where_the_process_ends():
    scm = causalrl.SCM(
        nx.DiGraph([("g", "x"), ("a", "dead")]), sensitive="g", action="a", terminal="dead"
    )
    scm.mechanism(lambda g: dist.Normal(1.0 * g, 1.0), node="x")
    scm.mechanism(lambda: dist.Bernoulli(0.5), node="a")
    scm.mechanism(lambda a: dist.Bernoulli(0.1 + 0.4 * a), node="dead")
    data = scm.given(levels={"g": [0, 1], "a": [0, 1]}).simulate(3000, horizon=3)
    drawn = poutine.do(scm.program, {f"a[{t}]": 0 for t in range(3)})(data)
    np.testing.assert_allclose(
        drawn["x"].isfinite().double().mean(0), 0.9 ** np.arange(4), atol=0.03
    )


@pytest.mark.parametrize(
    "site", ["pain", "pain.initial", "dose", "group", "total", "pain_prev2", "pain[1]"]
)
def test_an_intervention_that_would_go_nowhere_is_refused(data, site):
    with pytest.raises(
        ModelError, match=rf"'{re.escape(site)}' would not reach its descendants.*scm\.program"
    ):
        poutine.do(SCM.model, {site: 1.0})(data, observe=False)
    if site not in ("group", "pain[1]"):
        with pytest.raises(ModelError, match=rf"no site '{site}'.*'pain\[0\]'"):
            poutine.do(SCM.program, {site: 1.0})(data)
    assert not poutine.runtime._PYRO_STACK


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"dose[0]": 0.9}, "level numbers, from 0 to 1"),
        ({"group": 2}, "level numbers, from 0 to 1"),
        ({"pain[0]": torch.tensor(np.nan)}, "a finite number"),
        ({"pain[0]": torch.zeros(3)}, "one for each person"),
        ({"dose[4]": 1}, "no site 'dose.4.'"),
        ({"total_prev[1]": 1.0}, "no site 'total_prev.1.'"),
    ],
)
def test_an_impossible_or_idle_intervention_on_the_program_is_refused(data, setting, message):
    with pytest.raises(ModelError, match=message):
        poutine.do(KNOWN, setting)(data)


@pytest.mark.parametrize("handler", [poutine.do, poutine.condition])
def test_the_program_refuses_a_value_that_a_binary_state_cannot_take(linear, handler):
    data = load(linear.frame.assign(state=(linear.frame.state > 0) * 1))
    with pytest.raises(causalrl.CausalRLError, match="'state' cannot be 7"):
        handler(causalrl.SCM.default(data).program, {"state[1]": torch.tensor(7.0)})(data)


def test_a_parameter_or_a_last_node_can_still_be_set_in_the_flat_program(data):
    forced = poutine.do(SCM.model, {"gaps": 0.001, "pain.noise": 0.01, "relief": 0.0})
    nodes = poutine.trace(forced).get_trace(data, observe=False).nodes
    assert float(nodes["pain"]["fn"].scale[0]) == pytest.approx(0.01)
    assert max(abs(nodes[f"{name}.gap"]["value"]) for name in ("pain", "relief")) < 0.01


@pytest.mark.long
def test_an_audit_from_the_users_own_guide_agrees_with_the_fit(data):
    guide = AutoMultivariateNormal(SCM.model, init_loc_fn=init_to_median, init_scale=0.03)
    svi = SVI(SCM.model, guide, pyro.optim.ClippedAdam({"lr": 0.04, "lrd": 0.995}), Trace_ELBO())
    for _ in range(800):
        svi.step(data)
    own = SCM.from_samples(Predictive(SCM.model, guide=guide, num_samples=100)(data), data)
    fit = SCM.fit(data, draws=100)
    policies = {
        "rule": causalrl.Rule(lambda now: (now.pain > 0.5) * 1),
        "fair": causalrl.fqi(data, own),
    }
    ours, theirs = (causalrl.audit(policies, x, data, effort=0.2) for x in (fit, own))
    for name in policies:
        assert theirs[name].unfairness.mean == pytest.approx(ours[name].unfairness.mean, abs=0.03)
        assert all(check.passed for check in theirs[name].checks if check.name == "inference")


def test_samples_from_nuts_and_from_a_fit_make_the_same_posterior(linear, tmp_path):
    scm, few = causalrl.SCM.default(linear.data), linear.data.take(slice(20))
    draws = {k: x for k, x in linear.posterior.parameters.items() if not k.startswith("action")}
    scm.from_samples(draws, linear.data).save(tmp_path / "own")
    own = causalrl.load(tmp_path / "own")
    assert own.counterfactuals(few).identical(linear.posterior.counterfactuals(few))
    assert own.parameters["action.location"].std(0).min() > 0

    scm = causalrl.SCM(nx.DiGraph([("g", "y")]), sensitive="g")
    scm.mechanism(lambda g: dist.Normal(pyro.sample("b", dist.Normal(0, 5)) * g, 1.0), node="y")
    data = scm.given({"y.b": 2.0}, levels={"g": [0, 1]}).simulate(50)
    sampler = MCMC(NUTS(scm.model), 40, 30, disable_progbar=True, disable_validation=None)
    sampler.run(data)
    gaps = scm.from_samples(sampler.get_samples(), data).counterfactuals(data)["y"].diff("world")
    np.testing.assert_allclose(gaps[:, 0, 0, 0], sampler.get_samples()["y.b"], rtol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gaps": None}, "lack the sites 'gaps'"),
        ({"gaps": torch.ones(4)}, "same number of draws"),
        ({"gaps": torch.ones(2, 5)}, "all chains together"),
        ({"gaps": -torch.ones(5)}, "lie outside"),
        ({"pain.gap": torch.full((5,), torch.nan)}, "not finite"),
    ],
)
def test_bad_samples_are_refused(data, change, message):
    samples = {site: x.expand(5) for site, x in TRUE.items()} | change
    with pytest.raises(ModelError, match=message):
        SCM.from_samples({site: x for site, x in samples.items() if x is not None}, data)


def test_draws_that_are_not_the_posterior_cannot_pass(data):
    with pytest.warns(causalrl.CausalRLWarning, match="posterior SDs from the mode"):
        own = SCM.from_samples(SCM.prior(data, draws=40).parameters, data)
    result = causalrl.audit(causalrl.Rule(lambda now: 1), own, data, tolerance=0.5, effort=0.05)
    assert "The check 'inference' failed" in " ".join(result.reasons)
