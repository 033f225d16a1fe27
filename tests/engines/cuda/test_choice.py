"""The autotuner, its choices, and its cache on disk."""

from unittest.mock import Mock

import pytest
import torch

from onediff_comfy.engines.cuda import autotune, choice, fused, tunables
from onediff_comfy.engines.cuda.engine import CudaEngine
from onediff_comfy.engines.cuda.kernels import KERNELS, launch
from onediff_comfy.graph.fallback import Fallback
from onediff_comfy.graph.trace import trace
from onediff_comfy.graph.tree import tensors_in
from support.launches import imitate, without_a_driver

CPU, BF16 = torch.device("cpu"), torch.bfloat16
LARGE, SMALL = tunables.gemm(BF16, 4608, 3072, 3072), tunables.gemm(BF16, 300, 3072, 3072)
TIMINGS = {
    LARGE: {"torch": 2.0, "narrow tiles": 1.5, "wide tiles": 1.25},
    SMALL: {"torch": 1.04, "narrow tiles": 1.0},
}
REAL = choice._timings


def restart():
    REAL.cache_clear()
    choice._table.cache_clear()


def winners():
    choices = choice.Choices(CPU, choice.setting())
    return [choices.winner(shape) for shape in TIMINGS]


@pytest.fixture(autouse=True)
def autotuning(monkeypatch, tmp_path):
    monkeypatch.setattr(choice, "_timings", REAL)
    monkeypatch.setenv("ONEDIFF_COMFY_CACHE", str(tmp_path))
    restart()
    yield
    restart()


@pytest.fixture
def timed(monkeypatch):
    """Imitates an RTX 30, and returns the list of shape classes that get timed."""
    shapes = []
    imitate(monkeypatch, 86)
    monkeypatch.setattr(autotune, "time_candidates", lambda shape, device: shapes.append(shape) or TIMINGS[shape])
    monkeypatch.setattr(choice, "_environment", lambda device: ("a card",))
    return shapes


def test_each_class_has_its_own_choice_and_ours_must_be_five_percent_faster(timed, monkeypatch):
    monkeypatch.setattr(choice, "TYPICAL", [LARGE])
    assert winners() == ["wide tiles", "torch"]
    assert choice.describe(CPU) == [
        "bfloat16 GEMM 256x4096x4096: torch (torch 1.040 ms, narrow tiles 1.000 ms)",
        "bfloat16 GEMM 4096x4096x4096: wide tiles (torch 2.000 ms, narrow tiles 1.500 ms, wide tiles 1.250 ms)",
    ]


def test_a_card_is_tuned_once_and_another_card_again(timed, monkeypatch):
    first = winners()
    restart()
    assert winners() == first and len(timed) == 2
    restart()
    monkeypatch.setattr(choice, "_environment", lambda device: ("another card",))
    assert winners() == first and len(timed) == 4


@pytest.mark.parametrize(
    "damage", [b"", b"[]", b"{}", b"\xff\0", b"null", b'{"bfloat16 GEMM 4096x4096x4096": {"torch": 2, "other": 1}}']
)
def test_a_damaged_file_is_tuned_again(damage, timed, tmp_path):
    first = winners()
    (file,) = (tmp_path / "autotune").iterdir()
    file.write_bytes(damage)
    for _ in range(2):
        restart()
        assert winners() == first and len(timed) == 4


def test_timings_that_cannot_be_saved_hold_until_a_restart(timed, tmp_path, caplog):
    (tmp_path / "autotune").touch()
    assert winners() == winners() == ["wide tiles", "torch"]
    assert len(timed) == 2 and "cannot be saved" in caplog.text


@pytest.mark.parametrize(("setting", "winner"), [("Ours ", "narrow tiles"), ("library", "torch")])
def test_a_forced_choice_is_not_timed(setting, winner, timed, monkeypatch):
    monkeypatch.setenv(choice.VARIABLE, setting)
    assert winners() == [winner] * 2 and choice.VARIABLE in choice.describe(CPU)[0] and not timed


def test_an_unknown_setting_is_named(monkeypatch):
    monkeypatch.setenv(choice.VARIABLE, "fastest")
    with pytest.raises(Fallback, match="ONEDIFF_COMFY_KERNELS is 'fastest'"):
        choice.setting()


