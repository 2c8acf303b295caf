from types import SimpleNamespace

import pytest

import causalrl


@pytest.fixture(scope="session")
def linear():
    """The linear benchmark: its truth, 400 people, their posterior and the fair policy."""
    truth = causalrl.process("linear")
    data = truth.simulate(400, seed=1)
    posterior = causalrl.SCM.default(data).fit(data, seed=0)
    policy = causalrl.fqi(data, posterior, seed=0)
    return SimpleNamespace(
        truth=truth, data=data, frame=data.to_frame(), posterior=posterior, policy=policy
    )
