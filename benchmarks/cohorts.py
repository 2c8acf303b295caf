"""Time reading, the default fit, FQI and an audit on real cohorts, beside an earlier commit.

    python benchmarks/cohorts.py --against 76939a1 [--methadone FILE] [--clinic FILE]

The cohort of `ward.py` is always run. Each run has a fresh process, and its imports are not timed.
"""

from __future__ import annotations

import argparse
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import warnings
from pathlib import Path

import pandas as pd
import ward
from stopwatch import Stopwatch

import causalrl

ROOT = Path(__file__).parents[1]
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


def workflow(cohort: str, path: Path) -> dict[str, float]:
    """Seconds by stage, for whichever causalrl this process imported."""
    watch = Stopwatch()
    data = causalrl.read(path, **ROLES[cohort])
    posterior = causalrl.SCM.default(data).fit(data, draws=200, progress=False)
    watch.lap("fit")
    policy = causalrl.fqi(data, posterior, progress=False)
    watch.lap("fqi")
    causalrl.audit(policy, posterior, data, progress=False)
    watch.lap("audit")
    return watch.finish()


def in_fresh_process(source: Path, cohort: str, path: Path) -> dict[str, float]:
    command = [sys.executable, __file__, "--only", cohort, str(path)]
    places = os.environ | {"PYTHONPATH": str(source)}
    return json.loads(
        subprocess.run(command, env=places, check=True, stdout=subprocess.PIPE).stdout
    )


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
    parser.add_argument("--only", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        warnings.simplefilter("ignore")
        print(json.dumps(workflow(options.only[0], Path(options.only[1]))))
        return
    with tempfile.TemporaryDirectory() as folder:
        files = {"methadone": options.methadone, "clinic": options.clinic}
        files["ward"] = Path(folder, "ward.csv")
        ward.follow(1000, 0).to_csv(files["ward"], index=False)
        sources = (
            {options.against: unpack(options.against, Path(folder))} if options.against else {}
        )
        for cohort, path in ((name, path) for name, path in files.items() if path):
            runs = {
                name: in_fresh_process(source, cohort, path)
                for name, source in (sources | {"now": ROOT}).items()
            }
            table = pd.DataFrame(runs).T.drop(columns="cpu").rename_axis(columns=cohort)
            if options.against:
                table.loc["times faster"] = table.iloc[0] / table.loc["now"]
            print(table.round(1).to_string(), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
