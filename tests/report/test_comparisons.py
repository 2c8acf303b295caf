"""The printed summary, and the report's comparisons: what they say, and what they withhold."""

import re

import numpy as np
import pandas as pd
import pytest
from cohorts import above, fitted, load, table
from matplotlib.figure import Figure

import causalrl
from causalrl.evaluation.checks.remedies import longer_memory, remedy
from causalrl.report.comparisons import GroupTables

pytestmark = pytest.mark.filterwarnings("ignore::causalrl.CausalRLWarning")
HOSTILE = "<script>$\\x$"


def audit_of(cells):
    """The care's audit, given each group's counts of (action, outcome): 00, 01, 10 and 11."""
    rows = [
        (*group, cell // 2, cell % 2)
        for group, counts in cells.items()
        for cell in np.repeat(range(4), counts)
    ]
    attributes = ["race", "sex"][: len(next(iter(cells)))]
    frame = pd.DataFrame(rows, columns=[*attributes, "a", "y"])
    roles = {"sensitive": attributes, "states": [], "action": "a", "reward": "y"}
    data = causalrl.Trajectories.from_frame(frame, **roles)
    return causalrl.audit(causalrl.LoggedCare(), fitted(data), data, effort=0.05)


def shown(audit):
    return {name: set(figures) for name, _, figures in GroupTables(audit).metrics()}


def test_a_small_cell_withholds_its_group_s_errors_and_another_s():
    result = audit_of({("a",): [50, 40, 30, 60], ("b",): [20, 20, 2, 20], ("c",): [9, 9, 9, 9]})
    metrics = shown(result)
    assert metrics["b"] == metrics["c"] == {"selection rate", "impact ratio"}
    assert "false positive rate" in metrics["a"]
    assert "9.1%" not in result.to_html().partition('id="groups"')[2].partition("</table>")[0]


def test_a_small_selection_withholds_the_ratios_the_margins_and_the_gap():
    cells = dict.fromkeys([("a", "f"), ("a", "m"), ("b", "f")], [20] * 4)
    assert len(shown(audit_of(cells | {("b", "m"): [20] * 4}))) == 8
    result = audit_of(cells | {("b", "m"): [20, 20, 1, 2]})
    metrics = shown(result)
    assert len(metrics) == 4 and not metrics["b, m"]
    assert not any("impact ratio" in x for x in metrics.values())
    assert all("b, m" not in pair[:2] for pair in GroupTables(result).disparities())


def test_users_text_stays_text_and_a_trial_s_points_are_rounded():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "g": rng.choice([HOSTILE, "b"], 200),
            "arm": rng.choice([HOSTILE, "usual"], 200),
            HOSTILE: rng.exponential(4, 200).clip(max=6),
        }
    ).assign(died=lambda x: x[HOSTILE] < 6, age=range(200))
    roles = {"action": "arm", "end": HOSTILE, "terminal": "died", "covariates": "age"}
    data = causalrl.Trajectories.from_frame(frame, sensitive="g", states=[], **roles)
    posterior = fitted(data)
    among = f"g in ({HOSTILE!r}, 'b')"
    result = causalrl.audit(causalrl.LoggedCare(), posterior, data, among=among, effort=0.1)
    page = result.to_html()
    assert "<script" not in page and "Survival in each arm" in page and "Where the gap" in page
    axes = causalrl.plots.arms(result, ax=Figure().subplots())
    points = np.concatenate([x.get_ydata() for x in axes.lines if x.get_marker() == "o"])
    np.testing.assert_allclose(points, (points * 20).round() / 20)  # Five of about a hundred.

    among = "age > 4 and g == 'b' or age > 50"  # Of one group it leaves out only a few.
    assert 0 < (frame.g[:5] == "b").sum() < 5
    nearly_all = causalrl.audit(causalrl.LoggedCare(), posterior, data, among=among, effort=0.1)
    with pytest.raises(causalrl.DataError, match="leaves out fewer than 5"):
        nearly_all.to_html()


def test_the_page_says_whether_the_policy_reads_the_attribute(linear):
    audits = causalrl.audit(
        {"fair": linear.policy, "rule": above(0)}, linear.posterior, linear.data, effort=0.05
    )
    said = [re.search(r"The policy <b>(\w+)", x.to_html())[1] for x in audits.values()]
    assert said == ["reads", "does"]


def test_the_contents_link_only_to_sections_that_the_page_has(linear):
    page = causalrl.audit(
        above(0), linear.posterior, linear.data, among="group == 1", effort=0.05
    ).to_html()
    links = set(re.findall(r'<a href="#(\w+)"', page))
    assert "checks" in links and "groups" not in links
    assert links <= set(re.findall(r'id="(\w+)"', page))


def test_a_small_trial_prints_on_one_screen_and_keeps_the_rest():
    rng = np.random.default_rng(1)
    action = rng.integers(2, size=(110, 4))
    state, reward = rng.random((2, 110, 4)) < 0.4 + 0.2 * action
    data = load(table(rng.random(110) < 0.2, state=state, action=action, reward=reward))
    policies = causalrl.baselines(data) | {"care": causalrl.LoggedCare()}
    results = causalrl.audit(policies, fitted(data), data, tolerance=0.05, effort=0.05)
    lines = repr(results).splitlines()
    assert lines[0].lower().startswith(results["unaware"].verdict) and len(lines) <= 14
    assert not any(shortcut in repr(results) for shortcut in results.shortcuts)
    assert len(results.reasons + results.shortcuts) > sum(x.startswith("- ") for x in lines) > 0


def test_advice_does_not_suggest_what_the_model_does(linear):
    def model(**options):
        return fitted(linear.data.take(slice(60)), **options)._fit.draws.model

    default = model()
    plain = model(additive=True, history=False)
    assert "neural=['state']" in remedy(default, ["state"], "bend")
    assert "without additive=True" in remedy(plain, ["state"], "bend")
    assert "Let the mechanism of 'state' bend" in remedy(
        linear.truth._fit.draws.model, ["state"], "bend"
    )
    assert "history=True" in longer_memory(plain) and "history" not in longer_memory(default)
