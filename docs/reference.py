"""Write api.md from the docstrings."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

import causalrl
from causalrl.policies.protocol import CodedPolicy

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """# API reference

Built from the docstrings by `python docs/reference.py`. The names here are the public ones, and
they keep working in later releases. Anything else may change.
"""
CONSTRUCTED = {
    "SCM",
    "Rule",
    "LoggedCare",
    "Neural",
    "Default",
    "Doubt",
    "Environment",
    "FairObservations",
}
INTERNAL = {
    "context",
    "values",
    "present",
    "start",
    "conform",
    "choices",
    "followed",
    "acted",
    "taken",
    "attended",
    "times",
}
RETURNED = {
    "model.mechanism": "Observations",
    "model.bound": "FittedRows LogPosterior EstimatingEquations",
    "evaluation.checks.check": "Check",
    "evaluation.off_policy.estimators": "OffPolicy",
    "auditing.sensitivity": "Sensitivity",
    "policies.protocol": "Certificate",
    "qlearning.greedy": "Convergence",
    "qlearning.confident": "Improvement",
    "policies.serving.server": "Decision",
    "policies.tree": "Tree",
}
BRIDGES = {
    "gymnasium": ("Environment", "FairObservations"),
    "d3rlpy": ("to_dataset", "to_policy"),
    "pycfrl": ("to_policy",),
}


def _call(name: str, function: Any) -> str:
    signature = inspect.signature(function)
    bare = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    return f"{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}"


def _members(kind: type) -> Iterator[tuple[str, str]]:
    """The public attributes and methods, as written in the class and its own bases."""
    bases = [b for b in kind.__mro__ if b.__module__.startswith("causalrl")]
    for base in reversed(bases):
        body = ast.parse(inspect.getsource(base)).body[0].body
        for node, after in pairwise([*body, None]):
            if isinstance(node, ast.AnnAssign) and not node.target.id.startswith("_"):
                described = isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant)
                yield node.target.id, inspect.cleandoc(after.value.value) if described else ""
            elif isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
                member = getattr(kind, node.name)
                name = _call(node.name, member) if callable(member) else node.name
                yield name, ast.get_docstring(node) or ""


def _entry(name: str, thing: Any) -> Iterator[str]:
    callable_ = inspect.isfunction(thing) or name in CONSTRUCTED
    yield f"### {name}\n"
    if callable_:
        yield f"`{_call(name, thing)}`\n"
    yield inspect.getdoc(thing) + "\n"
    # Default has the members of Mechanism and no others.
    members = list(_members(thing)) if inspect.isclass(thing) and name != "Default" else []
    if members and issubclass(thing, causalrl.Policy) and thing is not causalrl.Policy:
        inherited = {member.split("(")[0] for member, _ in _members(CodedPolicy)}
        members = [x for x in members if x[0].split("(")[0] not in inherited]
    for member, words in members:
        if member.split("(")[0] not in INTERNAL or (name, member) == ("Audit", "values"):
            yield f"- `{member}`{': ' + ' '.join(words.split()) if words else ''}"
    if members:
        yield ""


def page() -> str:
    sections = {
        "causalrl": {name: getattr(causalrl, name) for name in causalrl.__all__},
        "What they return": {
            name: getattr(import_module(f"causalrl.{module}"), name)
            for module, names in RETURNED.items()
            for name in names.split()
        },
        "Plots": {name: getattr(causalrl.plots, name) for name in causalrl.plots.__all__},
    }
    for bridge, names in BRIDGES.items():
        module = import_module(f"causalrl.interop.{bridge}")
        sections[module.__name__] = {name: getattr(module, name) for name in names}
    lines = [INTRODUCTION]
    for title, things in sections.items():
        lines += [f"## {title}\n", *(line for entry in things.items() for line in _entry(*entry))]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
