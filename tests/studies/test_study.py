"""Studies, and running studies and audits on other processes."""

import os
import subprocess
import sys
import threading
import time
import types
import warnings
from functools import partial

import networkx as nx
import pandas as pd
import psutil
import pyro.distributions as dist
import pytest
import torch

import causalrl
from causalrl._runtime.executor import in_order, run
from causalrl._runtime.shortcuts import allowance, ledger, shortcut
from causalrl.errors import warn
from causalrl.studies.fingerprint import Fingerprint

pytestmark = pytest.mark.workers

QUICK = {"people": 60, "horizon": 3, "effort": 0.2, "progress": False}


def coin(slope=1.0):
    """State is slope * group plus standard noise, and an action of 1 earns 1. All closures."""
    graph = nx.DiGraph([("group", "state"), ("action", "reward")])
    scm = causalrl.SCM(graph, sensitive="group", action="action", reward="reward")
    scm.mechanism(lambda group: dist.Normal(slope * group.double(), 1.0), node="state")
    scm.initial(lambda group: dist.Normal(slope * group.double(), 1.0), node="state")
    scm.mechanism(lambda action: action.double(), node="reward")
    return scm.given(levels={"group": [0, 1], "action": [0, 1]})


def above(cut, log=None, pause=0.0):
    def method(data, seed):
        if log:
            with open(log, "a") as file:
                file.write(f"{seed}\n")
        time.sleep(pause)
        return causalrl.Rule(lambda now: (now.state > cut) * 1)

    return method


def calls(log):
    return len(log.read_text().split()) if log.exists() else 0


def test_figures_are_the_true_ones():
    table = causalrl.study(
        {"coin": coin()}, people=2000, methods={"half": above(0.5)}, seeds=[3], horizon=2
    )
    assert table.iloc[0, :4].to_dict() == {
        "process": "coin",
        "people": 2000,
        "method": "half",
        "seed": 3,
    }
    flips = 0.3829  # P(|N(0, 1)| < 1/2)
    assert table.unfairness[0] == pytest.approx(flips, abs=0.025)
    assert table.deployed_unfairness[0] == pytest.approx(flips, abs=0.005)
    assert table.value[0] == pytest.approx(0.5 * 1.9, abs=0.01)


def test_built_in_methods_rank_as_published():
    table = causalrl.study("linear", people=300, seeds=1, effort=0.3, workers=1).set_index("method")
    unfair, value = table.deployed_unfairness, table.value
    assert table.error.isna().all()
    assert unfair["random"] == 0 < unfair["fair"] < 0.1 < 0.3 < unfair["unaware"] < unfair["full"]
    assert value["random"] == pytest.approx(-0.77, abs=0.1)
    assert 2.6 < value["fair"] < value["full"]


def test_failures_and_warnings_stay_in_their_rows(tmp_path):
    def moody(data, seed):
        if seed == 1:
            raise RuntimeError("no luck")
        if seed == 2:
            warnings.warn("shaky", stacklevel=1)
        weight = torch.ones(1, requires_grad=True)
        weight.sum().backward()  # A method can train a network.
        return "no policy" if seed == 3 else causalrl.Rule(lambda now: 1)

    with pytest.warns(causalrl.CausalRLWarning, match="2 of 4 rows failed"):
        table = causalrl.study(methods={"m": moody}, seeds=4, workers=1, path=tmp_path, **QUICK)
    assert table.value.isna().tolist() == [False, True, False, True]
    assert table.error[1] == "RuntimeError: no luck" and "must be a Policy" in table.error[3]
    assert table.warnings.tolist() == [None, None, "shaky", None]
    assert len(list(tmp_path.iterdir())) == 2  # Failures are tried again next time.


def test_a_policy_that_looks_across_rows_gets_no_score():
    median = causalrl.Rule(lambda now: (now.state > now.state.median()) * 1)
    with pytest.warns(causalrl.CausalRLWarning, match="own row alone"):
        table = causalrl.study(methods={"m": lambda data, seed: median}, seeds=1, **QUICK)
    assert table.value.isna().all()


def test_resumes_after_an_interruption(tmp_path):
    log, stop, folder = tmp_path / "log", tmp_path / "stop", tmp_path / "study"

    def method(data, seed):
        if seed == 2 and stop.exists():
            raise KeyboardInterrupt
        return above(0, log)(data, seed)

    options = {"methods": {"m": method}, "seeds": 4, "workers": 1, **QUICK}
    stop.touch()
    with pytest.raises(KeyboardInterrupt):
        causalrl.study(path=folder, **options)
    assert torch.is_grad_enabled()
    stop.unlink()
    resumed = causalrl.study(path=folder, **options)
    assert log.read_text().split() == ["0", "1", "2", "3"]
    next(folder.iterdir()).write_text('{"value": 1')
    repaired = causalrl.study(path=folder, **options)
    assert calls(log) == 5
    for table in (repaired, causalrl.study(**options)):
        pd.testing.assert_frame_equal(table, resumed, check_exact=True)


