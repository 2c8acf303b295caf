"""Time reading, the default fit, FQI and an audit on real cohorts, beside an earlier commit.

    python benchmarks/cohorts.py --against 76939a1 [--methadone FILE] [--clinic FILE]

The cohort of `ward.py` is always run. Each run has a fresh process, and its imports are not timed.
"""

from __future__ import annotations

import argparse
import io
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pandas as pd
import ward
from run import measure

ROOT = Path(__file__).parents[1]
STAGES = ["preprocessing", "learning", "audit", "total"]
ROLES = {
    "methadone": {
        "id": "who",
        "time": "week",
        "sensitive": "race_ethnicity",
        "states": ["dose_mg", "days_dosed", "opioid_pos", "cocaine_pos"],
        "covariates": "age",
        "action": "action",
        "reward": "reward",
    },
    "clinic": ward.ROLES | {"states": ["pain", "positive", "lab"]},
    "ward": ward.ROLES,
}


def timed(source: Path, cohort: str, path: Path) -> dict[str, float]:
    """The fresh process inherits this one's path, and so imports causalrl from `source`."""
    sys.path.insert(0, str(source))
    try:
        return measure("ours", "cohort", path, ROLES[cohort])
    finally:
        sys.path.pop(0)


def unpack(commit: str, folder: Path) -> Path:
    command = ["git", "-C", str(ROOT), "archive", commit, "causalrl"]
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(command))) as archive:
        archive.extractall(folder, filter="data")
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--against", metavar="COMMIT", help="also time this commit")
    parser.add_argument("--methadone", type=Path, help="the methadone cohort")
    parser.add_argument("--clinic", type=Path, help="a cohort with states pain, positive and lab")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        files = {"methadone": options.methadone, "clinic": options.clinic}
        files["ward"] = Path(folder, "ward.csv")
        ward.follow(1000, 0).to_csv(files["ward"], index=False)
        sources = {"now": ROOT}
        if options.against:
            sources = {options.against: unpack(options.against, Path(folder))} | sources
        for cohort, path in ((name, path) for name, path in files.items() if path):
            runs = {name: timed(source, cohort, path) for name, source in sources.items()}
            table = pd.DataFrame(runs).T[STAGES].rename_axis(columns=cohort)
            if options.against:
                table.loc["times faster"] = table.iloc[0] / table.loc["now"]
            print(table.round(1).to_string(), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
