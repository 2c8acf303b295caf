"""The recorded share of people whose process has not ended (Kaplan and Meier 1958)."""

from __future__ import annotations

import numpy as np
import pandas as pd

from causalrl._runtime.seeds import Stream, stream
from causalrl._runtime.torch_state import one_thread
from causalrl.constants.work import RECORD_RESAMPLES
from causalrl.data import Trajectories
from causalrl.evaluation.resampling import resampled_sums, with_intervals


@one_thread()
def kaplan_meier(data: Trajectories, seed: int) -> pd.DataFrame:
    """The product-limit estimate after each step at which anyone was `at_risk`, with an interval
    from resampling people or sites. Whoever leaves without an ending is censored."""
    flags = data.known[str(data.schema.terminal)]
    at_risk = data.decisions & ~np.isnan(flags)
    steps = np.flatnonzero(at_risk.any(0))
    table = np.stack([at_risk & data.ends, at_risk], 1)[..., steps] * data.mass[:, None, None]
    sums = resampled_sums(data, table, RECORD_RESAMPLES, stream(seed, Stream.KAPLAN_MEIER))
    survival = (1 - sums[:, 0] / sums[:, 1]).cumprod(1)
    curve = with_intervals(survival, pd.Index(steps, name="step"))
    return curve.assign(at_risk=at_risk.sum(0)[steps])