@pytest.mark.parametrize(
    "change",
    [
        {"gamma": 0.5},
        {"horizon": 2},
        {"effort": 0.3},
        {"people": 61},
        {"processes": {"p": causalrl.process(delta=2)}},
        {"processes": {"p": "spread"}},
        {"methods": {"m": above(1)}},
        {"methods": {"m": "random"}},
    ],
)
def test_other_settings_under_the_same_name_are_not_reused(tmp_path, change):
    options = {"processes": {"p": "linear"}, "methods": {"m": above(0)}, "seeds": 1, **QUICK}
    first = causalrl.study(path=tmp_path, **options)
    changed = causalrl.study(path=tmp_path, **options | change)
    assert len(list(tmp_path.iterdir())) == 2
    pd.testing.assert_frame_equal(changed, causalrl.study(**options | change))
    pd.testing.assert_frame_equal(first, causalrl.study(path=tmp_path, **options))


SOURCE = """
import numpy as np
CUT, UNUSED = np.array([1.0]), 1
class Helper:
    def twice(self, x):
        return 2 * x
def method(data, seed, kinds={"a", "b", "c"}):
    return lambda now: now > Helper().twice(CUT) + 3
"""


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("import numpy", "# A comment\nimport numpy", True),
        ("]), 1", "]), 2", True),
        ("[1.0]", "[1.5]", False),
        ("2 * x", "2 + x", False),
        ("+ 3", "+ 4", False),
        ('"c"', '"d"', False),
    ],
)
def test_a_method_is_known_by_what_it_computes(old, new, same):
    marks = []
    for source in (SOURCE, SOURCE.replace(old, new)):
        exec(source, scope := {"__name__": "__main__"})
        marks.append(Fingerprint(scope["method"]).digest)
    assert (marks[0] == marks[1]) == same


SCRIPT = """
import sys
import networkx as nx, pyro.distributions as dist, causalrl

graph = nx.DiGraph([("group", "state"), ("state", "reward"), ("action", "reward")])
scm = causalrl.SCM(graph, sensitive="group", action="action", reward="reward")
@scm.mechanism
def state(group):
    return dist.Normal(group.double(), 1.0)
@scm.mechanism
def reward(state, action):
    return state * action
scm.initial(state)
def method(data, seed):
    print("trained", file=sys.stderr)
    return causalrl.Rule(lambda now: now.group.isin({0, "a", "b"}) * 1)

if __name__ == "__main__":
    truth = scm.given(levels={"group": [0, 1], "action": [0, 1]})
    table = causalrl.study({"own": truth}, people=50, methods={"m": method}, seeds=2, horizon=2,
                           path="study", workers=2, progress=False)
    print(table.deployed_unfairness.round(6).tolist())
"""


def test_a_script_runs_on_two_cores_and_resumes_in_a_new_session(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    for hash_seed, trained in (("1", 2), ("2", 0)):
        done = subprocess.run(
            [sys.executable, "script.py"],
            cwd=tmp_path,
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            capture_output=True,
            text=True,
        )
        assert done.stdout == "[1.0, 1.0]\n", done.stderr
        assert done.stderr.count("trained") == trained


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"processes": "cubic"}, "Unknown process"),
        ({"processes": [causalrl.process()]}, "in a dict"),
        ({"methods": ["best"]}, "'fair', 'unaware'"),
        ({"methods": []}, "empty"),
        ({"people": [100, 0.5]}, "whole numbers"),
        ({"seeds": 0}, "seeds"),
        ({"gamma": 2}, "gamma"),
        ({"horizon": 2.5}, "horizon"),
        ({"workers": 0}, "workers"),
        ({"path": __file__}, "folder"),
    ],
)
def test_bad_settings_are_refused_before_any_work(options, message):
    with pytest.raises(causalrl.CausalRLError, match=message):
        causalrl.study(**options)


