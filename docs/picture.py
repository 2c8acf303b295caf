"""Draw result.png, the README's picture."""

from pathlib import Path

from matplotlib import pyplot

import causalrl

data = causalrl.process("linear").simulate(500)
posterior = causalrl.SCM.default(data).fit(data)
policies = {"fair": causalrl.fqi(data, posterior), **causalrl.baselines(data)}
results = causalrl.audit(
    policies | {"logged care": causalrl.LoggedCare()}, posterior, data, tolerance=0.05
)

figure, (left, right) = pyplot.subplots(
    1, 2, figsize=(9, 3.3), width_ratios=(5, 4), layout="constrained"
)
causalrl.plots.frontier(results, ax=left)
causalrl.plots.decisions(results, "state", ax=right)
figure.savefig(Path(__file__).with_name("result.png"), dpi=110, metadata={"Software": None})
