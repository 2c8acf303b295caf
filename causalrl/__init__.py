"""Counterfactually fair offline reinforcement learning, with honest intervals.

Each public name is imported on first use, so that the command's help does not wait for torch.
To add one, import it under `TYPE_CHECKING` and list it in `__all__`.
"""

from importlib import import_module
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
    from causalrl.qlearning.regression.learners import Neural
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


# Names are imported on first use, so that the command's help does not wait for torch.
_HOMES = {
    "api.audit": "audit off_policy_value",
    "api.models": "compare_models load",
    "api.posterior": "Posterior",
    "api.processes": "process",
    "api.results": "Audit Comparison",
    "api.scm": "SCM",
    "api.scores": "ScoreAudit audit_score",
    "api.training": "baselines fqi frontier",
    "api.trees": "decision_tree",
    "data": "Trajectories read",
    "errors": "CausalRLError CausalRLWarning DataError ModelError",
    "evaluation.estimate": "Estimate",
    "mechanisms.default": "Default",
    "model.bound": "Bound",
    "model.handlers": "shared",
    "model.mechanism": "Doubt Mechanism",
    "model.noise.rules": "NoiseRule",
    "policies.behaviour": "LoggedCare",
    "policies.preprocessor": "Preprocessor",
    "policies.protocol": "Policy",
    "policies.rules": "Rule",
    "qlearning.regression.learners": "Neural",
    "studies.runner": "study",
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names.split():
            return getattr(import_module(f"causalrl.{home}"), name)
    if name == "plots":
        return import_module("causalrl.report.plots")
    if name == "__version__":
        return import_module("importlib.metadata").version("causalrl-scm")
    raise AttributeError(f"module 'causalrl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "plots"]
