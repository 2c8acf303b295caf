"""What to do about a mechanism that fails a check. It goes by what the model already does."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from causalrl.errors import listing
from causalrl.evaluation.checks.check import Effect
from causalrl.model.model import Model


def advised(effects: Iterable[Effect], advice: str) -> Iterator[Effect]:
    """The effects, each with this advice."""
    return (effect._replace(advice=advice) for effect in effects)


def remedy(model: Model, nodes: Sequence[str], change: str) -> str:
    """How to mend these nodes' mechanisms. `change` is what a written one should be let do; a
    default one has already tried that."""
    equations = [equation for node in nodes for equation in model.equations_of(node)]
    written = list(dict.fromkeys(x.node for x in equations if x.declared or x.node in model.latent))
    if written:
        return f"Let the mechanism of {listing(written)} {change}."
    if not all(equation.mechanism.correlation_by_group for equation in equations):
        return "Fit without additive=True, which holds the noise to one normal for everyone."
    # Only a network keeps a default mechanism from being self-contained.
    plain = list(dict.fromkeys(x.node for x in equations if x.mechanism.self_contained))
    if plain:
        return (
            f"The default mechanism cannot follow this. Add a network, with SCM.default(data, "
            f"neural={plain[:4]!r}), or write a mechanism."
        )
    return "The default mechanism cannot follow this. Write one, or record a cause that is lacking."


def longer_memory(model: Model) -> str:
    """How to let the model read more of the past."""
    history = "" if model.history or model.summaries else "history=True, by "
    latent = "another latent node" if model.latent else "a latent node"
    return (
        f"Something lasts or changes that the model lacks. Let that variable read more of the "
        f"past: by {history}a longer lag (for a state x, the node x_prev2), or by {latent}, which "
        "is fixed for each person or, with a lag of its own, drifts."
    )
