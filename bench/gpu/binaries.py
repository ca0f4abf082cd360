"""Reads what a compiled kernel needs and does, from its machine code."""

import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import triton

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([A-Z0-9]+)(.*?);")
_BYTES = 16  # of an instruction


class Instruction(NamedTuple):
    name: str
    target: int | None  # the number of the one that it may jump to
    always_jumps: bool


class Code(NamedTuple):
    registers: int
    spilled: int  # bytes of stack
    instructions: list[Instruction]

    def tile_loop(self) -> range:
        """Finds the shortest loop that holds both a product and an exponential."""
        jumps = ((x.target, at) for at, x in enumerate(self.instructions) if x.target is not None)
        ends = {target: at for target, at in jumps if target < at}

        def has(loop: range, name: str) -> bool:
            return any(self.instructions[at].name.endswith(name) for at in loop)

        loops = (range(first, last + 1) for first, last in ends.items())
        return min((x for x in loops if has(x, "MMA") and has(x, "MUFU")), key=len)

    def longest_round(self, loop: range) -> Counter[str]:
        """Counts the instructions on the longest way through a loop. The compiler copies code into
        both sides of a branch, so a loop's length would overstate it."""
        ways: dict[int, Counter[str]] = {}
        for at in reversed(loop):
            name, target, always_jumps = self.instructions[at]
            following = [target] if always_jumps else [target, at + 1]
            onward = (ways[x] for x in following if x in ways)
            ways[at] = Counter([name]) + max(onward, key=Counter.total, default=Counter())
        return ways[loop.start]


def _instruction(condition: str, name: str, operands: str) -> Instruction:
    if name != "BRA":
        return Instruction(name, None, False)
    target = int(re.findall(r"0x([0-9a-f]+)", operands)[-1], 16) // _BYTES
    return Instruction(name, target, not condition and "," not in operands)


def read(binary: Any, instructions: bool = True) -> Code:
    """Reads a kernel for an NVIDIA card. Disassembling its instructions takes a while."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(binary.asm["cubin"])
        dump = [
            triton.knobs.nvidia.cuobjdump.path,
            "-res-usage",
            *["-sass"] * instructions,
            file.name,
        ]
        text = subprocess.run(dump, text=True, capture_output=True, check=True).stdout
    ((registers, spilled),) = re.findall(r"REG:(\d+) STACK:(\d+)", text)
    found = [_instruction(*x[1:]) for x in _INSTRUCTION.findall(text)]
    return Code(int(registers), int(spilled), found)
