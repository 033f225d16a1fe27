"""Selects the tests that get the `slow` marker. `scripts/test` leaves them out, and `scripts/test --all` runs them.

Paths are relative to `tests`, and name a file or a folder.
"""

SLOW_FILES = (
    "browser",
    "deploy/test_trained_unet.py",
    "engines/oneflow/test_process.py",
    "runner/test_installed.py",
    "scenarios/test_compiled.py",
    "scenarios/test_random_sequences.py",
    "scenarios/test_trained_weights.py",
    "server",
)
"""Every test in these files is slow."""

SLOW_SWEEPS = (
    "deploy/test_diffusers_edits.py",
    "engines/cuda/test_archive.py",
    "engines/cuda/test_attention.py",
    "engines/cuda/test_two_level.py",
    "host/test_deepcache.py",
    "nodes/test_old_workflows.py",
    "runner/test_bench.py",
    "runner/test_shipped_workflows.py",
    "scenarios",
)
"""In these files, every case of a parametrised test but the first is slow. That includes the cases on OneFlow."""

NEVER_SLOW = {
    "browser/test_page.py": ("shipped_workflow_opens", "new_node_has_room"),
    "engines/oneflow/test_process.py": ("no_side_effects",),
    "runner/test_installed.py": ("wheel_holds", "wheel_and_the_lock", "neither_runs_pip"),
    "scenarios/test_sag.py": ("oneflow",),
}
"""Exceptions to both lists. A test stays in the default run if its name or its case's id contains one of these."""


def is_slow(path, name, is_first_case):
    def is_in(entries):
        return any(map(path.is_relative_to, entries))

    if any(part in name for part in NEVER_SLOW.get(path.as_posix(), ())):
        return False
    return is_in(SLOW_FILES) or (is_in(SLOW_SWEEPS) and not is_first_case)
