"""Full-size generated checkpoints, and what the authors' code computes from them."""

import subprocess
import sys
from pathlib import Path

import numpy as np


def write_checkpoint(shared, name, directory, *arguments, seed=0):
    """Write the checkpoint `name`, with its configuration. Return its path."""
    tool = "write_sgb_checkpoint.py" if name.startswith("sgb") else "write_one_stage_checkpoint.py"
    command = [sys.executable, shared / "tools" / tool, name, str(seed), directory, *arguments]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return Path(output.splitlines()[-1])


def read_outputs(shared, name):
    return dict(np.load(shared / "golden/checkpoints" / name / "seed0.npz"))


def get_image_path(shared, name):
    return shared / "golden/checkpoints/images" / f"{name}.png"
