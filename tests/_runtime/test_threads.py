"""The same seed gives the same bits, however many threads there are."""

import threading
import warnings
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from cohorts import chain, load, table

import causalrl
from causalrl._runtime import threads as our_threads
from causalrl._runtime.shortcuts import allowance, ledger, shortcut
from causalrl._runtime.threads import side_by_side
from causalrl._runtime.torch_state import one_thread
from causalrl.errors import warn


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def figures(count):
    with threads(count):
        settings = torch.__config__.parallel_info()
        data = causalrl.process("linear").simulate(400, seed=1)
        posterior = causalrl.SCM.default(data).fit(data, draws=20)
        policy = causalrl.fqi(data, posterior)
        result = causalrl.audit(policy, posterior, data, workers=1)
        found = {
            **posterior.parameters,
            "fair states": posterior.fair_table(data).select_dtypes("number"),
            "chances": policy.action_probabilities(data),
            "unfairness": result.unfairness.draws,
            "value": result.value.draws,
        }
        assert torch.__config__.parallel_info() == settings
    return found


def test_the_callers_thread_count_changes_no_figure_and_is_kept():
    one, two = figures(1), figures(2)
    for name in one:
        np.testing.assert_array_equal(one[name], two[name], err_msg=name)


def test_an_error_gives_the_threads_back():
    with threads(3):
        settings = torch.__config__.parallel_info()
        with pytest.raises(ZeroDivisionError), one_thread(), one_thread():
            _ = 1 / 0
        assert torch.__config__.parallel_info() == settings


@pytest.fixture
def cores(monkeypatch):
    return lambda count: monkeypatch.setattr(our_threads, "free_cores", lambda: count)


def gappy():
    rng = np.random.default_rng(0)
    group, action = rng.integers(2, size=150), rng.integers(3, size=(150, 4))
    state = chain(rng.normal(size=(150, 5)) + group[:, None])
    flag = np.where(rng.random(state.shape) < 0.1, np.nan, state + rng.normal(size=state.shape) > 1)
    reward = state[:, :4] * (action - 1) + rng.normal(size=action.shape)
    frame = table(group, state=state, flag=flag, action=action, reward=reward)
    return load(frame, states=["state", "flag"])


@pytest.mark.long
def test_our_own_threads_change_no_figure(cores):
    data, found = gappy(), []
    for count in 1, 3:
        cores(count)
        posterior = causalrl.SCM.default(data).fit(data, draws=20)
        policy = causalrl.fqi(data, posterior)
        result = causalrl.audit(policy, posterior, data)
        estimates = result.unfairness, result.deployed_unfairness, result.value
        found.append([*posterior.parameters.values(), *(x.draws for x in estimates)])
        found[-1].append(np.array([*posterior.shortcuts, *policy.shortcuts, *result.shortcuts]))
    for one, many in zip(*found, strict=True):
        np.testing.assert_array_equal(one, many)


def test_a_users_policy_is_asked_in_their_own_thread(linear, cores):
    seen = set()

    def rule(now):
        seen.add(threading.get_ident())
        return (now.state > 0).astype(int)

    cores(3)
    causalrl.audit(causalrl.Rule(rule), linear.posterior, linear.data, effort=0.2)
    assert seen == {threading.get_ident()}


def test_what_tasks_say_reaches_the_caller_in_their_order(cores):
    second_is_done = threading.Event()

    def task(number):
        assert number or second_is_done.wait(30)
        side_by_side([partial(say, f"task {number}{part}") for part in ".!"])
        second_is_done.set()
        return allowance(10)

    def say(words):
        warn(words)
        shortcut(words)

    cores(2)
    with ledger(3) as taken, warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert side_by_side([partial(task, 0), partial(task, 1)]) == [30, 30]
    assert taken == [str(x.message) for x in said] == ["task 0.", "task 0!", "task 1.", "task 1!"]
    assert {x.filename for x in said} == {__file__}


def test_a_task_that_fails_leaves_no_thread_and_no_limit(cores):
    cores(2)
    with threads(3):
        before = threading.active_count(), torch.__config__.parallel_info()
        with pytest.raises(ZeroDivisionError):
            side_by_side([lambda: 1 / 0, *[lambda: side_by_side([list] * 9)] * 9])
        assert (threading.active_count(), torch.__config__.parallel_info()) == before
        assert torch.is_grad_enabled()
