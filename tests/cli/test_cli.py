"""The command, as a user or a pipeline meets it."""

import io
import json
import os
import subprocess
import sys

import pandas as pd
import pytest

import causalrl
from causalrl.cli import main

COLUMNS = "--id id --time time --sensitive group --states state --action action --reward reward"
FAST = "--draws 60 --effort 0.3 --quiet"


@pytest.fixture
def run(linear, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    linear.data.to_csv("visits.csv")
    return lambda line: (main(line.split()), *capsys.readouterr())


def test_audit_prints_one_json_object_and_writes_its_folder(run, tmp_path):
    status, out, _ = run(f"audit visits.csv {COLUMNS} {FAST} --json --out results --tolerance 0.1")
    policies = json.loads(out)["policies"]
    assert (status, list(policies)) == (
        0,
        ["fair", "confident", "unaware", "full", "random", "logged care"],
    )
    fair = policies["fair"]["unfairness"]
    assert (
        0
        < fair["lower"]
        < fair["mean"]
        < fair["upper"]
        < 0.1
        < policies["unaware"]["unfairness"]["lower"]
    )
    assert json.loads((tmp_path / "results/audit.json").read_text()) == json.loads(out)
    assert json.loads(out)["data_sha256"] in (tmp_path / "results/report.html").read_text()
    again = run(f"audit visits.csv {COLUMNS} {FAST} --json --policy results/fair.policy")[1]
    assert json.loads(again)["policies"]["saved"]["unfairness"] == fair


@pytest.mark.parametrize(
    ("tolerance", "status", "verdict"),
    [(0.1, 0, "pass"), (0.02, 3, "inconclusive"), (0.001, 1, "fail")],
)
def test_only_a_pass_exits_zero(run, linear, tolerance, status, verdict):
    linear.policy.save("fair.policy")
    code, out, _ = run(
        f"audit visits.csv {COLUMNS} {FAST} --policy fair.policy --tolerance {tolerance}"
    )
    assert code == status
    assert verdict in out


def test_the_table_begins_with_the_logged_care_and_a_tree_can_join_it(run, linear, tmp_path):
    linear.policy.save("fair.policy")
    line = f"audit visits.csv {COLUMNS} {FAST} --policy fair.policy --tolerance 0.1"
    status, out, _ = run(f"{line} --tree 2 --out results --person 7")
    assert [row.split("  ")[0] for row in out.splitlines()[4:7]] == ["logged care", "saved", "tree"]
    assert status == 0 and repr(causalrl.load("results/tree.policy")) in out
    again = run(f"audit visits.csv {COLUMNS} --policy results/tree.policy --tree 1 --out results")
    assert again[0] == 2 and "would overwrite" in again[2]
    assert 'the id <bdi class="label">7<' in (tmp_path / "results/report.html").read_text()


@pytest.mark.parametrize(
    "columns", [COLUMNS.removesuffix("--reward reward"), COLUMNS + " --care-only"]
)
def test_the_logged_care_can_be_the_subject(run, columns):
    status, out, _ = run(f"audit visits.csv {columns} {FAST} --tolerance 0.1 --json --out results")
    ((name, care),) = json.loads(out)["policies"].items()
    assert (status, name) == (1, "logged care")
    assert care["by_path"]["direct"]["mean"] == pytest.approx(0.6, abs=0.04)


def test_demo_shows_the_truth_beside_the_estimates(run):
    policies = json.loads(run(f"demo --people 200 {FAST} --json")[1])["policies"]
    for one in policies.values():
        assert one["unfairness"]["mean"] == pytest.approx(one["true"]["unfairness"], abs=0.08)
    assert policies["full"]["true"]["unfairness"] > 0.3


def test_decide_matches_the_library(run, linear):
    linear.policy.save("fair.policy")
    status, out, _ = run("decide fair.policy visits.csv")
    assert status == 0
    assert (
        pd.read_csv(io.StringIO(out))["p(1)"].tolist()
        == linear.policy.action_probabilities(linear.frame)[1].tolist()
    )


def test_preprocess_writes_the_fair_table_with_no_formula(run, linear):
    linear.frame.assign(id="=1+" + linear.frame.id.astype(str)).to_csv("odd.csv", index=False)
    assert run(f"preprocess odd.csv {COLUMNS} --out fair.csv")[0] == 0
    for written in (
        pd.read_csv("fair.csv"),
        pd.read_csv(io.StringIO(run(f"preprocess odd.csv {COLUMNS}")[1])),
    ):
        assert list(written) == ["id", "time", "state[0]", "state[1]", "action", "fair_reward"]
        assert len(written) == len(linear.frame)
        assert written.id.str.startswith("'=").all()


def test_a_model_file_is_used(run, tmp_path):
    (tmp_path / "model.py").write_text(
        "import causalrl, networkx\nprint('loading')\n"
        "edges = [('group', 'reward'), ('state', 'reward'), ('action', 'reward'), "
        "('state_prev', 'state')]\n"
        "scm = causalrl.SCM(networkx.DiGraph(edges), sensitive='group', action='action', "
        "reward='reward')\n"
    )
    unaware = json.loads(run(f"audit visits.csv {COLUMNS} {FAST} --json --model model.py")[1])[
        "policies"
    ]["unaware"]
    # This graph denies that the group acts on the state, which the checks notice.
    assert unaware["unfairness"]["upper"] == 0
    assert any("'noise by group' failed" in reason for reason in unaware["reasons"])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"audit absent.csv {COLUMNS}", "absent.csv"),
        (f"audit visits.csv {COLUMNS} --states pain", "'pain'"),
        (f"audit visits.csv {COLUMNS} --gamma 2", "gamma"),
        (f"audit visits.csv {COLUMNS} --seed -1", "seed"),
        (f"audit visits.csv {COLUMNS} --model visits.csv", "model file visits.csv failed"),
        ("audit visits.csv --id id --time time --sensitive group --states state", "action"),
        (f"audit visits.csv {COLUMNS} --out results --person 9999", "nobody has the id"),
        (f"audit visits.csv {COLUMNS} --tree 0", "depth"),
        ("decide visits.csv visits.csv", "not saved by causalrl"),
        (f"preprocess visits.csv {COLUMNS} --out visits.csv", "overwrite"),
    ],
)
def test_bad_input_exits_2_with_its_cause(run, line, cause):
    status, out, err = run(line)
    assert (status, out) == (2, "")
    assert cause in err


