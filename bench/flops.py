"""The operations that the model's definition needs; recomputation and padding do not count."""

from ctfast.nn.config import Config
from ctfast.nn.series import Streams


def attention_flops(queries: int, keys: int, width: int) -> int:
    """One head's forward pass: two products over the causal pairs. The backward pass has four."""
    keys = min(keys, queries)
    return 4 * width * (keys * (keys + 1) // 2 + (queries - keys) * keys)


def step_flops(config: Config, streams: Streams) -> int:
    """A training step's trunk: two forward passes, and a backward pass that counts as two."""
    d, n, forward = config.hidden, len(config.widths), 0
    for length, split in zip(streams.lengths.tolist(), streams.splits.tolist(), strict=True):
        counts = (length, length, split)[:n]
        block = sum(2 * (3 * n + 8) * d * d * count for count in counts)
        block += sum(attention_flops(queries, keys, d) for queries in counts for keys in counts)
        embedding = sum(
            2 * width * d * count for width, count in zip(config.widths, counts, strict=True)
        )
        forward += config.layers * block + embedding + 2 * d * config.representation * length
    return 4 * forward
