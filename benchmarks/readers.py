"""Each reader's CPU time and peak memory, at a usual size and at ten times that.

python benchmarks/readers.py [--scale 1] [--only csv,npy] [--tokenizer NAME]

Each reading is a process of its own. Memory is the growth of its private pages, sampled every
millisecond on Linux; pages of a memory-mapped file belong to the system's cache and do not count.
"Again" is the CPU time of a second reading, which finds what the first has put in the cache.
"""

import argparse
import gzip
import importlib
import json
import os
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet

from fnpar import data


def table_columns(rows):
    random = np.random.default_rng(0)
    numbers = {f"x{i}": random.normal(size=rows).round(4) for i in range(7)}
    words = {name: random.choice(["red", "green", "blue"], rows) for name in ("a", "b", "y")}
    return numbers | words


def table_text(rows):
    columns = table_columns(rows)
    cells = zip(*(map(str, column.tolist()) for column in columns.values()), strict=True)
    return "\n".join(map(",".join, [columns, *cells])).encode()


def csv(path, rows):
    path.write_bytes(table_text(rows))
    return "table", {"label": "y"}


def csv_gz(path, rows):
    path.write_bytes(gzip.compress(table_text(rows), 1))
    return "table", {"label": "y"}


def parquet(path, rows):
    pyarrow.parquet.write_table(pyarrow.table(table_columns(rows)), path)
    return "table", {"label": "y"}


def ids(path, rows):
    numbers = np.random.default_rng(0).integers(2**63, size=rows).tolist()
    lines = (f"{number},i{number:x},{number % 2}\n" for number in numbers)
    path.write_text("".join(["user,item,y\n", *lines]))
    return "table", {"label": "y", "ids": ["user", "item"]}


def images(path, rows):
    np.save(path.with_suffix(".npy"), np.arange(rows) % 10)
    # Half zeros, so that they compress about as real ones do.
    pixels = np.zeros((rows, 28, 28), np.uint8)
    pixels[:, 7:21] = np.random.default_rng(0).integers(256, size=(rows, 14, 28), dtype=np.uint8)
    return pixels, ("arrays", {"labels_path": str(path.with_suffix(".npy"))})


def saved_by(save):
    def write(path, rows):
        pixels, call = images(path, rows)
        with path.open("wb") as file:
            save(file, pixels)
        return call

    return write


def save_idx(file, pixels):
    file.write(struct.pack(">4I", 0x803, *pixels.shape))
    file.write(pixels)


def prose(size):
    content = (Path(os.__file__).parent / "pydoc_data" / "topics.py").read_text(encoding="utf-8")
    return (content * (size // len(content) + 1))[:size]


def text(path, size):
    path.write_text(prose(size), encoding="utf-8")
    return "text", {}


def text_utf16(path, size):
    path.write_text(prose(size), encoding="utf-16")
    return "text", {}


def documents(path, size):
    content = prose(size)
    with path.open("w") as file:
        for start in range(0, size, 2000):
            print(json.dumps({"text": content[start : start + 2000]}), file=file)
    return "text", {}


def chats(path, count):
    content = prose(500 * count)
    with path.open("w") as file:
        for start in range(0, len(content), 500):
            question = {"role": "user", "content": content[start : start + 200]}
            answer = {"role": "assistant", "content": content[start + 200 : start + 500]}
            print(json.dumps({"messages": [question, answer]}), file=file)
    return "chat", {}


def tokens(path, count):
    np.random.default_rng(0).integers(50257, size=count, dtype=np.uint16).tofile(path)
    return "tokens", {"dtype": "uint16", "classes": 50257}


CASES = {
    "csv": (csv, 30_000, "rows of 10 columns"),
    "csv.gz": (csv_gz, 30_000, "rows of 10 columns"),
    "parquet": (parquet, 30_000, "rows of 10 columns"),
    "ids": (ids, 200_000, "rows of 2 new ids"),
    "npy": (saved_by(np.save), 60_000, "images"),
    "npz": (saved_by(np.savez), 60_000, "images"),
    "npz-compressed": (saved_by(np.savez_compressed), 15_000, "images"),
    "idx": (saved_by(save_idx), 60_000, "images"),
    "text": (text, 10_000_000, "characters"),
    "text-utf16": (text_utf16, 10_000_000, "characters"),
    "text-tokenized": (text, 20_000_000, "characters"),
    "jsonl-tokenized": (documents, 20_000_000, "characters"),
    "chat-tokenized": (chats, 5_000, "conversations"),
    "tokens": (tokens, 20_000_000, "tokens"),
}


def private_bytes(process):
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next((int(line.split()[1]) * 1024 for line in lines if line.startswith("RssAnon")), 0)


def read(factory, options, library):
    if library:
        importlib.import_module(library)
    print(private_bytes("self"), flush=True)
    start = time.process_time()
    dataset = getattr(data, factory)(**options)
    inputs = dataset.train["inputs"]
    for array in inputs["ids"].values() if isinstance(inputs, dict) else [inputs]:
        array[np.arange(8)]
    print(time.process_time() - start, private_bytes("self"))


def measure(*call):
    command = [sys.executable, __file__, "--read", json.dumps(call)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        peak = 0
        while process.poll() is None:
            peak = max(peak, private_bytes(process.pid))
            time.sleep(0.001)
        before, seconds, after = map(float, process.stdout.read().split())
    return seconds, (max(peak, after) - before) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--only", default=",".join(CASES), help="cases, separated by commas")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--read", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.read:
        return read(*json.loads(arguments.read))
    print(
        "| Reader | Usual size | File, MB | CPU, s | at 10x | Memory, MB | at 10x "
        "| Again, s | at 10x |"
    )
    print("|---" * 9 + "|")
    for name in arguments.only.split(","):
        write, size, unit = CASES[name]
        size, results = int(size * arguments.scale), []
        library = "tokenizers" if name.endswith("tokenized") else None
        for factor in (1, 10):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "data")
                factory, options = write(path, size * factor)
                if library:
                    options["tokenizer"] = arguments.tokenizer
                os.environ["FNPAR_CACHE"] = str(Path(folder, "cache"))
                call = factory, options | {"path": str(path)}, library
                results.append((path.stat().st_size / 1e6, *measure(*call), measure(*call)[0]))
        (file, seconds, memory, again), (_, seconds10, memory10, again10) = results
        print(
            f"| {name} | {size:,} {unit} | {file:.1f} | {seconds:.2f} | {seconds10:.2f} "
            f"| {memory:.0f} | {memory10:.0f} | {again:.2f} | {again10:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
