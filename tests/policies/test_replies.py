"""Reading what the user's code answers."""

import numpy as np

import causalrl
from causalrl.policies.preprocessor import UserEncoder


def test_features_that_pandas_reordered_go_to_their_own_rows(linear):
    class Sorted(causalrl.Preprocessor):
        def step(self, now, previous_action, memory):
            return now[["state"]].sort_values("state"), None

    (features,) = UserEncoder(Sorted()).histories(linear.data)
    np.testing.assert_array_equal(features, linear.data.values["state"])
