"""The plots draw an audit's own numbers, and the page is safe, ordered and repeatable."""

import re
from dataclasses import replace
from html.parser import HTMLParser
from itertools import combinations

import matplotlib
import networkx as nx
import numpy as np
import pandas as pd
import pytest
from cohorts import load
from matplotlib import pyplot
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text

import causalrl
from causalrl.evaluation.checks.check import Check
from causalrl.report import plots, svg, words
from causalrl.report.plots import cohort
from causalrl.report.plots.layout import layout

GROUPS = ["$x_1$", "<script>", "_hidden"]
STATE, ACTIONS = "$\\bad{$", ["$y_2$", "_no"]
SUBJECT = '_rule "$1$"'


@pytest.fixture(scope="module")
def posterior():
    rng, people, steps = np.random.default_rng(0), 90, 3
    group = np.repeat(np.arange(people) % 3, steps)
    state, action = group / 2 + rng.normal(size=len(group)), rng.integers(2, size=len(group))
    frame = pd.DataFrame(
        {
            "id": np.repeat([f"<i>{k}</i>" for k in range(people)], steps),
            "time": np.tile(range(steps), people),
            "group": np.array(GROUPS)[group],
            STATE: state,
            "action": np.array(ACTIONS)[action],
            "reward": state * action + rng.normal(size=len(group)),
        }
    )
    data = causalrl.Trajectories.from_frame(
        frame,
        id="id",
        time="time",
        sensitive=["group"],
        states=[STATE],
        action="action",
        reward="reward",
    )
    return causalrl.SCM.default(data, additive=True).fit(data, draws=40, progress=False)


@pytest.fixture(scope="module")
def audits(posterior):
    rules = {
        SUBJECT: causalrl.Rule(lambda now: np.where(now[STATE] > 0.5, "_no", "$y_2$")),
        "always": causalrl.Rule(lambda now: np.full(len(now), "_no")),
    }
    return causalrl.audit(
        rules, posterior, posterior._data, tolerance=0.05, effort=0.1, progress=False
    )


@pytest.fixture(scope="module")
def audit(audits):
    return audits[SUBJECT]


@pytest.fixture(scope="module")
def analyses(audit, posterior):
    return [
        audit.noise_sensitivity([0.1]),
        audit.confounding_sensitivity([1.5, 3]),
        audit.model_sensitivity({"_rival $m$": posterior}),
    ]


class Page(HTMLParser):
    """A page's elements, its prose, and the text of its plots."""

    def __init__(self, html):
        super().__init__()
        self.html, self.elements, self.prose, self.plotted, self.tag = html, [], "", [], None
        self.feed(html)
        self.prose = " ".join(self.prose.split())

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))
        self.tag = tag

    def handle_data(self, data):
        if self.tag == "text":
            self.plotted.append(data)
        elif self.tag != "style":
            self.prose += data


@pytest.fixture(scope="module")
def page(audits, analyses):
    return Page(audits.to_html(sensitivity=analyses))


@pytest.fixture
def read(monkeypatch):
    """The prose of an audit's page, without the cost of its plots."""
    monkeypatch.setattr(svg, "inline", lambda *_: "")
    return lambda audit, **options: Page(audit.to_html(**options)).prose


@pytest.fixture
def ax():
    return FigureCanvasAgg(Figure(layout="constrained")).figure.add_subplot()


def with_context(audit, **changes):
    return replace(audit, context=replace(audit.context, **changes))


def bars(ax, k=0):
    return np.array(ax.collections[k].get_segments())[..., 0]


@pytest.mark.parametrize(
    ("plot", "table"),
    [
        (plots.by_pair, lambda audit: audit.by_pair.sort_values("mean", ascending=False)),
        (plots.value_by_group, lambda audit: audit.value_by_group),
        (plots.policies, lambda audit: audit.table()["unfairness"]),
    ],
)
def test_points_and_bars_are_the_audits(plot, table, audit, ax):
    assert plot(audit, ax=ax) is ax
    np.testing.assert_allclose(ax.lines[0].get_xdata(), table(audit)["mean"])
    np.testing.assert_allclose(bars(ax), table(audit)[["lower", "upper"]])


