"""Counterfactually fair offline reinforcement learning, with honest intervals.

Each public name is imported on first use, so that the command's help does not wait for torch.
To add one, import it under `TYPE_CHECKING` and list it in `__all__`.
"""

import ast
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from causalrl.api.audit import audit, off_policy_value
    from causalrl.api.models import compare_models, load
    from causalrl.api.posterior import Posterior
    from causalrl.api.processes import process
    from causalrl.api.results import Audit, Comparison
    from causalrl.api.scm import SCM
    from causalrl.api.scores import ScoreAudit, audit_score
    from causalrl.api.training import baselines, fqi, frontier
    from causalrl.api.trees import decision_tree
    from causalrl.data import Trajectories, read
    from causalrl.errors import CausalRLError, CausalRLWarning, DataError, ModelError
    from causalrl.evaluation.estimate import Estimate
    from causalrl.mechanisms.default import Default
    from causalrl.model.bound import Bound
    from causalrl.model.handlers import shared
    from causalrl.model.mechanism import Doubt, Mechanism
    from causalrl.model.noise.rules import NoiseRule
    from causalrl.policies.behaviour import LoggedCare
    from causalrl.policies.preprocessor import Preprocessor
    from causalrl.policies.protocol import Policy
    from causalrl.policies.rules import Rule
    from causalrl.qlearning.learners import Neural
    from causalrl.studies.runner import study

__all__ = [
    "SCM",
    "Audit",
    "Bound",
    "CausalRLError",
    "CausalRLWarning",
    "Comparison",
    "DataError",
    "Default",
    "Doubt",
    "Estimate",
    "LoggedCare",
    "Mechanism",
    "ModelError",
    "Neural",
    "NoiseRule",
    "Policy",
    "Posterior",
    "Preprocessor",
    "Rule",
    "ScoreAudit",
    "Trajectories",
    "audit",
    "audit_score",
    "baselines",
    "compare_models",
    "decision_tree",
    "fqi",
    "frontier",
    "load",
    "off_policy_value",
    "process",
    "read",
    "shared",
    "study",
]


# The imports above never run. They are read here for the module that defines each name.
_HOMES = {
    alias.name: node.module
    for node in ast.walk(ast.parse(Path(__file__).read_bytes()))
    if isinstance(node, ast.ImportFrom)
    for alias in node.names
}


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module(str(_HOMES[name])), name)
    if name == "plots":
        return import_module("causalrl.report.plots")
    if name == "__version__":
        return import_module("importlib.metadata").version("causalrl-scm")
    raise AttributeError(f"module 'causalrl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "plots"]
