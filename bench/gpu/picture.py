"""Draws attention's speed against length, with a panel for each width of head."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

_COLOURS = {"ctfast": "C0", "flash attention": "C1", "FlexAttention": "C2"}


def draw(report: dict[str, Any], path: Path) -> None:
    """From whichever cases have ended."""
    cases = [case for case in report["cases"].values() if "curves" in case]
    widths = sorted({case["width"] for case in cases})
    if not widths:
        return
    figure = Figure(figsize=(1 + 3 * len(widths), 3.4), layout="constrained")
    panels = dict(zip(widths, figure.subplots(1, len(widths), squeeze=False)[0], strict=True))
    for case in cases:
        axes = panels[case["width"]]
        for name, curve in case["curves"].items():
            axes.plot(
                list(map(int, curve)), list(curve.values()), "o-", color=_COLOURS[name], label=name
            )
        axes.set(title=f"heads of width {case['width']}", xlabel="steps", ylabel="TFLOP/s")
        axes.set_xscale("log", base=2)
        axes.legend()
    figure.suptitle(f"Attention, forward and backward ({report['card']})")
    figure.savefig(path)
