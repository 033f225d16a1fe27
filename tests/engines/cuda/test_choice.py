"""The race between our kernels and the library's, and what is kept of it."""

import pytest
import torch

from onediff_comfy.engines.cuda import choice, fused, race
from onediff_comfy.engines.cuda.engine import CudaEngine
from onediff_comfy.engines.cuda.kernels import KERNELS
from onediff_comfy.graph.fallback import Fallback
from onediff_comfy.graph.trace import trace
from support.launches import imitate, without_a_driver

CPU = torch.device("cpu")
RESULTS = {race.WIDE: 0.8, race.PRODUCTS: 1.6, race.CONVOLUTIONS: 1.04, race.ATTENTION: 1.05, race.GROUPED: 0.0}
RESULTS[race.VAE_ATTENTION] = 0.9
REAL = choice._speed_ups


def restart():
    REAL.cache_clear()


@pytest.fixture(autouse=True)
def racing(monkeypatch, tmp_path):
    monkeypatch.setattr(choice, "_speed_ups", REAL)
    monkeypatch.setenv("ONEDIFF_COMFY_CACHE", str(tmp_path))
    restart()
    yield
    restart()


@pytest.fixture
def races(monkeypatch):
    """One entry for each race that is run."""
    run = []
    monkeypatch.setattr(race, "speed_ups", lambda device: run.append(device) or RESULTS)
    monkeypatch.setattr(choice, "_circumstances", lambda: ("a card",))
    return run


def test_ours_must_win_by_five_percent(races):
    assert choice.ours(CPU) == {race.PRODUCTS, race.ATTENTION}
    assert choice.describe(CPU) == (
        "matrix multiplications ours (ours 1.60 times as fast), convolutions torch (ours 1.04 times as fast), "
        "attention ours (ours 1.05 times as fast), cross-attention projections torch (ours cannot run or disagree), "
        "a VAE's attention torch (ours 0.90 times as fast), by a race on this card"
    )


def test_a_card_races_once_and_another_card_again(races, monkeypatch):
    first = choice.ours(CPU)
    restart()
    assert choice.ours(CPU) == first and len(races) == 1
    restart()
    monkeypatch.setattr(choice, "_circumstances", lambda: ("another card",))
    assert choice.ours(CPU) == first and len(races) == 2


@pytest.mark.parametrize("damage", [b"", b"[]", b"{}", b"\xff\0", b"null"])
def test_a_damaged_result_is_raced_again(damage, races, tmp_path):
    first = choice.ours(CPU)
    (file,) = (tmp_path / "races").iterdir()
    file.write_bytes(damage)
    for _ in range(2):
        restart()
        assert choice.ours(CPU) == first and len(races) == 2


def test_a_result_that_cannot_be_saved_holds_until_a_restart(races, tmp_path, caplog):
    (tmp_path / "races").touch()
    assert choice.ours(CPU) == choice.ours(CPU) == {race.PRODUCTS, race.ATTENTION}
    assert len(races) == 1 and "cannot be saved" in caplog.text


@pytest.mark.parametrize(("setting", "kinds"), [("Ours ", RESULTS.keys() - {race.WIDE}), ("library", set())])
def test_a_forced_side_needs_no_race(setting, kinds, races, monkeypatch):
    monkeypatch.setenv(choice.VARIABLE, setting)
    assert choice.ours(CPU) == kinds
    assert choice.describe(CPU).count("torch") == 5 - len(kinds) and not races


@pytest.mark.parametrize("ask", [choice.ours, choice.put_off])
def test_an_unknown_setting_is_named(ask, monkeypatch):
    monkeypatch.setenv(choice.VARIABLE, "fastest")
    with pytest.raises(Fallback, match="ONEDIFF_COMFY_KERNELS is 'fastest'"):
        ask(CPU)


def test_the_race_waits_for_the_first_block_that_is_compiled(races, monkeypatch):
    monkeypatch.setattr("onediff_comfy.engines.cuda.engine.require_kernels", lambda device: None)
    (engine := CudaEngine()).require(CPU)
    assert not races
    for _ in range(2):
        engine.compile(trace(torch.sin, torch.ones(8))[0])
        assert races == [CPU]


