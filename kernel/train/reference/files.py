"""Writes small data files with NumPy and TensorBoard's record writer, for `src/tests/readers.rs`."""

import struct
from pathlib import Path

import numpy as np
from tensorboard.summary.writer.record_writer import RecordWriter

FOLDER = Path(__file__).parent / "files"


def field(number: int, payload: bytes) -> bytes:
    """A length-delimited field of a protocol buffer, of under 128 bytes."""
    return bytes([number << 3 | 2, len(payload)]) + payload


def varint(value: int) -> bytes:
    value %= 1 << 64
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def example(x: list[float], y: list[int], tag: bytes) -> bytes:
    lists = [(b"tag", 1, tag), (b"x", 2, struct.pack(f"<{len(x)}f", *x)), (b"y", 3, b"".join(map(varint, y)))]
    entries = [field(1, name) + field(2, field(kind, field(1, values))) for name, kind, values in lists]
    return field(1, b"".join(field(1, entry) for entry in entries))


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    counted = np.arange(6).reshape(2, 3)
    for code in ["f2", "f4", "f8", "i1", "i8", "u2", ">i4"]:
        np.save(FOLDER / code.replace(">", "big-"), counted.astype(code))
    np.save(FOLDER / "fortran", np.asfortranarray(counted))
    with (FOLDER / "examples.tfrecord").open("wb") as file:
        RecordWriter(file).write(example([0.5, 1.5, 2.5, 3.5], [-1, 1 << 40], b"onetwo"))
        RecordWriter(file).write(example([4.5, 5.5], [7], b"six"))
