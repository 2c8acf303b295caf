"""Each person's log likelihood, and predictions of their records, draw by draw."""

from __future__ import annotations

import numpy as np
import torch

from causalrl.data import Trajectories
from causalrl.inference.latent import Marginal, tied
from causalrl.inference.objective import Objective
from causalrl.scm.model import Draws
from causalrl.scm.panel import Cells, Panel


def _whole_cells(panel: Panel, name: str) -> Cells:
    """The rows with no gap in any possible parent, which are the same under every graph."""
    schema, node = panel.data.schema, panel.model.equations[name].node
    whole = np.ones(panel.data.present.shape, bool)
    if node not in panel.model.baseline:
        whole = ~np.any([panel.gaps(state) for state in schema.states], 0)
        acted = whole & ~panel.gaps(schema.action) if schema.action else whole
        before = np.pad(acted, ((0, 0), (1, 0)), constant_values=True)[:, :-1]
        whole = before & (whole if node in schema.states else acted & ~panel.gaps(node))
    person, step = np.nonzero(panel.governed(name, panel.model.equations) & whole)
    parents = [p for p in panel.model.equations[name].parents if p not in panel.model.graph.latent]
    return panel.known(parents, (person, step))


@torch.no_grad()
def log_likelihood(draws: Draws, data: Trajectories) -> np.ndarray:
    """(draw, person), over the completely recorded transitions, with latent traits summed out."""
    model, panel = draws.model, Panel.of(draws.model, data)
    together = tied(model)
    alone = [
        n for n, e in model.equations.items() if n not in together and e.node != model.schema.action
    ]
    plain, marginal = Objective(panel, alone), Marginal(panel, together) if together else None
    for objective in filter(None, (plain, marginal)):
        objective.cells = [_whole_cells(panel, name) for name in objective.names]
    total = np.zeros((len(draws), len(data)))
    for k, row in enumerate(total):
        parameters = {site: values[k] for site, values in draws.parameters.items()}
        for density, (person, _) in zip(
            plain.terms(parameters, plain.rows)[0], plain.cells, strict=True
        ):
            row += np.bincount(person, density.numpy(), len(data))
        if marginal:
            row += marginal.by_person(parameters)[0].numpy()
    return total


@torch.no_grad()
def predictions(draws: Draws, panel: Panel, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Each node drawn afresh given its recorded parents: (draw, person, step)."""
    model, drawn = draws.model, dict[str, np.ndarray]()
    for name, equation in model.equations.items():
        cells = panel.known(equation.parents, panel.cells(name))
        if equation.node in (*model.states, *model.outcomes) and len(cells[0]):
            noise = torch.from_numpy(
                rng.standard_normal((len(draws), len(cells[0]), equation.rule.width))
            )
            values = drawn.setdefault(
                equation.node, np.full((len(draws), *panel.data.present.shape), np.nan)
            )
            values[:, cells[0], cells[1]] = equation.replay(
                draws.parameters, panel.rows(equation.parents, cells), noise
            )
    return drawn
