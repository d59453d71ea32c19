"""Writes small data files with NumPy, h5py, MindSpore and TensorBoard's record writer, for the readers' tests."""

import struct
from pathlib import Path

import h5py
import numpy as np
from mindspore.mindrecord import FileWriter
from tensorboard.summary.writer.record_writer import RecordWriter

FOLDER = Path(__file__).parent / "files"


def field(number: int, payload: bytes) -> bytes:
    """A length-delimited field of a protocol buffer, of under 128 bytes."""
    return bytes([number << 3 | 2, len(payload)]) + payload


def varint(value: int) -> bytes:
    value %= 1 << 64
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def example(features: dict[str, bytes | list[float] | list[int]]) -> bytes:
    def feature(values: bytes | list[float] | list[int]) -> bytes:
        if isinstance(values, bytes):
            return field(1, field(1, values))
        if isinstance(values[0], float):
            return field(2, field(1, struct.pack(f"<{len(values)}f", *values)))
        return field(3, field(1, b"".join(varint(int(value)) for value in values)))

    entries = [field(1, name.encode()) + field(2, feature(values)) for name, values in features.items()]
    return field(1, b"".join(field(1, entry) for entry in entries))


def write_clicks() -> None:
    """The same four rows in each format."""
    ids = np.array([[0, -1], [300, -70_000], [1 << 40, 127], [-129, 5]])
    weights, labels = np.arange(0.5, 4.5, 0.5, dtype="f4").reshape(4, 2), [0, 1, 1, 0]
    rows = [{"ids": ids[row], "weights": weights[row], "label": labels[row]} for row in range(4)]
    lines = [",".join(map(str, [*ids[row], *weights[row], labels[row]])) for row in range(4)]
    (FOLDER / "clicks.csv").write_text("\n".join(["a,b,c,d,label", *lines, ""]))
    with (FOLDER / "clicks.tfrecord").open("wb") as file:
        RecordWriter(file).write(
            example({"ids": ids.ravel().tolist(), "weights": weights.ravel().tolist(), "label": labels})
        )
    with h5py.File(FOLDER / "clicks.h5", "w") as hdf5:
        hdf5.create_dataset("ids", data=ids, chunks=(3, 1), compression="gzip", shuffle=True)
        hdf5["weights"], hdf5["label"] = weights.astype(">f8"), np.array(labels, dtype="i2")[:, None]
        hdf5["more/text"] = [b"one", b"two"]
        hdf5.create_dataset(
            "more/long", data=np.arange(12, dtype="u1").repeat(100_000), chunks=250_000, compression="gzip"
        )
    writer = FileWriter(str(FOLDER / "clicks.mindrecord"), overwrite=True)
    writer.set_header_size(1 << 14)
    writer.set_page_size(1 << 15)
    arrays = {name: {"type": kind, "shape": [-1]} for name, kind in [("ids", "int64"), ("weights", "float32")]}
    writer.add_schema({**arrays, "label": {"type": "int32"}}, "clicks")
    writer.write_raw_data(rows)
    writer.commit()
    (FOLDER / "clicks.mindrecord.db").unlink()


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    counted = np.arange(6).reshape(2, 3)
    for code in ["f2", "f4", "f8", "i1", "i8", "u2", ">i4"]:
        np.save(FOLDER / code.replace(">", "big-"), counted.astype(code))
    np.save(FOLDER / "fortran", np.asfortranarray(counted))
    with (FOLDER / "examples.tfrecord").open("wb") as file:
        RecordWriter(file).write(example({"tag": b"onetwo", "x": [0.5, 1.5, 2.5, 3.5], "y": [-1, 1 << 40]}))
        RecordWriter(file).write(example({"tag": b"six", "x": [4.5, 5.5], "y": [7]}))
    write_clicks()
