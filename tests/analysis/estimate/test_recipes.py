"""The recipes in the docs run as they are written, and give what can be worked out by hand."""

import re
from functools import partial

import numpy as np
import pandas as pd
import pytest
from tables import TESTS, panel

import ctfast


@pytest.mark.filterwarnings("ignore:the records say too little")
def test_the_recipes(monkeypatch):
    monkeypatch.setattr(ctfast, "estimate", partial(ctfast.estimate, epochs=1, folds=2))
    table = panel(range(4), 3000).assign(sex=lambda x: np.where(x["id"] % 2, "f", "m"))
    table["a"] = table["a"].groupby(table["id"]).transform("first")
    hazard = 0.2 - 0.15 * table["a"] * (table["sex"] == "f")
    table["died"] = 1 * (np.random.default_rng(1).random(len(table)) < hazard)
    table = table[table.groupby("id")["died"].cumsum() == table["died"]]
    wide = table.pivot(index=["id", "sex"], columns="t", values=["a", "x", "died"])
    wide.columns = [f"{name}{t}" for name, t in wide.columns]
    found = {"table": table, "imputed": [table, table], "wide": wide.reset_index()}
    text = (TESTS.parent / "docs/recipes.md").read_text("utf-8")
    exec("\n".join(re.findall("```python(.*?)```", text, re.DOTALL)), found)

    lived = (1 - table["died"]).groupby([table["a"], table["id"]]).sum()
    error = np.hypot(lived[0].sem(), lived[1].sem())
    assert found["steps_gained"] == pytest.approx(lived[1].mean() - lived[0].mean(), abs=error)
    assert found["its_error"] == pytest.approx(error, rel=0.1)
    assert found["z"] < -5
    last = found["result"].effects.query("scale == 'difference'").iloc[-1]
    assert (found["pooled"], found["pooled_error"]) == pytest.approx(list(last[["estimate", "se"]]))
    assert found["intention"].effects["estimate"][3] == pytest.approx(last["estimate"], abs=0.02)
    assert found["graced"].support["followers"][4] == 3000
    columns = ["id", "t", "a", "x", "died"]
    long = found["long"].sort_values(["id", "t"])
    np.testing.assert_array_equal(pd.DataFrame(long)[columns], table[columns])
