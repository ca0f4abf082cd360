"""Tests survey weights, in training and in averages."""

import numpy as np
import pytest
from tables import BOTH_PLANS, PLANS, panel, panel_fit, quick_estimate

from ctfast import InputError


def test_training_follows_the_weights():
    """The treatment's effect is 2 in half of the units and -2 in the others, and nothing tells
    them apart."""
    table = panel(range(2), 600)
    kind = table["id"] % 2
    table["y"] = (4 * kind - 2) * table["a"].shift(fill_value=0) * table["t"] + table["x"] / 9
    model = panel_fit(table.assign(w=1 + 8 * kind), weights="w", epochs=12, horizon=1)
    found = model.average_effect(table, BOTH_PLANS, 1, baseline="never", origins="first")
    assert found["y"].item() == pytest.approx(0.9 * 2 - 0.1 * 2, abs=0.35)


@pytest.mark.filterwarnings("ignore:the plan")
def test_an_average_takes_the_weights(model, table):
    table["w"] = table["id"].astype(int) % 3
    table["w"] = table["w"].mask(table["id"].duplicated())  # given once for each unit
    found = model.average_effect(table, PLANS, 4, baseline="on", weights="w")
    each = model.effect(table, PLANS, 4, baseline="on")["bp"].to_numpy().reshape(30, 4)
    np.testing.assert_allclose(found["bp"], np.average(each, 0, np.arange(30) % 3), rtol=1e-5)
    assert set(found["n"]) == {20}


def test_a_checkpoint_keeps_to_its_weights(tmp_path):
    table = panel().assign(w=lambda rows: 1 + rows["id"])
    panel_fit(table, weights="w", checkpoint=tmp_path / "checkpoint")
    with pytest.raises(InputError, match="another table"):
        panel_fit(table, resume=tmp_path / "checkpoint")


@pytest.mark.parametrize(
    ("option", "column", "message"),
    [
        ("weights", lambda x: x["id"] - 1, "is -1 in data row 1"),
        ("weights", lambda x: x["id"] + np.inf, "is inf in data row 1"),
        ("weights", lambda x: 0 * x["id"], "0 for every unit"),
        ("weights", lambda x: x["t"], "several values for unit 0"),
        ("weights", lambda x: x["id"].mask(x["id"] == 3), "is empty for unit 3"),
        ("weights", "heavy", "must hold numbers"),
        ("cluster", lambda x: x["t"], "several values for unit 0"),
        ("cluster", lambda x: x["id"].mask(x["id"] == 3), "is empty for unit 3"),
        ("cluster", "one site", "2 folds need at least as many"),
    ],
)
def test_a_bad_column_is_refused(option, column, message):
    with pytest.raises(InputError, match=message):
        quick_estimate(panel().assign(w=column), **{option: "w"})
