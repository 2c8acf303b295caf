"""Bringing the content of an older file up to the present version, one version at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np

from causalrl.policies.serving.training_range import PlausibleRange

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


def _familiar_2(model: Tree) -> Tree:
    """Version 1 did not note it, but a default mechanism holds the range of each of its inputs."""
    schema, ranges = model["schema"], dict[str, list[float]]()
    for form in model["defaults"].values():
        for name, x in form["regressions"][0]["inputs"].items():
            if not x["levels"]:
                ends = [x["centre"] + x["spread"] * x[end] for end in ("low", "high")]
                ends = [math.exp(end) if x["log"] else end for end in ends]
                ends += ranges.get(name := name.removesuffix("_prev"), [])
                ranges[name] = [min(ends), max(ends)]
    entry, step = None, schema["clock"]["step"]
    # Numbers that start at 0 or 1 are taken to count from entry. Others may be a calendar.
    if "time" in ranges and schema["clock"]["origin"] is None and ranges["time"][0] <= step:
        first = max(math.ceil(ranges["time"][0] / step), 0) * step
        entry = {"usual": first, "late": 0.0, "latest": first}
    numeric = {x["name"] for x in schema["columns"] if x["levels"] is None}
    read = numeric & {*schema["states"], *schema["covariates"]}
    return {"ranges": {name: x for name, x in ranges.items() if name in read}, "entry": entry}


def _baseline_familiar_2(schema: Tree, basis: Tree) -> Tree:
    """A baseline has no model, but its basis holds the range of each of its features."""
    back = np.linalg.pinv(basis["axes"])
    ends = np.sort([back * basis["low"], back * basis["high"]], 0).sum(-1) + basis["centre"]
    columns = {column["name"]: column for column in schema["columns"]}
    ranges, feature = {}, 0
    for name in (*schema["states"], *schema["covariates"]):
        levels = columns[name]["levels"]
        if levels is None:
            ranges[name] = ends[:, feature].tolist()
        indicated = levels and len(levels) > 2 and not columns[name]["ordered"]
        feature += len(levels) if indicated else 1
    return {"ranges": ranges, "entry": None}


def _to_2(saved: Tree) -> None:
    if saved["kind"] == "posterior":
        _model_2(saved["centre"])
        saved["fit"]["fitted_to"] = None
    for critic in saved.get("critics", ()):
        if "fair" in (states := critic["states"]):
            saved["familiar"] = _familiar_2(states["fair"])
            states |= {"inputs": _fair_inputs_2(states["fair"]), "stages": []}
            _model_2(states["fair"])
        elif "familiar" not in saved and "basis" in critic["q"]:
            saved["familiar"] = _baseline_familiar_2(saved["schema"], critic["q"]["basis"])


def _to_3(saved: Tree) -> None:
    """Version 2 had no limits, and did not note when entry began or how crowded it was."""
    if not (familiar := saved.get("familiar")):
        return
    ranges = familiar["ranges"].items()
    familiar["limits"] = {name: asdict(PlausibleRange.around(*ends)) for name, ends in ranges}
    if entry := familiar["entry"]:
        closed = entry.get("closed")
        familiar["entry"] = {
            # On a calendar, a row at any time may follow a visit.
            "first": entry["usual"] if closed is None else -math.inf,
            "usual": entry["usual"] if closed is None else entry["latest"],
            "late": entry["late"],
            "crowd": 1.0,
            "closed": closed,
        }


MIGRATIONS: tuple[Callable[[Tree], None], ...] = (_to_2, _to_3)
"""Each changes the content in place. The first starts from version 1."""