def test_policies_show_the_tolerance_and_flag_a_constant(audits, ax):
    plots.policies(audits, ax=ax)
    deployed = audits.table()["deployed_unfairness"]
    np.testing.assert_allclose(bars(ax, 1), deployed[["lower", "upper"]])
    assert list(ax.lines[-1].get_xdata()) == [0.05, 0.05]
    assert [text.get_text() for text in ax.get_yticklabels()] == [SUBJECT, "always (constant)"]


@pytest.mark.parametrize(
    ("plot", "table"), [(plots.by_action, "by_action"), (plots.values, "values")]
)
def test_each_row_holds_its_own_mean(plot, table, audit, ax):
    plot(audit, ax=ax)
    points = [xy for line in ax.lines if line.get_linestyle() == "None" for xy in line.get_xydata()]
    means = [x for x, _ in sorted(points, key=lambda xy: xy[1])]
    np.testing.assert_allclose(means, getattr(audit, table)["mean"])


def test_many_pairs_are_cut_to_the_worst_and_say_so(audit, ax):
    plots.by_pair(audit, most=1, ax=ax)
    assert list(ax.lines[0].get_xdata()) == [audit.by_pair["mean"].max()]
    assert "1 largest of 3" in ax.get_xlabel()


@pytest.mark.parametrize("steps", [1, 1000])
def test_steps_of_any_number(steps, audit, ax):
    draws = np.random.default_rng(0).random((20, steps))
    plots.by_step(replace(audit, _logged=replace(audit._logged, steps=draws)), ax=ax)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), draws.mean(0))
    assert len(ax.get_xticks()) < 12 and (ax.get_xticks() % 1 == 0).all()


def test_everyone_is_in_the_histogram(audit, ax):
    assert sum(bar.get_height() for bar in plots.by_person(audit, ax=ax).patches) == 90


def test_a_story_starts_with_the_most_affected_persons_real_history(audit, ax):
    table = audit.story(audit.by_person.index[0])
    plots.story(audit, state=STATE, ax=ax)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), table[table.factual][STATE])
    ax.clear()
    tops, _, bottoms = plots.story(audit, ax=ax).patches[0].get_data()
    np.testing.assert_allclose((bottoms - tops) / 0.8, table[table.factual]["p($y_2$)"], atol=1e-9)


def test_predictions_are_the_checks(audit, ax):
    plots.predictions(audit, "reward", group="_hidden", ax=ax)
    rows = audit.predictions.query("node == 'reward' and group == '_hidden'")
    np.testing.assert_allclose([x.get_ydata() for x in ax.lines], rows[["predicted", "observed"]].T)


def test_residuals_are_the_checks_in_standard_errors(audit, ax):
    plots.residuals(audit, "reward", ax=ax)
    rows = audit.predictions.query("node == 'reward' and group == '_hidden'")
    gaps = (rows["observed"] - rows["predicted"]) / rows["error"]
    np.testing.assert_allclose(ax.lines[-1].get_ydata(), gaps)


def test_sensitivity_of_each_kind(analyses, ax):
    for analysis, column, axis in zip(analyses, ("mean", "lowest", "mean"), (1, 1, 0), strict=True):
        ax.clear()
        drawn = plots.sensitivity(analysis, ax=ax).lines[0].get_xydata()[:, axis]
        np.testing.assert_allclose(drawn, analysis.table[column])


def test_frontier_labels_stay_apart_where_points_coincide(audits, ax):
    many = {f"policy {k}": audits[SUBJECT if k % 4 else "always"] for k in range(14)}
    plots.frontier(many, ax=ax).figure.canvas.draw()
    expected = [(one.unfairness.mean, one.value.mean) for one in many.values()]
    np.testing.assert_allclose(ax.lines[0].get_xydata(), expected)
    assert all(text.xy == expected[int(text.get_text().split()[1])] for text in ax.texts)
    boxes = [Text.get_window_extent(text) for text in ax.texts]
    assert len(boxes) == 14 and not any(a.overlaps(b) for a, b in combinations(boxes, 2))


def test_the_dag_shows_every_node_edge_and_special_role(ax):
    edges = [("race", "$x$"), ("skill", "$x$"), ("$x$", "_y"), ("race", "_y"), ("dose", "_y")]
    roles = {"sensitive": "race", "action": "dose", "reward": "_y", "latent": "skill"}
    scm = causalrl.SCM(nx.DiGraph(edges), permitted=[("race", "$x$")], **roles)
    assert plots.dag(scm, ax=ax) is ax
    across = {text.get_text(): text.get_position()[0] for text in ax.texts}
    assert all(across[cause] < across[effect] for cause, effect in edges)
    assert len(ax.patches) == len(across) + len(edges)
    assert {"latent", "permitted edge"} <= {t.get_text() for t in ax.get_legend().get_texts()}


