"""Checks that the selection of slow tests still names existing files and tests."""

from pathlib import Path

from support.slow import NEVER_SLOW, SLOW_FILES, SLOW_SWEEPS

TESTS = Path(__file__).parent


def test_every_listed_path_exists():
    assert [path for path in (*SLOW_FILES, *SLOW_SWEEPS, *NEVER_SLOW) if not (TESTS / path).exists()] == []


def test_every_exception_in_a_slow_file_names_a_test():
    for path, parts in NEVER_SLOW.items():
        if path.startswith(SLOW_FILES):
            assert [part for part in parts if part not in (TESTS / path).read_text("utf-8")] == []
