"""Covariates that go with the group: refused, moved by it, or declared confounders."""

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from cohorts import fitted, load, table

import causalrl
from causalrl.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:The covariate")


def study(gain, world=None, people=600):
    """The covariate z is noise, less 1 in one group and plus 1 in the other."""
    rng = np.random.default_rng(0)
    group = np.arange(people) % 2 if world is None else np.full(people, world)
    z = rng.normal(size=(people, 1)) + 2 * group[:, None] - 1
    action, (state, luck) = rng.integers(2, size=(people, 3)), rng.normal(size=(2, people, 3))
    reward = action * gain(z, state) + luck / 2
    return table(group, z=z + 0 * state, state=state, action=action, reward=reward)


def by_z(z, state):
    return z + 0.3 * state


def changed(policy):
    one, other = (policy.action_probabilities(study(by_z, k))[1] for k in (0, 1))
    return (one - other).abs().mean()


@pytest.fixture(scope="module")
def data():
    return load(study(by_z), covariates="z")


@pytest.mark.parametrize("options", [{}, {"confidence": 0.9}, {"capacity": {1: 0.4}}])
def test_a_policy_that_rests_on_a_proxy_is_refused_with_both_fixes(data, options):
    with pytest.raises(causalrl.ModelError, match=r"confounders=\['z'\].*affected=\['z'\]"):
        causalrl.fqi(data, fitted(data), **options)


def test_so_is_one_that_treats_both_groups_as_often():
    data = load(study(lambda z, _: np.abs(z) - 1), covariates="z")
    with pytest.raises(causalrl.ModelError, match="rest on 'z'"):
        causalrl.fqi(data, fitted(data))


def test_so_is_one_on_two_covariates_that_tell_the_group_only_together():
    frame = study(by_z)
    p = 30 * np.random.default_rng(1).normal(size=600)[frame.id]
    data = load(frame.assign(p=p, q=p + frame.z), covariates=["p", "q"])
    with pytest.raises(causalrl.ModelError, match="rest on 'p', 'q'"):
        causalrl.fqi(data, fitted(data))


def test_a_linked_covariate_that_decisions_ignore_is_let_be():
    data = load(study(lambda _, state: 2 * state), covariates="z")
    assert changed(causalrl.fqi(data, fitted(data))) < 0.05


def test_a_covariate_that_the_group_moves_is_allowed_for(data):
    policy = causalrl.fqi(data, fitted(data, affected="z"))
    assert changed(policy) < 0.06
    assert policy.action_probabilities(data)[1].std() > 0.4
    assert changed(causalrl.decision_tree(policy, data)) < 0.06


def test_a_confounder_is_used_passes_and_is_named(data, tmp_path, recwarn):
    fitted(data, confounders="z").save(tmp_path / "fit.posterior")
    assert not recwarn.list
    posterior = causalrl.load(tmp_path / "fit.posterior")
    policy = causalrl.fqi(data, posterior)
    assert changed(policy) > 0.5  # People with another z are other people.
    result = causalrl.audit(policy, posterior, data, tolerance=0.1, effort=0.3)
    assert result.verdict == "pass"
    assert "declares 'z' a confounder" in repr(result)
    assert "<dt>Confounders</dt>" in result.to_html()


def test_a_site_that_tells_the_group_is_refused_until_it_is_declared():
    frame = study(by_z)
    frame = frame.assign(site=(frame.z // 1).clip(-3, 2).astype(int))
    frame = frame.assign(state=frame.state + frame.site).drop(columns="z")
    data = load(frame.assign(reward=frame.action * frame.state), cluster="site")
    with pytest.raises(causalrl.ModelError, match=r"confounders=\['site'\]"):
        causalrl.fqi(data, fitted(data))
    assert causalrl.fqi(data, fitted(data, confounders="site")).action_probabilities(data)[1].std()


def test_unordered_labels_are_a_proxy_too():
    frame = study(by_z)
    data = load(frame.assign(z=pd.cut(frame.z, 4, labels=[*"cadb"]).astype(str)), covariates="z")
    with pytest.raises(causalrl.ModelError, match="rest on 'z'"):
        causalrl.fqi(data, fitted(data))


@pytest.mark.parametrize("way", [1, -1], ids=["confounder", "affected"])
def test_what_is_declared_for_one_attribute_may_be_a_proxy_of_another(way):
    frame = study(by_z).assign(sex=lambda rows: rows.id // 2 % 2)
    data = load(frame, sensitive=["group", "sex"], covariates="z")

    def policy(attribute):
        graph = causalrl.SCM.default(data).graph
        graph.add_edge(*("z", attribute)[::way])
        scm = causalrl.SCM(graph, sensitive=["group", "sex"], action="action", reward="reward")
        return causalrl.fqi(data, scm.fit(data, draws=40))

    assert policy("group").action_probabilities(data)[1].std() > 0.3
    with pytest.raises(causalrl.ModelError, match="rest on 'z'"):
        policy("sex")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"confounders": "state"}, "'state', which is not a covariate"),
        ({"affected": ["zip"]}, "'zip', which is not a covariate"),
        ({"confounders": "z", "affected": "z"}, "Name it once"),
    ],
)
def test_a_wrong_declaration_is_refused(data, options, words):
    with pytest.raises(causalrl.ModelError, match=words):
        causalrl.SCM.default(data, **options)


def test_only_a_covariate_may_point_to_an_attribute(data):
    graph = nx.DiGraph([("state", "group"), ("state", "reward")])
    scm = causalrl.SCM(graph, sensitive="group", action="action", reward="reward")
    with pytest.raises(causalrl.ModelError, match="'state' points to a sensitive attribute"):
        scm.fit(data)


@pytest.mark.long
def test_the_command_takes_both_declarations(tmp_path, capsys):
    study(by_z, people=200).to_csv(path := tmp_path / "visits.csv", index=False)
    line = f"audit {path} --id id --time time --sensitive group --states state --covariates z"
    line += " --action action --reward reward --effort 0.1 --draws 40 --quiet"
    assert main(line.split()) == 2
    assert "--confounders and --affected" in capsys.readouterr().err
    assert main(f"{line} --confounders z --care-only".split()) == 0
    assert "declares 'z' a confounder" in capsys.readouterr().out
    assert main(f"{line} --affected z --care-only".split()) == 0
