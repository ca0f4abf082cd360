"""Counts the machine instructions that attention spends on a score. No GPU is needed:

    python -m bench.gpu.loops [TYPE:WIDTH:DROPOUT ...] [--tile KERNEL=QUERIES,KEYS,WARPS,STAGES]

A multiprocessor issues 128 threads' instructions a clock. In half precision its tensor cores finish
all three kernels' products for 64-wide heads in the time of 36, so more than that bounds the speed.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch

from bench.gpu import binaries
from bench.gpu.launches import launch_attention
from bench.gpu.stand_in import DEVICE, standing_in
from ctfast.kernels import tiles

# The most for a score on sm_90: in the three far loops together, and in each near tile.
MOST = {
    "bfloat16:64:0": (32, {"forward": 49.2, "queries": 38.8, "keys": 41.0}),
    "bfloat16:64:0.1": (48, {"forward": 60.8, "queries": 46.0, "keys": 50.4}),
    "float32:8:0.1": (140, {"forward": 99.9, "queries": 118.0, "keys": 128.3}),
}
MOST_REGISTERS = 168  # of far.forward: with more, a multiprocessor holds under 12 of its warps


class Cost(NamedTuple):
    kernel: str
    tile: tiles.Tile
    code: binaries.Code

    def round(self) -> Counter[str]:
        return self.code.longest_round(self.code.tile_loop())

    def _by_score(self, instructions: int) -> float:
        return instructions * 32 * self.tile.warps / (self.tile.queries * self.tile.keys)

    def per_score(self) -> float:
        """Gives the cost of a score in the dearest kind of tile: for near.py, the band's."""
        return self._by_score(self.round().total())

    def __str__(self) -> str:
        code = self.code
        once = self._by_score(len(code.instructions) - len(code.tile_loop()))
        return (
            f"{self.kernel:13} {tuple(self.tile)!s:17} {self.per_score():5.1f} a score, and "
            f"{once:3.0f} outside the loop; {code.registers} registers, {code.spilled} B spilled"
        )


def costs(card: str, case: str, chosen: dict[str, list[int]]) -> Iterator[Cost]:
    name, width, rate = case.split(":")
    dtype = getattr(torch, name)
    with standing_in(card) as tally:
        like = torch.empty(int(width), dtype=dtype, device=DEVICE)
        tiles.table_for(DEVICE).update({tiles.entry(x, like): tile for x, tile in chosen.items()})
        launch_attention(int(width), dtype, float(rate))
        for kernel, binary in tally.binaries.values():
            yield Cost(kernel, tiles.tile_for(kernel, like), binaries.read(binary))


def faults(case: str, found: list[Cost]) -> Iterator[str]:
    """Names what passes its bound in MOST."""
    far_most, near_most = MOST[case]
    if sum(x.per_score() for x in found if x.kernel.startswith("far")) > far_most:
        yield f"the far loops cost more than {far_most}"
    for x in found:
        if x.code.spilled and x.kernel.startswith("far"):
            yield f"{x.kernel} spills"
        if x.kernel == "far.forward" and x.code.registers > MOST_REGISTERS:
            yield f"{x.kernel} needs more than {MOST_REGISTERS} registers"
        if x.kernel.startswith("near") and x.per_score() > near_most[x.kernel[5:]]:
            yield f"{x.kernel} costs more than {near_most[x.kernel[5:]]}"


def _tile(text: str) -> tuple[str, list[int]]:
    kernel, numbers = text.split("=")
    return kernel, [int(x) for x in numbers.split(",")]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu.loops", description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(MOST))
    parser.add_argument("--card", default="sm_90")
    parser.add_argument("--tile", type=_tile, action="append", default=[])
    parser.add_argument(
        "--names", action="store_true", help="list each loop's commonest operations"
    )
    options = parser.parse_args()
    failed = False
    for case in options.cases:
        found = list(costs(options.card, case, dict(options.tile)))
        far = sum(x.per_score() for x in found if x.kernel.startswith("far"))
        print(f"{case}: the far loops together cost {far:.1f}")
        for x in found:
            print(f"  {x}", *[dict(x.round().most_common(12))] * options.names, flush=True)
        for fault in faults(case, found) if case in MOST and options.card == "sm_90" else ():
            print(f"  FAILED: {fault}")
            failed = True
    return failed


if __name__ == "__main__":
    sys.exit(main())
