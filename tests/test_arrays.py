"""Tests a dataset of arrays against the table that it stands for."""

import numpy as np
import pytest
import torch
from tables import panel
from test_prepare import ON, PANEL, SIZES, assert_same_weights

import ctfast


@pytest.mark.parametrize("kind", [np.asarray, torch.tensor])
def test_arrays_give_the_model_and_answers_of_their_table(kind):
    table = panel().assign(age=lambda x: x.id * 1.0, x=lambda x: x.x.mask(x.index % 5 == 0))
    a, y, x, age = (table[name].to_numpy().reshape(20, 8) for name in ("a", "y", "x", "age"))
    lengths = 4 + np.arange(20) % 5
    y = np.where(np.arange(8) < lengths[:, None], y, np.inf)
    data = ctfast.Dataset.from_arrays(
        treatments={"a": kind(a)},
        outcomes=kind(y[..., None]),
        covariates=kind(x),
        static=kind(age[:, :1]),
        lengths=kind(lengths),
    )
    table = table[table.t < lengths[table.id]]
    got, want = ctfast.fit(data, **SIZES), ctfast.fit(table, **PANEL, static="age", **SIZES)
    assert_same_weights(got, want)
    np.testing.assert_array_equal(
        got.predict(data, ON, 2)["outcome0"], want.predict(table, ON, 2).y
    )
    np.testing.assert_array_equal(got.evaluate(data, 2)["rmse"], want.evaluate(table, 2)["rmse"])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"outcomes": np.ones((3, 5, 1))}, r"outcomes must be \[units, steps, width\]"),
        ({"static": np.ones((2, 1))}, r"static must be \[units, width\]"),
        ({"lengths": [4, 0, 2]}, "lengths must hold 3 whole numbers from 1 to 4"),
        ({"covariates": [["low"]]}, "covariates must be an array or a tensor of numbers"),
        ({"outcomes": {"time": np.ones((3, 4))}}, "two columns are called 'time'"),
    ],
)
def test_bad_arrays_are_refused(arrays, message):
    with pytest.raises(ctfast.InputError, match=message):
        ctfast.Dataset.from_arrays(treatments=np.ones((3, 4, 2)), **arrays)
