#!/usr/bin/env python3
"""Writes the codebooks of the IQ1, IQ2 and IQ3 formats, and the values that every format's decoder is tested against.

Both are facts of the GGUF format, and are taken from the `gguf` package (0.19).
"""

from pathlib import Path

import gguf
import numpy as np

HERE = Path(__file__).parent
BLOCKS = 256
TESTED = (
    "Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 "
    "IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ1_S IQ1_M NVFP4"
)


def codebook(name: str) -> bytes:
    """In the layout that `src/codebook.rs` describes."""
    kind = getattr(gguf.quants, name)
    kind.init_grid()
    values = np.array(kind.grid_map)
    # A flag negates a level. In IQ1 it shifts it down by an eighth instead of up, and levels count eighths.
    halves = [8 * values + 1, 8 * values - 1] if name.startswith("IQ1") else [values, -values]
    levels = np.concatenate([np.pad(half, (0, 8 - len(half))) for half in halves])
    indices = np.searchsorted(values, kind.grid[0, 0])
    entries = np.sum([column << (nth % 4 * 8 + nth // 4 * 4) for nth, column in enumerate(indices.T)], axis=0)
    return bytes(levels.astype("i1").tobytes() + entries.astype("<u4").tobytes())


def noise(count: int) -> np.ndarray:
    """The same bytes as in `tests/operations/formats.rs`."""
    mixed = np.arange(count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return ((mixed ^ mixed >> np.uint64(31)) * np.uint64(0xBF58476D1CE4E5B9) >> np.uint64(56)).astype(np.uint8)


def digests(name: str) -> bytes:
    """The type's number, and for each block of noise a sum of its weights in which each counts differently."""
    kind = gguf.GGMLQuantizationType[name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    with np.errstate(all="ignore"):
        sums = gguf.dequantize(noise(BLOCKS * size).reshape(BLOCKS, size), kind) @ np.sqrt(np.arange(1, weights + 1))
        return bytes(np.array([kind.value, *sums], "<f4").tobytes())


if __name__ == "__main__":
    for name in ["IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ1_S"]:
        (HERE / f"{name}.bin").write_bytes(codebook(name))
    (HERE.parent / "tests/operations/digests.bin").write_bytes(b"".join(map(digests, TESTED.split())))
