"""Tests that a model call's frames fit in one chunk of CPython's frame stack, at any caller depth."""

import resource

import pytest

from onediff_comfy.host.stack import in_one_chunk

CALLS = 200


def at_depth(depth, function):
    return at_depth(depth - 1, function) if depth else function()


def model():
    for _ in range(CALLS):
        at_depth(40, int)


def most_page_faults(function):
    counts = []
    for depth in range(0, 240, 20):
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        at_depth(depth, function)
        counts.append(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)
    return max(counts)


def test_calls_cause_no_page_faults_at_any_stack_depth():
    if most_page_faults(model) < CALLS:
        pytest.skip("this Python does not map a chunk for each call")
    assert most_page_faults(in_one_chunk(model)) < CALLS / 10


def test_arguments_results_and_errors_pass_through():
    assert in_one_chunk(int)("ff", base=16) == 255
    with pytest.raises(ValueError, match="fog"):
        in_one_chunk(int)("fog")
