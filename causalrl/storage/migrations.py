"""Bringing the content of an older file up to the present version, one version at a time.

Migrations work on plain data with numbers of their own, so that no change to a class can change
what an old file means.
"""

from __future__ import annotations

import math

import numpy as np

from causalrl.storage.fields import Content


def _model_2(model: Content) -> None:
    """Version 1 listed default and own mechanisms apart, and had no stages."""
    nodes = *model["graph"]["nodes"], model["schema"]["action"]
    mechanisms = model["mechanisms"] = {
        name: {"declared": None, "class": "Default", "form": form, "probe": None}
        for name, form in model.pop("defaults").items()
    }
    for name, probe in model.pop("own").items():
        place = [name, None] if name in nodes else [name.removesuffix(".initial"), "initial"]
        mechanisms[name] = {"declared": place, "class": None, "form": None, "probe": probe}
    model["graph"]["stages"] = {}


def _fair_inputs_2(model: Content) -> list[list]:
    """Version 1 fixed a fair state's inputs: the states, the covariates, the time if any equation
    read it, and the latent traits."""
    read = {parent for probe in model["own"].values() for parent in probe["parents"]}
    for form in model["defaults"].values():
        for regression in form["regressions"]:
            read.update(*(term["of"] for term in regression["terms"]))
    schema = model["schema"]
    names = *schema["states"], *schema["covariates"], *read & {"time"}, *model["graph"]["latent"]
    return [[name, 0] for name in names]


def _training_range_2(model: Content) -> Content:
    """Version 1 had no training range, but a default mechanism holds that of each input."""
    schema = model["schema"]
    ranges: Content = {}
    for form in model["defaults"].values():
        for parent, scale in form["regressions"][0]["inputs"].items():
            if not scale["levels"]:
                name = parent.removesuffix("_prev")
                ends = [scale["centre"] + scale["spread"] * scale[end] for end in ("low", "high")]
                ends = [*(map(math.exp, ends) if scale["log"] else ends), *ranges.get(name, ())]
                ranges[name] = [min(ends), max(ends)]
    entry = None
    step = schema["clock"]["step"]
    # Numbers that start at 0 or 1 are taken to count from entry. Others may be a calendar.
    if "time" in ranges and schema["clock"]["origin"] is None and ranges["time"][0] <= step:
        first = max(math.ceil(ranges["time"][0] / step), 0) * step
        entry = {"usual": first, "late": 0.0, "latest": first}
    read = {*schema["states"], *schema["covariates"]}
    read -= {column["name"] for column in schema["columns"] if column["levels"]}
    return {"ranges": {name: ranges[name] for name in ranges if name in read}, "entry": entry}


def _baseline_range_2(schema: Content, basis: Content) -> Content:
    """A baseline has no model, but its basis holds the range of each of its features."""
    back = np.linalg.pinv(basis["axes"])
    ends = np.sort([back * basis["low"], back * basis["high"]], 0).sum(-1) + basis["centre"]
    columns = {column["name"]: column for column in schema["columns"]}
    ranges = {}
    feature = 0
    for name in schema["states"] + schema["covariates"]:
        levels = columns[name]["levels"]
        if levels is None:
            ranges[name] = ends[:, feature].tolist()
        has_indicators = levels and len(levels) > 2 and not columns[name]["ordered"]
        feature += len(levels) if has_indicators else 1
    return {"ranges": ranges, "entry": None}


def _to_2(saved: Content) -> None:
    """Version 2 added stages, a fair state's list of inputs, and the training range."""
    if saved["kind"] == "posterior":
        _model_2(saved["centre"])
        saved["fit"]["fitted_to"] = None
    for q_model in saved.get("critics", ()):
        states = q_model["states"]
        model = states.get("fair")
        if model:
            saved["familiar"] = _training_range_2(model)
            states.update(inputs=_fair_inputs_2(model), stages=[])
            _model_2(model)
        elif "familiar" not in saved and "basis" in q_model["q"]:
            saved["familiar"] = _baseline_range_2(saved["schema"], q_model["q"]["basis"])


def _limits_3(low: float, high: float) -> Content:
    """Values may lie two widths beyond a column's range, and codes for missing a fifth of one."""
    width = high - low or abs(high) or 1.0
    floor = 0.0 if low >= 0 else -math.inf
    return {
        "values": (low - 2 * width, high + 2 * width),
        "codes": (max(low - 0.2 * width, floor), high + 0.2 * width),
    }


def _to_3(saved: Content) -> None:
    """Version 2 had no limits, and did not note when entry began or how crowded it was."""
    training = saved.get("familiar")
    if not training:
        return
    training["limits"] = {name: _limits_3(*ends) for name, ends in training["ranges"].items()}
    entry = training["entry"]
    if entry:
        latest = entry.pop("latest", None)
        entry.update(first=entry["usual"], crowd=1.0)
        if entry.setdefault("closed", None) is not None:
            # On a calendar, a row at any time may follow a visit.
            entry.update(first=-math.inf, usual=latest)


MIGRATIONS = _to_2, _to_3
"""Each changes the content in place. The first starts from version 1."""