def test_decide_refuses_a_lost_history_and_a_code_until_it_is_told(run, linear):
    linear.policy.save("fair.policy")
    today = linear.frame[linear.frame.time == 3].head(3).assign(state=[0.5, 99, 1.0])
    today.to_csv("today.csv", index=False)
    status, out, err = run("decide fair.policy today.csv")
    assert (status, out) == (2, "") and "say so with --first-visit" in err
    status, out, err = run("decide fair.policy today.csv --first-visit")
    assert (status, out) == (2, "") and "say so with --real state" in err
    assert run("decide fair.policy today.csv --first-visit --real state=98")[0] == 2
    expected = linear.policy.action_probabilities(today, first_visit=True, real="state")
    for real in "state", "state=98,99":
        out = run(f"decide fair.policy today.csv --first-visit --real {real}")[1]
        assert pd.read_csv(io.StringIO(out))["p(1)"].tolist() == expected[1].tolist()


def test_codes_that_were_declared_missing_are_blanks_in_reading(run, linear):
    coded = linear.frame.state.where(linear.frame.index % 50 > 0)
    linear.frame.assign(state=coded).to_csv("blank.csv", index=False)
    linear.frame.assign(state=coded.fillna(-999)).to_csv("coded.csv", index=False)
    line = f"preprocess {{}}.csv {COLUMNS} --draws 20 --quiet"
    status, _, err = run(line.format("coded"))
    assert status == 2 and "pass --missing state=-999." in err and "--real state=-999." in err
    assert (
        run(line.format("coded") + " --missing state=-999,NR")[:2] == run(line.format("blank"))[:2]
    )
    assert run(line.format("coded") + " --real state=-999")[0] == 0


MECHANISM = """import causalrl, networkx, sys
scm = causalrl.SCM(networkx.DiGraph([("group", "state")]), sensitive="group")
@scm.mechanism
def state(group):
    {}
"""


