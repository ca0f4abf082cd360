"""The tutorial's code runs, and finds what its text says."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_the_tutorial_reaches_the_true_effect(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(ROOT / "examples/ward.py")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    names = {}
    with pytest.warns(UserWarning, match="drive both.*'Pulse'") as caught:
        exec("\n".join(blocks), names)
    assert sum("learned little" not in str(x.message) for x in caught) == 1
    assert list(names["effect"]["Pressure"]) == pytest.approx([5, 5.5, 4.05, 1.96], abs=0.6)
    misled = names["paper"].average_effect("ward.csv", **names["question"])["Pressure"]
    assert misled.iloc[-1] < 1.96 - 1
    assert "1,500" in Path("ward.html").read_text("utf-8")