def broken(x):
    raise RuntimeError("the driver refuses it")


def unfit(x):
    raise fused.Unfit


@pytest.mark.parametrize(
    ("kernel", "speed_up"),
    [
        (fused.geglu, 3),
        (lambda x: 1.05 * fused.geglu(x), 0),
        (lambda x: fused.geglu(x) / 0, 0),
        (broken, 0),
        (unfit, 0),
    ],
    ids=["right", "wrong", "not finite", "broken", "unfit"],
)
def test_only_a_kernel_that_agrees_is_timed(kernel, speed_up, monkeypatch):
    def library(x):
        return fused.geglu(x)

    imitate(monkeypatch, 86)
    monkeypatch.setitem(KERNELS, fused.geglu, kernel)
    monkeypatch.setattr(race, "HEATS", {"kind": lambda draw: iter([(fused.geglu, library, draw(4, 32))])})
    monkeypatch.setattr(race, "milliseconds", lambda call: 6.0 if call.func is library else 2.0)
    state = torch.get_rng_state()
    assert race.speed_ups(CPU) == {"kind": speed_up}
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(("wide_ms", "is_wide"), [(1.0, True), (3.9, False)])
def test_the_faster_tiles_race_the_library_and_a_hopeless_kind_stops_early(wide_ms, is_wide, monkeypatch):
    def kernel(x, wide=False):
        widths.append(wide)
        return x

    def heats(rival):
        return lambda draw: iter([(fused.two_level_linear, rival, draw(4))] * 2)

    def milliseconds(call):
        return 2.0 if call.func is torch.clone else wide_ms if call.keywords.get("wide") else 4.0

    widths = []
    imitate(monkeypatch, 86)
    monkeypatch.setitem(KERNELS, fused.two_level_linear, kernel)
    monkeypatch.setattr(race, "HEATS", {race.WIDE: heats(kernel), race.PRODUCTS: heats(torch.clone)})
    monkeypatch.setattr(race, "milliseconds", milliseconds)
    assert race.speed_ups(CPU) == {race.WIDE: 4 / wide_ms, race.PRODUCTS: 2 if is_wide else 0.5}
    assert widths[4:] == ([True, True] if is_wide else [False])


def test_a_full_card_puts_the_race_off(races, monkeypatch):
    def full(device):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(race, "speed_ups", full)
        assert not choice.ours(CPU)
    assert choice.ours(CPU) == {race.PRODUCTS, race.ATTENTION}


def test_an_rtx_20_has_nothing_to_race(monkeypatch):
    imitate(monkeypatch, 75)
    assert race.speed_ups(CPU) == dict.fromkeys(RESULTS, 0)


@pytest.mark.parametrize("cores", [20, 170])
def test_every_heat_has_a_build_on_small_and_large_cards(cores, monkeypatch):
    """Tensors with no memory stand in for SDXL's."""
    from onediff_comfy.engines.cuda.kernels import launch

    imitate(monkeypatch, 86)
    monkeypatch.setattr(launch, "card", lambda: launch.Card(86, cores))
    kernels = []
    without_a_driver(monkeypatch, lambda name, *_: kernels.append(name))
    for heats in race.HEATS.values():
        for operation, rival, *args in heats(lambda *shape: torch.empty(shape, dtype=torch.float16, device="meta")):
            if operation is not fused.attention or args[1].shape[2] == 77:
                ours = race.tensors_in(KERNELS[operation](*args))
                assert [x.shape for x in ours] == [x.shape for x in race.tensors_in(rival(*args))]
    expected = [*["two_level_linear"] * 5, *["two_level_convolve"] * 2, "short_attention", "grouped_linear"]
    expected += ["shares"] * 4
    assert [name for name in kernels if name != "geglu"] == expected


@pytest.mark.gpu
def test_on_a_real_card_every_kind_agrees_and_the_result_is_kept():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has none of the kernels that race")
    device = torch.device("cuda", torch.cuda.current_device())
    results = choice._speed_ups(device)
    restart()
    assert all(results.values()) and choice._speed_ups(device) == results
