"""No figure about fewer than five people can be had from the report, even by subtraction."""

import re
from dataclasses import replace
from functools import cache
from html.parser import HTMLParser
from itertools import combinations
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from cohorts import load
from matplotlib.figure import Figure

import causalrl
from causalrl.report import breakdown, disclosure, plots, svg
from causalrl.report.breakdown import Breakdown
from causalrl.report.discretion import Discretion

pytestmark = pytest.mark.filterwarnings("ignore::causalrl.CausalRLWarning")

STEPS = 4
DESIGNS = {
    "one tiny group": {"groups": {"north": 60, "south": 50, "isle": 1}},
    "two tiny groups": {"groups": {"north": 60, "south": 50, "isle": 1, "reef": 2}},
    "two groups, one tiny": {"groups": {"north": 80, "isle": 2}},
    "rare ending": {"groups": {"north": 60, "south": 50}, "moved": [3, 70]},
    "ending rare in a group": {"groups": {"north": 60, "south": 50}, "moved": [*range(7), 70]},
    "rare label": {"groups": {"north": 60, "south": 50}, "bishops": [5, 66]},
    "label rare in a group": {"groups": {"north": 60, "south": 50}, "bishops": [*range(9), 66]},
    "long stay": {"groups": {"north": 60, "south": 50}, "stays": [1]},
}
FATES = {
    "died": "Ended: end = died",
    "moved": "Ended: end = moved",
    "left": "Dropped out",
    "stayed": "Followed to the end",
}


def people_of(groups, moved=(), bishops=(), stays=()):
    rng = np.random.default_rng(0)
    group = np.repeat([*groups], [*groups.values()])
    count = len(group)
    people = pd.DataFrame(
        {
            "group": group,
            "income": rng.normal(50, 10, count).round(1),
            "job": rng.choice(["clerk", "nurse"], count).astype(object),
            "fate": rng.choice(["died", "left", "stayed"], count, p=[0.3, 0.25, 0.45]),
        }
    )
    people.loc[people["group"] == "isle", "fate"] = "died"
    people.loc[list(moved), "fate"] = "moved"
    people.loc[list(bishops), "job"] = "bishop"
    people["steps"] = np.where(people["fate"] == "stayed", STEPS, rng.integers(1, STEPS, count))
    if stays:
        people.loc[people["fate"] == "stayed", "fate"] = "left"
        people.loc[list(stays), ["fate", "steps"]] = "stayed", 13
    return people


def data_of(people):
    rng = np.random.default_rng(1)
    rows = people.loc[people.index.repeat(people["steps"])].rename_axis("id").reset_index()
    rows["time"] = rows.groupby("id").cumcount()
    endings = {x: 0 for x in ("died", "moved") if (people["fate"] == x).any()}
    ended = (rows["time"] == rows["steps"] - 1) & rows["fate"].isin(endings)
    rows["end"] = rows["fate"].where(ended)
    rows["state"] = rng.normal(size=len(rows))
    rows["action"] = rng.choice(["treat", "wait"], len(rows))
    rows["reward"] = rows["state"] * (rows["action"] == "treat") + rng.normal(size=len(rows))
    return load(rows, covariates=["income", "job"], terminal="end", endings=endings)


def rule(now):
    """Fair to everyone but the islanders."""
    return np.where((now["state"] > 0) & (now["group"] != "isle"), "treat", "wait")


@cache
def audited(design):
    people = people_of(**DESIGNS[design])
    data = data_of(people)
    posterior = causalrl.SCM.default(data, additive=True).fit(data, draws=40, progress=False)
    policy = causalrl.Rule(rule)
    return people, causalrl.audit(policy, posterior, data, tolerance=0.05, effort=0.05)


@cache
def page_of(design):
    """The default page, with only the plots that count people, as the rest are slow to draw."""
    inline = svg.inline
    kept = ("The flow of people", "How it falls on individuals")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(svg, "inline", lambda *x: inline(*x) if x[2] in kept else "")
        return audited(design)[1].to_html()


