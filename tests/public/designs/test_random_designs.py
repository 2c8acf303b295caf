"""Any design gives a result or the package's own error, and most give a result."""

import inspect

import pytest
from random_designs import Study, run

import causalrl

SEEDS = range(8)


@pytest.mark.filterwarnings("ignore::causalrl.CausalRLWarning")
@pytest.mark.long
def test_most_random_designs_go_from_the_table_to_a_served_decision(tmp_path):
    refusals = {seed: said for seed in SEEDS if (said := run(seed, tmp_path))}
    assert len(refusals) <= len(SEEDS) / 3, refusals
    assert all(said.startswith("read:") for said in refusals.values()), refusals


def test_the_designs_draw_on_every_keyword():
    studies = (Study(seed).keywords.items() for seed in range(150))
    drawn = {keyword for keywords in studies for keyword, value in keywords if value}
    of_files = {"path", "sheet", "dayfirst", "decimal", "encoding"}
    assert drawn | of_files == set(inspect.signature(causalrl.read).parameters)