@pytest.mark.parametrize("progress", [True, False])
def test_progress_can_be_turned_off(capsys, progress):
    causalrl.study(methods="random", seeds=1, **QUICK | {"progress": progress})
    assert bool(capsys.readouterr().err) == progress


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    distributed = pytest.importorskip("distributed")
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=2,
            host="127.0.0.1",
            dashboard_address=None,
            local_directory=str(tmp_path_factory.mktemp("dask")),
            scheduler_kwargs={"allowed_failures": 1, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def test_an_audit_is_the_same_on_any_workers(client):
    data = causalrl.process().simulate(400, horizon=3)
    posterior = causalrl.SCM.default(data).fit(data, progress=False)
    policies = {"fair": causalrl.fqi(data, posterior), "rule": above(0)(data, 0)}
    serial, *others = (
        causalrl.audit(policies, posterior, data, workers=workers, progress=False).to_dict()
        for workers in (1, 2, client)
    )
    assert others == [serial, serial]


@pytest.fixture(params=[1, 2, "cluster"])
def workers(request):
    return request.getfixturevalue("client") if request.param == "cluster" else request.param


def test_each_warning_reaches_the_caller_once(workers):
    class Shaky(UserWarning):
        def __init__(self, what, why):
            super().__init__(f"{what}, {why}")

    def task():
        for _ in range(3):
            warn("ours")
            warnings.warn(Shaky("theirs", "too"), stacklevel=1)
            warnings.warn("old", DeprecationWarning, stacklevel=1)
            warnings.warn("unwanted", RuntimeWarning, stacklevel=1)

    with warnings.catch_warnings(record=True, action="always") as said:
        warnings.filterwarnings("ignore", category=RuntimeWarning, module=__name__)
        before = warnings.showwarning, list(warnings.filters)
        assert len(list(in_order(run([task] * 4, workers), set()))) == 4
        assert (warnings.showwarning, warnings.filters) == before
    assert [(x.category, str(x.message)) for x in said if x.filename == __file__] == [
        (causalrl.CausalRLWarning, "ours"),
        (Shaky, "theirs, too"),
        (DeprecationWarning, "old"),
    ]


def test_effort_reaches_the_tasks_and_their_shortcuts_come_back_in_order(workers):
    def task(number):
        time.sleep(0.2 if number == 0 else 0)
        shortcut(f"cut {number}")
        return allowance(number)

    with ledger(3) as taken:
        tasks = [partial(task, number) for number in range(3)]
        assert list(in_order(run(tasks, workers), set())) == [0, 3, 6]
    assert taken == ["cut 0", "cut 1", "cut 2"]


def test_an_audit_gives_a_worker_s_warning_once(linear):
    caller = os.getpid()

    def rule(now):
        if os.getpid() != caller:
            warnings.warn("far away", FutureWarning, stacklevel=1)
        return (now.state > 0) * 1

    with pytest.warns(FutureWarning) as said:
        causalrl.audit(causalrl.Rule(rule), linear.posterior, linear.data, workers=2).to_dict()
    assert [str(x.message) for x in said].count("far away") == 1


@pytest.mark.parametrize("workers", [2, "cluster"], indirect=True)
def test_a_module_that_a_worker_lacks_is_named(workers, monkeypatch):
    monkeypatch.setitem(sys.modules, "only_here", module := types.ModuleType("only_here"))
    exec("def method(*_): pass", vars(module))
    methods = {"mine": module.method, "random": "random"}
    with pytest.warns(causalrl.CausalRLWarning, match="No module named 'only_here'.*workers=1"):
        table = causalrl.study(methods=methods, seeds=1, workers=workers, **QUICK)
    assert table.value.isna().tolist() == [True, False]
    with pytest.raises(causalrl.CausalRLError, match="No module named 'only_here'"):
        list(in_order(run([module.method] * 2, workers), set()))


def test_work_that_cannot_travel_is_refused():
    with pytest.raises(causalrl.CausalRLError, match=r"cannot be sent.*workers=1"):
        list(run([threading.Lock().locked] * 2, 2))


ORPHANS = """
import time
from causalrl._runtime.executor import run
for _ in run([lambda: None, lambda: time.sleep(100)], 2):
    print("under way", flush=True)
"""


@pytest.mark.skipif(os.name != "posix", reason="Only there do workers watch their caller.")
def test_workers_end_with_a_caller_that_is_killed():
    with subprocess.Popen([sys.executable, "-c", ORPHANS], stdout=subprocess.PIPE) as caller:
        assert caller.stdout.readline() == b"under way\n"
        children = psutil.Process(caller.pid).children(recursive=True)
        caller.kill()
        try:
            caller.communicate(timeout=60)  # The pipe closes when the last of them has ended.
        except subprocess.TimeoutExpired:
            for child in children:
                child.kill()
            raise
    assert len(children) >= 2


def test_a_task_that_kills_its_process_loses_no_other():
    tasks = [lambda: os._exit(1), lambda: "b", lambda: "c"]
    outcomes = dict(run(tasks, 2, survive=True))
    assert {k: x.result for k, x in outcomes.items()} == {0: None, 1: "b", 2: "c"}
    assert "process died" in outcomes[0].failure


def test_a_study_is_the_same_on_a_cluster_that_loses_a_worker(client, tmp_path):
    processes = {"linear": "linear", "coin": coin(2.0)}
    options = {"methods": {"unaware": "unaware", "rule": above(0)}, "seeds": 5, **QUICK}
    serial = causalrl.study(processes, workers=1, **options)
    assert serial.error.isna().all()
    whole = causalrl.study(processes, workers=client, **options)
    pd.testing.assert_frame_equal(whole, serial, check_exact=True)

    log, stopped = tmp_path / "log", []
    options["methods"]["rule"] = above(0, log, pause=0.3)

    def stop_one():
        deadline = time.monotonic() + 60
        while calls(log) < 2 and time.monotonic() < deadline:
            time.sleep(0.02)
        next(iter(client.cluster.workers.values())).process.process._process.kill()
        stopped.append(calls(log))

    (stopper := threading.Thread(target=stop_one)).start()
    survived = causalrl.study(processes, workers=client, **options)
    stopper.join()
    assert 2 <= stopped[0] < 10
    pd.testing.assert_frame_equal(survived, serial, check_exact=True)