class Tables(HTMLParser):
    """Each table as rows of cells, and each cell as its text and then its small print."""

    def __init__(self, html):
        super().__init__()
        self.tables, self.cell = [], None
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        if tag == "table":
            self.tables.append([])
        elif tag == "tr":
            self.tables[-1].append([])
        elif tag in ("th", "td"):
            self.cell = [""]
            self.tables[-1][-1].append(self.cell)
        elif tag == "small" and self.cell:
            self.cell.append("")

    def handle_endtag(self, tag):
        self.cell = None if tag in ("th", "td") else self.cell

    def handle_data(self, data):
        if self.cell:
            self.cell[-1] += data


def members(people, heading):
    everyone = heading == "Everyone"
    return (people["group"].isin(heading.split(" or ")) | everyone).to_numpy()


def published(html, people):
    """For each variable, the set of people behind each figure that the page gives of it."""
    cells, own = [], []
    for head, *rows in Tables(html).tables:
        if head[1] == ["Everyone"]:
            for name, *figures in rows:
                shown = zip(head[1:], figures, strict=True)
                cells += [(name[0].strip(), x[0]) for x, y in shown if re.search(r"\d", y[0])]
        elif head[0] == ["Group"] and head[-1][0].endswith("chooses"):
            own += [members(people, row[0][0]) for row in rows]
    groups = [members(people, x) for name, x in cells if name == "People"] + own
    found = {"income": [members(people, x) for name, x in cells if name == "income"] + own}
    titles = {"job": "job = " + people["job"], "fate": people["fate"].map(FATES)}
    for variable, title in titles.items():
        rows = {name for name, _ in cells if name.removesuffix(" or rarer") in set(title)}
        rest = ~title.isin({name.removesuffix(" or rarer") for name in rows})
        found[variable] = list(groups)
        for name, heading in cells:
            if name in rows:
                label = (title == name.removesuffix(" or rarer")) | rest & name.endswith("rarer")
                found[variable].append(label.to_numpy() & members(people, heading))
    return found


def recovered(figures, sizes):
    """The sets of under five people that sums and differences of the figures give.

    Each figure says which kinds of people it covers, and `sizes` how many there are of each kind.
    """
    known = np.array(figures, float)
    span = np.linalg.pinv(known) @ known
    small = np.flatnonzero(sizes < 5)
    targets = (list(x) for n in range(1, 5) for x in combinations(small, n))
    sets = (np.isin(np.arange(len(sizes)), x) * 1.0 for x in targets if 0 < sizes[x].sum() < 5)
    return [x for x in sets if np.allclose(span @ x, x)]


def leaks(html, people):
    found = []
    for variable, figures in published(html, people).items():
        assert len(figures) > (variable != "income")
        kinds = ["group"] if variable == "income" else ["group", variable]
        # The reader is even told which kinds of people there are none of.
        _, first, sizes = np.unique(
            people.groupby(kinds).ngroup(), return_index=True, return_counts=True
        )
        found += [variable] * bool(recovered([figure[first] for figure in figures], sizes))
    return found


def shapes(html, title):
    """The corners of each coloured shape of a plot, in points."""
    source = re.search(f'<svg[^>]*aria-label="{title}".*?</svg>', html, re.S)[0]
    root = ElementTree.fromstring(source)
    defined = {f"#{x.get('id')}": x for x in root.iter("path")}
    for group in (x for x in root.iter() if x.get("clip-path")):
        used = [defined[x.get("href")] for x in group.iter("use")]
        for path in used or group.iter("path"):
            yield np.reshape([float(x) for x in re.findall(r"-?[\d.]+", path.get("d"))], (-1, 2))


@pytest.mark.parametrize("design", DESIGNS)
def test_subtraction_in_the_tables_gives_nothing_of_a_few(design):
    assert leaks(page_of(design), audited(design)[0]) == []