@pytest.mark.parametrize("seed", range(5))
def test_no_edge_passes_through_a_node(seed):
    pairs = nx.gnp_random_graph(12, 0.3, seed).edges
    places, routes = layout(nx.DiGraph((f"n{min(e)}", f"n{max(e)}") for e in pairs), str)
    assert len(set(places.values())) == len(places)
    for stops in routes.values():
        assert (np.diff([column for column, _ in stops]) == 1).all()
        for column, y in stops[1:-1]:
            assert all(abs(y - other) > 0.5 for k, other in places.values() if k == column)


def test_mistakes_are_refused_with_the_choices(audit, ax):
    with pytest.raises(causalrl.CausalRLError, match=r"'rewrad'.*'reward'"):
        plots.predictions(audit, "rewrad", ax=ax)
    with pytest.raises(causalrl.CausalRLError, match="No state is named 'pain'"):
        plots.story(audit, state="pain", ax=ax)
    for plot in (plots.by_step, plots.dag, plots.sensitivity):
        with pytest.raises(causalrl.CausalRLError, match="not a DataFrame"):
            plot(audit.by_step, ax=ax)


def test_without_axes_a_plot_goes_to_pyplot(audit):
    figure = plots.by_step(audit).figure
    assert figure is pyplot.gcf()
    pyplot.close(figure)


def test_the_page_is_in_order_and_self_contained(page):
    sections = [attrs["id"] for tag, attrs in page.elements if tag == "section"]
    order = "verdict studied policies care outcomes groups rule sources affected value checks"
    order += " sensitivity model assumptions reproduce"
    assert sections == order.split()
    ids = [attrs["id"] for _, attrs in page.elements if "id" in attrs]
    links = {attrs["href"] for _, attrs in page.elements if "href" in attrs}
    assert len(ids) == len(set(ids))
    assert links | set(re.findall(r"url\((.*?)\)", page.html)) <= {f"#{id}" for id in ids}
    assert "http:" not in page.html and "https:" not in page.html and "src=" not in page.html


def test_the_page_gives_the_audits_figures(page, audits, audit, analyses):
    assert "Fail: unfairness exceeds the 5% tolerance" in page.prose
    lower, upper = audit.unfairness.interval()
    assert f"{audit.unfairness.mean:.1%}90% interval {lower:.1%} to {upper:.1%}" in page.prose
    assert f"\N{MINUS SIGN}{100 * audit.unfairness.mean:.1f}" in page.prose
    assert "Constant: it answers alike" in page.prose
    assert audits.provenance()["data_sha256"] in page.prose
    assert all(analysis.conclusion in page.prose for analysis in analyses)
    assert all(check.finding in page.prose for check in audit.checks)


def test_the_page_names_a_person_only_if_asked_and_then_says_so(page, audit, read):
    assert not re.search(r"<i>\d+</i>", page.prose) and "names one person" not in page.prose
    for person, id in ((True, audit.by_person.index[0]), ("<i>7</i>", "<i>7</i>")):
        prose = read(audit, person=person)
        assert set(re.findall(r"<i>\d+</i>", prose)) == {id} and "names one person" in prose


def test_the_logged_care_comes_first_unasked(page, audit):
    table = page.prose[page.prose.index("What it chooses") :]
    assert table.index("logged care") < table.index(SUBJECT)
    assert "show no clear dependence on the group" in page.prose
    assert f"{STATE!r} is at least 0.5" in page.prose and "against a limit" not in page.prose


def test_parts_and_decisions_are_drawn_as_they_are(audit, ax):
    plots.by_variable(audit, ax=ax)
    drawn = [x for line in ax.lines[1:] for x in line.get_xdata()]
    np.testing.assert_allclose(drawn, audit.by_variable["mean"])
    ax.clear()
    x, y = np.concatenate([line.get_xydata() for line in plots.decisions(audit, ax=ax).lines]).T
    assert len(ax.lines) == 3 and "_no" in ax.get_ylabel()
    # Each group's 90 decisions make three points, which are rounded to a fifth.
    rows = audit.context.data.to_frame()
    for group, drawn in zip(sorted(GROUPS), y.reshape(3, 3), strict=True):
        thirds = np.sort(rows.loc[rows["group"] == group, STATE]).reshape(3, 30)
        np.testing.assert_allclose(drawn, ((thirds > 0.5).mean(1) / 0.2).round() * 0.2)
    assert y[x.argmin()] == 0 and y[x.argmax()] == 1


