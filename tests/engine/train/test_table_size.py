"""Tests the defaults that follow a table's size."""

import pytest

from ctfast.engine.train.settings import Settings


@pytest.mark.parametrize(("steps", "hidden"), [(10**5, 16), (10**6, 32), (10**7, 64), (10**10, 64)])
def test_the_default_width_follows_the_steps(steps, hidden):
    assert Settings.of({}, {}).sizes(50, steps)["hidden"] == hidden
    assert Settings.of({}, {"heads": 3}).sizes(50, steps)["hidden"] == 24


@pytest.mark.parametrize(("batches", "epochs"), [(100, 20), (1000, 5), (5000, 2), (10**5, 1)])
def test_a_huge_table_is_not_forced_through_five_epochs(batches, epochs):
    assert Settings.of({}, {}).with_duration(batches, 2000).epochs == epochs