@pytest.mark.parametrize(
    ("design", "exposed"), [("one tiny group", "income"), ("ending rare in a group", "fate")]
)
def test_the_subtraction_works_where_only_small_cells_are_hidden(design, exposed, monkeypatch):
    def small_cells(groups):
        return np.array([[disclosure.few(x) for x in own.sum(0)] for own in groups])

    monkeypatch.setattr(svg, "inline", lambda *_: "")
    for module in disclosure, breakdown:
        monkeypatch.setattr(module, "pools", lambda x: [[k] for k in range(x.shape[1])])
    monkeypatch.setattr(breakdown, "withheld", small_cells)
    people, audit = audited(design)
    assert exposed in leaks(audit.to_html(), people)


@pytest.mark.parametrize("design", DESIGNS)
def test_the_plots_count_no_few(design):
    html, people = page_of(design), len(audited(design)[0])
    bars = np.array([np.ptp(x[:, 1]) for x in shapes(html, "How it falls on individuals")])
    assert (bars / bars.sum() * people).min() > 4.99
    bands = []
    for corners in shapes(html, "The flow of people"):
        bands.append(pd.Series(corners[:, 1]).groupby(corners[:, 0]).agg(np.ptp).to_numpy())
    assert len(bands) > 1
    for band in np.array(bands[1:]) / sum(bands) * people:
        # Only where the line bends is its height a count.
        bends = np.r_[True, np.abs(np.diff(band, 2)) > 1e-3, True]
        assert not any(map(disclosure.few, np.diff(band[bends]).round(2)))


@pytest.mark.parametrize("design", DESIGNS)
def test_no_sentence_counts_or_describes_a_few(design):
    people, audit = audited(design)
    prose = re.sub(r"<svg.*?</svg>|<style.*?</style>|<[^>]*>", " ", page_of(design), flags=re.S)
    prose = prose.replace("&#39;", "'")
    assert not re.search(r"(?<![\d,.])[1-4] (person|people|of \d+ people)", prose)
    assert "group 'isle'" not in prose and "group 'reef'" not in prose
    assert ("bishop" in prose) == ((people["job"] == "bishop").sum() >= 5)
    assert not re.search(rf"\b{audit.context.data.attended.sum()}\b(?!\.|%)", prose)
    assert not re.search(r"13 decisions|Horizon\s+13", prose)


@pytest.mark.parametrize("design", [*DESIGNS][:3])
def test_unfairness_to_a_hidden_group_still_fails(design):
    verdict = re.search(r'<section id="verdict".*?</section>', page_of(design), re.S)[0]
    assert "Fail: unfairness exceeds" in verdict and "isle" in page_of(design)
    assert f"{audited(design)[1].unfairness.mean:.1%}" in verdict


def test_nothing_is_withheld_without_need():
    html, people = page_of("rare label"), audited("rare label")[0]
    died = people["group"][people["fate"] == "died"].value_counts()
    assert all(f'"{group}">{count} (' in html for group, count in died.items())
    assert "demographic parity" in html


@pytest.mark.parametrize("seed", range(60))
def test_no_random_table_gives_a_small_cell_back(seed):
    rng = np.random.default_rng(seed)
    counts = rng.choice([0, 1, 2, 4, 6, 30], rng.integers(2, 5, 2))
    counts[0, 0] += 5
    cell = np.repeat(np.arange(counts.size), counts.ravel())
    world, label = np.divmod(cell, counts.shape[1])
    pooled = disclosure.pools(world[:, None] == np.arange(len(counts)))
    data = SimpleNamespace(world=world, schema=SimpleNamespace(world_names=range(len(counts))))
    labels = range(counts.shape[1])
    table = Breakdown(data, label[:, None] == labels, labels)
    across, down = np.indices(counts.shape).reshape(2, -1)
    rows = [across >= 0, *(np.isin(across, pool) for pool in pooled)]
    shown = np.argwhere(~np.isnan(table.totals))
    figures = rows + [rows[i] & np.isin(down, table.pools[j]) for i, j in shown]
    # A total of nobody shows that each of its kinds is empty.
    empty = np.any([x * (not counts.ravel()[x].any()) for x in figures], 0)
    assert not recovered([*figures, *np.eye(counts.size)[empty]], counts.ravel())