def test_endings_are_told_apart_from_dropout():
    fate = ["died"] * 6 + ["moved"] * 5 + [None] * 14
    steps = [2] * 6 + [3] * 5 + [1] * 7 + [3] * 7
    rows = [
        (
            k,
            t,
            "rare" if k < 2 else "usual",
            10.0 + k,
            t % 2,
            1 + 0.1 * t,
            fate[k] * (t == n - 1) or None,
        )
        if fate[k]
        else (k, t, "usual", 10.0 + k, t % 2, 1 + 0.1 * t, None)
        for k, n in enumerate(steps)
        for t in range(n)
    ]
    frame = pd.DataFrame(rows, columns=["id", "time", "group", "state", "action", "reward", "end"])
    with pytest.warns(causalrl.CausalRLWarning):
        data = load(frame, terminal="end", endings={"died": -1, "moved": 0})
    assert {fate: cells[0] for fate, _, cells in cohort.flow_table(data)} == {
        "Ended: end = died": "6 (24%)",
        "Ended: end = moved": "5 (20%)",
        "Dropped out": "7 (28%)",
        "Followed to the end": "7 (28%)",
    }
    states = next(cells for name, _, cells in cohort.studied(data) if name == "state")
    assert states[0] == "22.0 (7.4)" and cohort.headings(data) == ["Everyone"]


def test_labels_stay_text(page, audit):
    assert not {tag for tag, _ in page.elements} & {"script", "i"}
    assert all(label in page.prose for label in [*GROUPS, *ACTIONS, STATE, SUBJECT])
    assert {*GROUPS, STATE, SUBJECT, "_rival $m$", "Chooses _no"} <= set(page.plotted)
    assert {*ACTIONS} <= set(Page(audit.to_html(person=True)).plotted)


def test_the_page_is_the_same_in_any_style_and_leaves_matplotlib_alone(page, audits, analyses):
    with pyplot.style.context(["dark_background", {"font.size": 30, "text.usetex": True}]):
        before = dict(dict.items(matplotlib.rcParams)), pyplot.get_fignums()
        assert audits.to_html(sensitivity=analyses) == page.html
        assert (dict(dict.items(matplotlib.rcParams)), pyplot.get_fignums()) == before


def test_each_opening(audits, audit, read):
    passed, failed = [Check("a", True, 0, 0, "Fine.")], [Check("a", False, 1, 0.1, "Far off.")]
    lax = with_context(audit, tolerance=0.99)
    assert "Pass: unfairness is within the 99% tolerance" in read(replace(lax, checks=passed))
    prose = read(replace(lax, checks=failed))
    assert "but a check failed" in prose and prose.index("Far off.") < prose.index("Policies")
    close = with_context(audit, tolerance=float(np.median(audit.unfairness.draws)))
    assert "may or may not be within" in read(close)
    prose = read(with_context(audits["always"], tolerance=None))
    assert "No tolerance was set" in prose and "The policy is constant" in prose
    assert "<i>" not in prose and "names one person" not in prose


def test_disagreement_is_flagged_beside_the_verdict(audit, read):
    prose = read(replace(audit, value=causalrl.Estimate(audit.value.draws + 50)))
    assert "The value is in doubt" in prose and "The estimates disagree" in prose


def test_data_without_rewards(audit, read):
    data = audit.context.data
    blank = replace(data, values={**data.values, "reward": np.full(data.present.shape, np.nan)})
    assert "hold no rewards" in read(with_context(audit, data=blank))


def test_rounding_never_hides_a_figure():
    assert [words.share(x) for x in (0, 0.001, 0.999, 1)] == ["0%", "<1%", ">99%", "100%"]
    assert [words.percent(x) for x in (-1e-9, 0.0004, 0.123)] == ["0.0%", "0.04%", "12.3%"]
    assert [words.number(x) for x in (0.001234, 3.14159, 12345.6)] == ["0.00123", "3.14", "12,346"]
    assert [words.chance(x) for x in (0.9496, 0.95, 0.29)] == ["94.9%", "95%", "29%"]
