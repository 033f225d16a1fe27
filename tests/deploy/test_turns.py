"""Tests the garbage collector's handling in a subprocess, because its state is global to a process."""

import subprocess
import sys
from pathlib import Path

SCRIPT = """
import gc, runpy, torch
runpy.run_path("__main__.py")["import_clone"]()
from onediff_comfy.deploy.model.turns import turn

def build():
    with turn(torch.device("cpu")):
        return [[] for _ in range(100_000)]

generations = set()
gc.collect()
gc.callbacks.append(lambda phase, info: generations.add(info["generation"]))
built = build()
print(gc.isenabled(), gc.get_freeze_count(), generations, id(built[0]) in map(id, gc.get_objects(2)))
gc.freeze()
build()
print(gc.isenabled(), gc.get_freeze_count() > len(built))
"""


def test_build_objects_join_the_oldest_generation_and_frozen_objects_stay_frozen():
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stdout == "True 0 {0} True\nTrue True\n", done.stderr