@pytest.mark.parametrize(
    ("code", "status", "cause"),
    [
        ("import sys; sys.exit(0)", 2, "SystemExit"),
        ("import sys; sys.exit(1)", 2, "SystemExit"),
        ("import no_such_library", 2, "no_such_library"),
        ("raise KeyboardInterrupt", 130, ""),
        (MECHANISM.format("sys.exit(0)"), 4, "crashed"),
        (MECHANISM.format("sys.exit(1)"), 4, "crashed"),
    ],
)
def test_a_model_file_cannot_pass_for_a_verdict(run, tmp_path, code, status, cause):
    (tmp_path / "model.py").write_text(code)
    columns = COLUMNS.partition(" --action")[0]
    found, out, err = run(f"preprocess visits.csv {columns} --model model.py")
    assert (found, out) == (status, "")
    assert cause in err


def test_a_crash_has_its_own_status_and_shows_where(run, monkeypatch):
    monkeypatch.setattr("causalrl.cli.commands.read", lambda *_, **__: 1 / 0)
    status, out, err = run(f"audit visits.csv {COLUMNS} --tolerance 0.05")
    assert (status, out) == (4, "")
    assert "Traceback" in err and "ZeroDivisionError" in err


@pytest.mark.parametrize("error", ["ImportError", "OSError"])
def test_a_library_that_will_not_load_is_a_crash(tmp_path, error):
    (tmp_path / "pandas.py").write_text(f"raise {error}('broken')")
    ended = subprocess.run(
        [sys.executable, "-m", "causalrl", "demo"], cwd=tmp_path, capture_output=True, text=True
    )
    assert ended.returncode == 4 and "broken" in ended.stderr


def test_a_reader_that_leaves_early_costs_no_files_and_is_no_verdict(run, tmp_path, monkeypatch):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", pipe)
        line = f"audit visits.csv {COLUMNS} {FAST} --care-only --tolerance 0.01 --out results"
        assert main(line.split()) == 141
    assert (tmp_path / "results/report.html").exists()


def test_a_folder_that_cannot_be_written_is_refused_before_the_work(run, monkeypatch):
    def denied(**_):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("causalrl.cli.commands.Command._fit", None)
    assert run(f"audit visits.csv {COLUMNS} --out visits.csv/results")[0] == 2
    assert run(f"preprocess visits.csv {COLUMNS} --out absent/fair.csv")[0] == 2
    monkeypatch.setattr("tempfile.TemporaryFile", denied)
    status, _, err = run(f"audit visits.csv {COLUMNS} --out results")
    assert status == 2 and "Permission denied. Choose another --out" in err


def test_help_does_not_import_torch():
    printed = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "causalrl", "--help"],
        capture_output=True,
        text=True,
    )
    assert "audit" in printed.stdout
    assert "argparse" in printed.stderr
    assert "torch" not in printed.stderr


def test_every_public_name_resolves():
    assert all(getattr(causalrl, name).__doc__ for name in causalrl.__all__)


def test_a_recorded_score_is_audited_with_its_errors_and_its_gap(run, linear, tmp_path):
    first = linear.frame[linear.frame.time == 0]
    noise = linear.frame.state[linear.frame.time == 9].to_numpy() % 1
    first.assign(risk=first.state + noise, ill=(noise > 0.5) * 1).to_csv("scores.csv")
    line = f"audit scores.csv --sensitive group --states state --score risk --reward ill {FAST}"
    status, out, _ = run(f"{line} --thresholds 1 --tolerance 0.05 --out results")
    page = (tmp_path / "results/report.html").read_text()
    assert status == 1 and "Fail:" in out
    assert "False positive rate" in page and "Through confounders" in page
    assert (
        run(f"{line} --budget 0.1")[0] == run(f"audit visits.csv {COLUMNS} --thresholds 1")[0] == 2
    )
    assert "--budget is for the audit of a policy" in run(f"{line} --budget 0")[2]
    assert json.loads((tmp_path / "results/audit.json").read_text())["reads_attributes"] is None


def test_the_study_s_declarations_reach_the_audit(run):
    columns = COLUMNS.replace("--states state", "--states --context state")
    line = f"audit visits.csv {columns} {FAST} --care-only --lower-is-better --randomised --json"
    record = json.loads(run(f"{line} --among group==1 --misrecorded 0.02")[1])
    assert record["among"] == "group==1" and record["policies"]["logged care"]["lower_is_better"]
    assert [row["share"] for row in record["misrecording"]] == [0, 0.02]
