"""Synthetic tables for the tests of column types and of the quantile transform."""

import numpy as np
import pandas as pd
from scipy import stats

SMALL_MIXTURE = {"method": "light_sb", "components": 1, "steps": 20}
SMALL_MIXTURE |= {"backward": False, "check": False}
SMALL_NETWORK = {"width": 16, "depth": 2, "steps": 60, "batch_size": 128, "check": False}


def create_patients(endpoint, row_count=2000):
    """Return a table with a column of each type, whose distributions depend on `endpoint`."""
    rng = np.random.default_rng([endpoint, row_count])
    return pd.DataFrame(
        {
            "height": rng.normal(170 + 5 * endpoint, 8, row_count),
            "marker": rng.lognormal(endpoint, 1 + endpoint / 2, row_count),
            "visits": rng.poisson(1 + 3 * endpoint, row_count),
            "cost": rng.lognormal(5, 0.5, row_count)
            * (rng.random(row_count) < 0.4 + 0.3 * endpoint),
            "fraction": rng.beta(0.7, 3 - 2 * endpoint, row_count),
            "grade": 1 + rng.binomial(4, 0.3 + 0.4 * endpoint, row_count),
            "male": rng.binomial(1, 0.5, row_count),
            "cured": rng.binomial(1, 0.1 + 0.5 * endpoint, row_count),
            "cluster": rng.normal(rng.choice([-3, 3], row_count), 0.3),
        }
    )


def create_lognormal_table(log_median, row_count=2000):
    """Return two independent log-normal columns."""
    x = np.random.default_rng(log_median).lognormal(log_median, 0.5, (row_count, 2))
    return pd.DataFrame(x, columns=["a", "b"])


def assert_marginals_match(output, target, max_distance=0.05):
    """Assert that each numeric column is within a Kolmogorov distance of the target's."""
    for name in target.select_dtypes("number"):
        assert stats.ks_2samp(output[name], target[name], method="asymp")[0] < max_distance, name
