"""PyCFRL 0.3.2's tutorial workflow, timed stage by stage."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import torch
from pycfrl.agents import FQI
from pycfrl.environment import SimulatedEnvironment
from pycfrl.evaluation import evaluate_fairness_through_model, evaluate_reward_through_fqe
from pycfrl.preprocessor import SequentialPreprocessor
from pycfrl.reader import read_trajectory_from_csv
from sklearn.model_selection import train_test_split
from stopwatch import Stopwatch


def workflow(path: Path) -> dict[str, float]:
    np.random.seed(10)  # noqa: NPY002 (PyCFRL draws from the global generators)
    torch.manual_seed(10)
    watch = Stopwatch()
    *everyone, _ = read_trajectory_from_csv(
        str(path), ["z1"], ["state1"], "action", "reward", "ID", T=10
    )
    parts = train_test_split(*everyone, test_size=0.2)
    (zs, states, actions, rewards), held_out = parts[::2], parts[1::2]
    preprocessor = SequentialPreprocessor([[0], [1]], 2, cross_folds=5, reg_model="nn")
    fair_states, fair_rewards = preprocessor.train_preprocessor(zs, states, actions, rewards)
    watch.lap("preprocessing")
    agent = FQI(num_actions=2, model_type="nn", preprocessor=preprocessor)
    agent.train(zs, fair_states, actions, fair_rewards, max_iter=100, preprocess=False)
    watch.lap("learning")
    environment = SimulatedEnvironment(2, state_model_type="nn", reward_model_type="nn")
    environment.fit(*everyone)
    evaluate_reward_through_fqe(*held_out, policy=agent, model_type="nn")
    evaluate_fairness_through_model(environment, *held_out[:3], policy=agent)
    watch.lap("audit")
    figures = watch.finish()

    z, state, action = zs[:1], states[:1], actions[:1, 0]
    agent.act(z, state[:, 0])
    calls = []
    for _ in range(200):
        watch = Stopwatch()
        agent.act(z, state[:, 1], state[:, 0], action)
        calls.append(watch.finish()["total"])
    return figures | {"decision": float(np.median(calls))}