def test_plots_of_own_people_use_the_tables_groups_and_steps():
    audit = audited("one tiny group")[1]
    legend = plots.decisions(audit, ax=Figure().add_subplot()).get_legend()
    rows = plots.value_by_group(audit, ax=Figure().add_subplot()).get_yticklabels()
    for texts in legend.get_texts(), rows:
        assert [text.get_text() for text in texts] == ["north", "isle or south"]
    ax = plots.by_step(audited("long stay")[1], ax=Figure().add_subplot())
    assert ax.lines[0].get_xdata().tolist() == [0, 1, 2] and ax.get_xlim()[1] < 3


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("The smallest group, 'isle', has 1 people.", False),
        ("The noise is 0.3 higher in the group 'north' than in the others.", True),
        ("The share where 'job' was 'bishop' is 9 points higher.", False),
        ("The share where 'job' was 'clerk' is 9 points higher.", True),
        ("They are not allowed, most often at step 11.", False),
        ("They are not allowed, most often at step 1.", True),
        ("'income' is above 95.1 at 30% of its decisions.", False),
        ("'income' is above 55 at 30% of its decisions.", True),
        ("0.3% of the policy's choices are not allowed.", False),
    ],
)
def test_findings_about_a_few_are_withheld(text, kept):
    people = people_of({"north": 60, "south": 50, "isle": 1}, bishops=[2], stays=[1])
    assert (Discretion(data_of(people)).said(text) == text) == kept


def test_rules_and_formulas_name_no_rare_label():
    discretion = Discretion(data_of(people_of({"north": 60, "south": 50}, bishops=[2])))
    text = "'job' is 'bishop' or 'clerk' and 'state' is below 1; mean(job=bishop)"
    assert discretion.unnamed(text) == text.replace("'bishop'", "bishop").replace(
        "bishop", "(a rare label)"
    )


def changed(audit, **values):
    data = replace(audit.context.data, values={**audit.context.data.values, **values})
    return replace(audit, context=replace(audit.context, data=data))


def test_an_outlier_cannot_be_had_from_a_mean(monkeypatch):
    monkeypatch.setattr(svg, "inline", lambda *_: "")
    audit, rows = audited("rare label")[1], []
    for outlier in (9e5, 3e6):
        income = np.r_[outlier, audit.context.data.values["income"][1:]]
        table = Tables(changed(audit, income=income).to_html()).tables[0]
        rows += [row for row in table if row[0][0].strip() == "income"]
    assert rows[0] == rows[1] and "outliers pulled in" in rows[0][0][1]


def test_a_rare_outcome_is_not_given_as_a_mean_reward(monkeypatch):
    monkeypatch.setattr(svg, "inline", lambda *_: "")
    audit = audited("rare label")[1]
    reward = np.zeros(audit.context.data.present.shape)
    reward[:2, 0] = 1
    html = changed(audit, reward=reward, end=0 * reward).to_html()
    assert "had another outcome" in html and "the rewards that were recorded" not in html


def test_a_report_on_a_few_is_refused():
    audit = audited("rare label")[1]
    posterior = causalrl.SCM.default(audit.context.data, additive=True).fit(
        audit.context.data, draws=10
    )
    few = causalrl.audit(causalrl.Rule(rule), posterior, audit.context.data.take([0, 1, 70]))
    with pytest.raises(causalrl.DataError, match="fewer than 5 people"):
        few.to_html()


def test_a_state_that_few_people_have_is_not_drawn():
    audit = audited("rare label")[1]
    state = audit.context.data.values["state"].copy()
    state[3:] = np.nan
    ax = plots.decisions(changed(audit, state=state), ax=Figure().add_subplot())
    assert not ax.lines and [x.get_text() for x in ax.texts] == ["Too few decisions to draw"]
