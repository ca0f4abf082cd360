"""Time and memory against the length of a sequence, and against the rows of a table."""

from pathlib import Path

import pytest
from matplotlib.figure import Figure

from bench.footprint import Footprint, fit_and_predict, footprint, long_step

pytestmark = pytest.mark.thorough


def _draw(curves: dict[str, dict[int, Footprint]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.6), dpi=120, layout="constrained")
    labels = {
        "seconds": "seconds for a training step",
        "gigabytes": "peak memory of the process (GB)",
    }
    for axes, (field, label) in zip(figure.subplots(1, 2), labels.items(), strict=True):
        for name, points in curves.items():
            axes.loglog(
                list(points), [getattr(x, field) for x in points.values()], "o-", label=name
            )
        axes.set(xlabel="steps in each of 2 sequences, at width 64", ylabel=label)
        axes.set_xticks([256, 1024, 4096, 16_384], ["256", "1,024", "4,096", "16,384"])
        axes.set_xticks([], minor=True)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False)
    figure.savefig(path)


def test_length(request: pytest.FixtureRequest, races: list[object]) -> None:
    lengths = [256, 512, 1024, 2048, 4096, 8192, 16_384]
    curves = {
        "reference": {n: footprint(long_step, n, None, True) for n in lengths[:4]},
        "ctfast": {n: footprint(long_step, n) for n in lengths},
        "ctfast, context 64": {n: footprint(long_step, n, 64) for n in lengths},
    }
    for name, points in curves.items():
        races.append(
            f"length, {name}: "
            + "; ".join(f"{n}: {x.seconds:.3f} s, {x.gigabytes:.2f} GB" for n, x in points.items())
        )
    _draw(curves, request.config.getoption("picture"))
    assert curves["ctfast"][16_384].gigabytes < 1.5
    assert (
        curves["ctfast, context 64"][16_384].seconds
        < 2 * 8 * curves["ctfast, context 64"][2048].seconds
    )


def test_rows(races: list[object]) -> None:
    small, large = (footprint(fit_and_predict, rows) for rows in (1_000_000, 10_000_000))
    time, memory = (
        large.seconds / small.seconds,
        (large.gigabytes - large.idle) / (small.gigabytes - small.idle),
    )
    races.append(
        f"1 and 10 million rows: {small.seconds:.1f} and {large.seconds:.1f} s ({time:.1f}x); "
        f"{small.gigabytes:.2f} and {large.gigabytes:.2f} GB ({memory:.1f}x above the "
        f"{small.idle:.2f} GB of imports)"
    )
    assert max(time, memory) <= 12