def test_a_class_is_timed_when_a_graph_or_a_call_first_needs_it(timed, monkeypatch):
    settings = []
    monkeypatch.setattr("onediff_comfy.engines.cuda.engine.require_kernels", lambda device: None)
    monkeypatch.setitem(KERNELS, fused.two_level_linear, lambda *args, **kwargs: settings.append(kwargs))
    (engine := CudaEngine()).require(CPU)
    engine.compile(trace(torch.sin, torch.ones(8))[0])
    assert not timed
    layer = torch.nn.Linear(2048, 2048, dtype=BF16).requires_grad_(False)
    engine.compile(trace(layer, torch.ones(8, 2048, dtype=BF16))[0])
    assert timed == [LARGE]
    for rows in (5000, 8, 3000, 9):
        engine.kernel_for(fused.two_level_linear)(torch.ones(rows, 2048, dtype=BF16), layer.weight, None, None)
    assert timed == [LARGE, SMALL] and settings == [{"wide": True}] * 2


def test_running_out_of_memory_defers_tuning_until_the_next_run(timed, monkeypatch):
    def full(shape, device):
        raise torch.OutOfMemoryError

    choices = choice.Choices(CPU, "")
    with monkeypatch.context() as patch:
        patch.setattr(autotune, "time_candidates", full)
        assert choices.winner(LARGE) == "torch"
    assert choices.winner(LARGE) == "torch"
    choices.forget()
    assert choices.winner(LARGE) == "wide tiles"


def test_an_rtx_20_has_nothing_to_tune(timed, monkeypatch):
    imitate(monkeypatch, 75)
    assert winners() == ["torch"] * 2 and "none of the tuned kernels" in choice.describe(CPU)[0] and not timed


def broken(x):
    raise RuntimeError("the driver refuses it")


def unfit(x):
    raise fused.Unfit


@pytest.mark.parametrize(
    "kernel",
    [fused.geglu, lambda x: 1.05 * fused.geglu(x), lambda x: fused.geglu(x) / 0, broken, unfit],
    ids=["right", "wrong", "not finite", "broken", "unfit"],
)
def test_only_a_kernel_that_agrees_is_timed(kernel, monkeypatch):
    def library(x):
        return fused.geglu(x)

    monkeypatch.setitem(KERNELS, fused.geglu, kernel)
    monkeypatch.setitem(tunables.LIBRARY, fused.geglu, library)
    monkeypatch.setattr(autotune, "milliseconds", lambda call: 6.0 if call.func is library else 2.0)
    tunable, state = tunables.Tunable("", fused.geglu, lambda draw: (draw(4, 32),), {"ours": {}}), torch.get_rng_state()
    timings = autotune.time_candidates(tunables.ShapeClass(tunable, BF16), CPU)
    assert timings == {"torch": 6.0} | ({"ours": 2.0} if kernel is fused.geglu else {})
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("launch_cycles, calls", [(500_000, 1), (3_000_000, 2), (40_000_000, 4)])
def test_a_timing_leaves_out_the_time_that_a_slow_cpu_takes_to_launch(launch_cycles, calls, monkeypatch):
    delays, event = [], Mock()
    event.query = lambda: delays[-1] < launch_cycles
    event.elapsed_time = lambda end: 0.25 + max(0, launch_cycles - delays[-1]) / 1e6
    monkeypatch.setattr(torch.cuda, "_sleep", delays.append)
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: event)
    assert autotune.milliseconds(call := Mock()) == 0.25
    assert call.call_count == calls


@pytest.mark.parametrize("sms", [20, 170])
@pytest.mark.parametrize("shape", tunables.TYPICAL, ids=str)
def test_a_sample_is_of_its_own_class_and_has_a_build_on_small_and_large_cards(shape, sms, monkeypatch):
    imitate(monkeypatch, 86)
    monkeypatch.setattr(launch, "card", lambda: launch.Card(86, sms))
    launched, operation = without_a_driver(monkeypatch), shape.tunable.operation
    args = shape.tunable.sample(lambda *sizes: torch.empty(sizes, dtype=shape.dtype, device="meta"), *shape.sizes)
    assert tunables.CLASSES[operation](*args) == shape
    ours, wanted = tensors_in(KERNELS[operation](*args)), tensors_in(operation(*args))
    assert launched and [x.shape for x in ours] == [x.shape for x in wanted]


@pytest.mark.gpu
@pytest.mark.parametrize("shape", tunables.TYPICAL, ids=str)
def test_on_a_real_card_our_kernels_agree_and_their_timings_are_kept(shape):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has none of the tuned kernels")
    device = torch.device("cuda", torch.cuda.current_device())
    timings = choice._timings(device, shape, False)
    restart()
    assert timings.keys() >= set(shape.tunable.candidates) - {"Hopper's kernel"}
    assert choice._timings(device, shape, False) == timings
