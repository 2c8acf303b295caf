"""Tomorrow's tumour volume under each treatment, by `models/tumour.py` and by the default model.

    python benchmarks/tumour.py tumour.parquet

The file has a row for each patient and day, from the simulator of Melnychuk et al. (2022). Its
columns are id, day, type, volume, treatment and set, which is "train" or "test". Test rows also
have the next day's true volume under each treatment: after_none, after_chemo, after_radio and
after_both.
"""

from __future__ import annotations

import argparse
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
from stopwatch import Stopwatch

import causalrl

LARGEST = 1150.3
"""The volume, in cm³, at which a patient dies. Errors are published as percentages of it."""


def read(frame: pd.DataFrame) -> causalrl.Trajectories:
    return causalrl.Trajectories.from_frame(
        frame, id="id", time="day", sensitive="type", states="volume", action="treatment"
    )


def score(
    scm: causalrl.SCM, training: causalrl.Trajectories, test: pd.DataFrame
) -> dict[str, float]:
    """The root mean squared error, how often 90% intervals hold, and the seconds taken."""
    patients = read(test)
    rows = pd.MultiIndex.from_frame(test[["id", "day"]], names=["id", "time"])
    watch = Stopwatch()
    posterior = scm.fit(training, progress=False)
    watch.lap("fit, s")
    futures = {
        treatment: posterior.forecast(patients, do={"treatment": treatment})["volume"]
        for treatment in patients.schema.actions
    }
    watch.lap("forecasts, s")

    squares = []
    held = []
    for treatment, volumes in futures.items():
        draws = volumes.sel(ahead=1).stack(row=["id", "time"]).sel(row=rows).to_numpy()
        truth = test[f"after_{treatment}"].to_numpy()
        lower, upper = np.quantile(draws, [0.05, 0.95], 0)
        squares.append((draws.mean(0) - truth) ** 2)
        held.append((lower <= truth) & (truth <= upper))
    return {"error": 100 * np.sqrt(np.mean(squares)) / LARGEST, "held": np.mean(held)} | watch.laps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    frame = pd.read_parquet(parser.parse_args().file)
    training = read(frame[frame["set"] == "train"])
    models = {
        "models/tumour.py": runpy.run_path(str(Path(__file__).parents[1] / "models/tumour.py"))[
            "scm"
        ],
        "default": causalrl.SCM.default(training),
    }
    test = frame[frame["set"] == "test"]
    table = {name: score(scm, training, test) for name, scm in models.items()}
    print(pd.DataFrame(table).T.round(3).to_string())


if __name__ == "__main__":
    main()
