"""The parts of an audit as plain JSON values."""

from __future__ import annotations

from dataclasses import asdict
from importlib import metadata
from typing import Any

import pandas as pd

from causalrl.auditing.context import AuditContext


def in_full(audit: Any, *measures: str) -> dict[str, Any]:
    """An audit's estimates of these names as plain values, each with its two kinds of error."""
    estimates = {measure: getattr(audit, measure) for measure in measures}
    return {
        measure: x and x.summary() | {"mc_error": x.mc_error, "simulation_noise": x.noise}
        for measure, x in estimates.items()
    }


def records_of(table: pd.DataFrame) -> list[dict[str, Any]]:
    """A table's rows as plain values, each with its labels."""
    return table.reset_index().to_dict("records")


def verdict_record(audit: Any) -> dict[str, Any]:
    """The verdict of a policy's or a score's audit, and its grounds, as plain values."""
    return {
        "verdict": audit.verdict,
        "probability_within": audit.probability_within,
        "reasons": audit.reasons,
        "checks": list(map(asdict, audit.checks)),
        "shortcuts": audit.shortcuts,
    }


def provenance_of(context: AuditContext, shortcuts: list[str]) -> dict[str, Any]:
    """What it takes to reproduce an audit, as plain values."""
    schema = context.data.schema
    packages = ("causalrl-scm", "torch", "pyro-ppl", "numpy", "scipy", "pandas", "scikit-learn")
    return {
        "data_sha256": context.everyone.digest,
        **({"among": context.subgroup.text} if context.subgroup else {}),
        "people": len(context.data),
        "decisions": int(context.data.attended.sum()),
        "method": context.fit.method,
        "draws": len(context.fit.draws),
        "fit_seed": context.fit.seed,
        "seed": context.plan.seed,
        "effort": context.plan.effort,
        **(asdict(context.goal) if context.acts else {}),
        "tolerance": context.tolerance,
        **({"margin": schema.action_column.margin} if schema.dosed and context.acts else {}),
        "probability": context.required,
        "shortcuts": shortcuts,
        "versions": {package: metadata.version(package) for package in packages},
    }
