"""The time that a model with latent nodes takes, beside the default model's on the same data.

python benchmarks/hidden_states.py --steps 8 80
"""

from __future__ import annotations

import argparse
import runpy
from pathlib import Path

import pandas as pd
from stopwatch import Stopwatch

import causalrl

MODELS = Path(__file__).parents[1] / "models"
PEOPLE = 500


def seconds(scm: causalrl.SCM, data: causalrl.Trajectories) -> dict[str, float]:
    watch = Stopwatch()
    posterior = scm.fit(data, progress=False)
    watch.lap("fit")
    policy = causalrl.fqi(data, posterior, progress=False)
    watch.lap("fqi")
    causalrl.audit(policy, posterior, data, progress=False)
    watch.lap("audit")
    return watch.finish()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, nargs="+", default=[8])
    lengths = parser.parse_args().steps
    small = causalrl.process("linear").simulate(100)
    seconds(causalrl.SCM.default(small), small)  # The first use loads the kernels.
    table = {}
    for name in "hidden_state", "confounded":
        file = runpy.run_path(str(MODELS / f"{name}.py"))
        truth = file["scm"].given(file["parameters"], levels=file["levels"])
        for steps in lengths:
            data = truth.simulate(PEOPLE, horizon=steps)
            table[name, steps, "own"] = seconds(file["scm"], data)
            table[name, steps, "default"] = seconds(causalrl.SCM.default(data), data)
    print(pd.DataFrame(table).T.round(1).to_string())


if __name__ == "__main__":
    main()
