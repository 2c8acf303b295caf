"""Bringing the content of an older file up to the present version, one version at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Tree = dict[str, Any]


def _model_2(model: Tree) -> None:
    """Version 1 listed default and own mechanisms apart, and had no stages."""
    nodes, model["mechanisms"] = {*model["graph"]["nodes"], model["schema"]["action"]}, {}
    for name, form in model.pop("defaults").items():
        model["mechanisms"][name] = {
            "declared": None,
            "class": "Default",
            "form": form,
            "probe": None,
        }
    for name, probe in model.pop("own").items():
        place = [name, None] if name in nodes else [name.removesuffix(".initial"), "initial"]
        model["mechanisms"][name] = {"declared": place, "class": None, "form": None, "probe": probe}
    model["graph"]["stages"] = {}


def _fair_inputs_2(model: Tree) -> list[list]:
    """Version 1 fixed them: states, covariates, the time if any equation read it, and traits."""
    read = {parent for probe in model["own"].values() for parent in probe["parents"]}
    for form in model["defaults"].values():
        read |= {x for one in form["regressions"] for term in one["terms"] for x in term["of"]}
    schema, time = model["schema"], ["time"] * ("time" in read)
    names = *schema["states"], *schema["covariates"], *time, *model["graph"]["latent"]
    return [[name, 0] for name in names]


def _to_2(saved: Tree) -> None:
    if saved["kind"] == "posterior":
        _model_2(saved["centre"])
        saved["fit"]["fitted_to"] = None
    for critic in saved.get("critics", ()):
        if "fair" in (states := critic["states"]):
            states |= {"inputs": _fair_inputs_2(states["fair"]), "stages": []}
            _model_2(states["fair"])


MIGRATIONS: tuple[Callable[[Tree], None], ...] = (_to_2,)
"""Each changes the content in place. The first starts from version 1."""
