"""A declared model as text."""

from __future__ import annotations

from causalrl.errors import listing
from causalrl.model.specification import INITIAL, Specification


def describe(spec: Specification, families: dict[str, str]) -> str:
    """A line for each node that has causes or a mechanism, and for each permitted edge."""
    graph = spec.graph
    kinds = {node: f"default {family}" for node, family in families.items()}
    kinds |= dict.fromkeys(graph.latent, "latent")
    kinds |= dict.fromkeys(graph.sensitive, "attribute")
    kinds |= {node: "own" for node, when in spec.mechanisms if when != INITIAL}
    lines = [f"SCM with sensitive {listing(graph.sensitive)}"]
    for node in graph.ordered(graph.dag):
        kind = kinds.get(node, "default")
        parents = graph.parents(node)
        if parents or kind in ("latent", "own"):
            if node in graph.stages:
                kind += f", at stages {listing(graph.stages[node])}"
            lines.append(f"  {node} ({kind}) <- {', '.join(parents)}")
    lines += [f"  permitted: {cause} -> {effect}" for cause, effect in graph.permitted]
    return "\n".join(lines)
