"""Time the suite on synthetic inputs, on one CPU thread, and print the tables of README.md."""

import argparse
import logging
import os
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

PARTS = (
    "interface",
    "inference",
    "epoch",
    "loading",
    "matching",
    "evaluator",
    "imports",
    "scale",
    "ink",
    "verification",
)

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; by default all")
parts = parser.parse_args().parts or PARTS
for unknown in set(parts) - set(PARTS):
    parser.error(f"unknown part {unknown!r}")

os.environ["OMP_NUM_THREADS"] = "1"
logging.getLogger("sgg").setLevel(logging.ERROR)
for part in parts:
    with TemporaryDirectory() as directory:
        os.environ["SGG_CACHE"] = f"{directory}/cache"
        module = import_module(f"benchmarks.{part}")
        print(f"\n## {module.__doc__}", flush=True)
        module.main(Path(directory))
