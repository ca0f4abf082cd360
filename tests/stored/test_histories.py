"""The training table is known again, and no other is taken for it."""

import pytest
from tables import FORMATS, clinic

import ctfast
from ctfast.data.table.schema import Histories


def is_training_table(model, table):
    schema = model._schema
    return model._fitted.kept(Histories.of(schema, schema.read(table))) is not None


def test_it_is_known_in_another_order_and_as_text(model, table, tmp_path):
    table[::-1].to_csv(tmp_path / "t.csv", float_format="%.12g")
    assert is_training_table(model, tmp_path / "t.csv")


@pytest.mark.parametrize("name", ["bp", "size", "hr", "age", "dose"])
def test_a_table_that_rises_and_falls_alike_is_another(model, table, name):
    assert not is_training_table(model, table.assign(**{name: table[name] + 1}))


def test_an_older_model_tells_them_apart_too():
    model, table = ctfast.load(FORMATS / "v3.safetensors"), clinic(90)
    assert is_training_table(model, table)
    assert not is_training_table(model, table.assign(bp=table["bp"] + 1))
