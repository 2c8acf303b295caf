"""The same seed gives the same bits, however many threads the caller gave torch."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch

import causalrl
from causalrl.parallel import one_thread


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
