"""Every known way in which a replay can differ from an eager call, the silent ones first.

Each test runs a deployed module beside an untouched copy, changes both in the same way, and compares them.
"""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from onediff_comfy.deploy import backends
from onediff_comfy.deploy.cycle import binding
from onediff_comfy.deploy.guards.trust import Trust
from onediff_comfy.engines.base import Executable
from onediff_comfy.engines.cuda import fused
from support.blocks import CLOSE, DEVICE, DTYPE, deployed, distance, draw, ready
from support.engines import ENGINES, CudaEngineOnCpu, make_cuda_runnable


class Block(nn.Module):
    def __init__(self, body=None):
        super().__init__()
        self.conv, self.activation = nn.Conv2d(16, 16, 3, padding=1), nn.SiLU()
        self.gain, self.gains, self.table = 1.5, [1.25], {"gain": 0.75}
        self.body = body or Block.plain

    def plain(self, x, factor=2.0):
        return squash(self.activation(self.conv(x))) * (self.gain * self.gains[0] * self.table["gain"] * factor)

    def forward(self, *args):
        return self.body(self, *args)


def squash(x):
    return x * 0.5


@pytest.fixture(params=ENGINES)
def engine(request, monkeypatch):
    make_cuda_runnable(monkeypatch)
    torch.manual_seed(0)
    return backends.ENGINES[request.param]


def image():
    return draw(1, 16, 4, 4)


def assert_change_takes_effect(engine, change, *, stock_because=None, version=1):
    """Asserts that a change made after the first replays takes effect on the next call."""
    block, x = deployed(ready(Block()), engine, version), image()
    before = [block(x), block(x)][1]
    assert block.report.replays == 2
    change(block.module)
    for _ in range(2):
        assert distance(block(x), block.module(x)) < CLOSE
    assert distance(before, block.module(x)) > 0.05
    assert block.report.replays == (2 if stock_because else 4), block.report.line()
    assert (stock_because or "") in block.report.line()


def assert_stays_eager(engine, body, reason, **policy):
    """Asserts that a `body` that cannot be replayed runs eagerly, once per call, and reports `reason`."""
    ours = ready(Block(body))
    theirs, block = copy.deepcopy(ours), deployed(ours, engine, 1, **policy)
    for call in range(3):
        x = image() * (-1) ** call
        given = [x.clone(), x.clone()]
        results = []
        for function, argument in zip((block, theirs), given, strict=True):
            torch.manual_seed(call)
            results.append(function(argument))
        assert torch.equal(*results) and torch.equal(*given)
    assert block.report.replays == 0
    assert reason in block.report.line()


# Silent failures: the block changes after it was recorded.


def test_a_replaced_weight(engine):
    assert_change_takes_effect(
        engine, lambda m: setattr(m.conv, "weight", nn.Parameter(-m.conv.weight, requires_grad=False))
    )


def test_a_weight_moved_to_new_memory(engine):
    assert_change_takes_effect(engine, lambda m: setattr(m.conv.weight, "data", -m.conv.weight))


def test_a_weight_with_new_strides_at_the_old_address(engine):
    assert_change_takes_effect(
        engine, lambda m: setattr(m.conv.weight, "data", m.conv.weight.transpose(0, 1)), version=None
    )
    block, x = deployed(ready(Block()), engine, 1), image()
    block(x)
    block.module.conv.weight.data, block.context.version = block.module.conv.weight[:8], 2
    block.module.conv.bias.data = block.module.conv.bias[:8]
    assert block(x).shape[1] == 8 and block.report.replays == 2


def test_in_place_weight_write_without_a_version(engine):
    assert_change_takes_effect(engine, lambda m: m.conv.weight.neg_(), version=None)


def test_a_removed_bias(engine):
    assert_change_takes_effect(engine, lambda m: setattr(m.conv, "bias", None))


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m, "gain", -1.0),
        lambda m: m.gains.insert(0, -1.0),
        lambda m: m.table.update(gain=-1.0),
        lambda m: setattr(m.conv, "padding_mode", "circular"),
        lambda m: setattr(m, "activation", nn.Sigmoid()),
        lambda m: setattr(m.activation, "__class__", nn.Sigmoid),
    ],
    ids=["number", "list", "dict", "padding mode", "child", "class of a child"],
)
def test_a_changed_attribute(engine, change):
    assert_change_takes_effect(engine, change)


def test_a_changed_training_flag(engine, monkeypatch):
    monkeypatch.setattr(Block, "plain", lambda m, x: m.conv(x) * (-1 if m.conv.training else 1))
    assert_change_takes_effect(engine, lambda m: m.conv.train())


@pytest.mark.parametrize("where", ["class", "class's dict", "nested dict"])
def test_state_that_is_not_an_attribute_of_the_instance(engine, where):
    class Steered(Block):
        factor, shared = 1.0, {"factor": 1.0}

        def forward(self, x):
            return self.conv(x) * self.factor * self.shared["factor"] * self.nested["a"]["b"][0]["factor"]

    block, x = deployed(ready(Steered()), engine, 1), image()
    block.module.nested = {"a": {"b": [{"factor": 1.0}]}}
    before = [block(x), block(x)][1]
    if where == "class":
        Steered.factor = -1.0
    else:
        (Steered.shared if where == "class's dict" else block.module.nested["a"]["b"][0])["factor"] = -1.0
    assert distance(block(x), -before) < CLOSE and block.report.replays == 3


@pytest.mark.parametrize("kind", [list, dict])
def test_a_block_that_edits_an_argument(engine, kind):
    def body(module, x, carried):
        earlier = carried.pop(0)
        carried.append(module.conv(x)) if kind is list else carried.update({0: module.conv(x)})
        return x + earlier

    block = deployed(ready(Block(body)), engine, 1)
    ours, theirs = ([first] if kind is list else {0: first} for first in [image()] * 2)
    for x in (image(), image(), image()):
        assert torch.equal(block(x, ours), block.module(x, theirs)) and torch.equal(ours[0], theirs[0])
    assert "edits a list or a dict" in block.report.line()


def test_a_forward_replaced_on_the_class(engine, monkeypatch):
    assert_change_takes_effect(engine, lambda m: monkeypatch.setattr(nn.SiLU, "forward", lambda self, x: x * 2))


def test_a_replaced_global_function(engine, monkeypatch):
    assert_change_takes_effect(engine, lambda m: monkeypatch.setattr(F, "silu", lambda x, inplace: x * 2))


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m.activation, "forward", lambda x: x * 2),
        lambda m: m.conv.register_forward_hook(lambda module, args, result: -result),
        lambda m: m.conv.register_forward_pre_hook(lambda module, args: -args[0]),
    ],
    ids=["forward", "hook", "pre-hook"],
)
def test_code_attached_to_an_instance(engine, change):
    assert_change_takes_effect(engine, change, stock_because="has a torch hook or a replaced forward")


def test_a_global_hook(engine):
    handles = []

    def hook(module, args, result):
        return -result if isinstance(module, nn.Conv2d) else None

    try:
        add = nn.modules.module.register_module_forward_hook
        assert_change_takes_effect(engine, lambda m: handles.append(add(hook)), stock_because="global torch hook")
    finally:
        handles[0].remove()


def test_a_weight_that_became_a_tensor_subclass(engine):
    class Packed(torch.Tensor):
        pass

    def change(m):
        m.conv._parameters["weight"] = m.conv.weight.neg_().as_subclass(Packed)

    assert_change_takes_effect(engine, change, stock_because="Packed objects")


# Silent failures: the call differs from the recorded one.


def test_a_number_among_the_arguments(engine):
    block, x = deployed(ready(Block()), engine), image()
    for factor in (2.0, -3.0, 2.0):
        assert distance(block(x, factor), block.module(x, factor)) < CLOSE
    assert (block.report.recordings, block.report.replays) == (2, 3)


def test_a_branch_on_the_shape(engine):
    block = deployed(ready(Block(lambda m, x: m.conv(x) * (1 if x.shape[2] % 2 else -1))), engine)
    for x in (image(), draw(1, 16, 3, 4), image()):
        assert distance(block(x), block.module(x)) < CLOSE
    assert (block.report.recordings, block.report.replays) == (2, 3)


def test_one_tensor_passed_twice_and_then_two(engine):
    block, x, y = deployed(ready(Block(lambda m, a, b: m.conv(a) + b)), engine), image(), image()
    for inputs in ((x, x), (x, y)):
        assert distance(block(*inputs), block.module(*inputs)) < CLOSE
    assert block.report.replays == 2


def test_other_strides(engine):
    block = deployed(ready(Block(lambda m, x: m.conv(x).contiguous().view(-1) + x.contiguous().view(-1))), engine)
    for x in (image(), image().transpose(2, 3), draw(1, 16, 4, 8)[..., ::2], draw(1, 16, 1, 1).expand(1, 16, 4, 4)):
        assert distance(block(x), block.module(x)) < CLOSE
    assert (block.report.recordings, block.report.replays) == (1, 4)


def test_autocast(engine):
    block, x = deployed(ready(Block()), engine), image()
    block(x)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert block(x).dtype == torch.bfloat16
    assert "autocast" in block.report.line()


def test_gradients(engine):
    block, x = deployed(ready(Block()), engine), image()
    block(x)
    assert block(x.requires_grad_()).grad_fn is not None
    assert "gradients" in block.report.line()


# Silent failures: the block does something that a graph would freeze or leave out.


def counts(m, x):
    m.gain += 1
    return m.conv(x) * m.gain


def keeps_its_input(m, x):
    previous, m.previous = getattr(m, "previous", None), x
    return m.conv(x) if previous is None else m.conv(x) + previous


OUTSIDE = torch.ones(1, device=DEVICE, dtype=DTYPE)

UNREPEATABLE = {
    "item": (lambda m, x: m.conv(x) * x.sum().item(), "item"),
    "bool": (lambda m, x: m.conv(x) if x.sum() > 0 else -x, "__bool__"),
    "tolist": (lambda m, x: x * x[0, 0, 0].tolist()[0], "tolist"),
    "a tensor as a size": (lambda m, x: x + torch.full((1,), x.sum(), dtype=x.dtype, device=x.device), "full"),
    "a mask as an index": (lambda m, x: x[x > 0], "__getitem__"),
    "numpy": (lambda m, x: x + torch.from_numpy(np.ones(1, "float32")).to(x), "neither an input nor a weight"),
    "a tensor from outside": (lambda m, x: x + OUTSIDE, "neither an input nor a weight"),
    "a random draw": (lambda m, x: x + torch.randn_like(x), "randn_like"),
    "dropout": (lambda m, x: F.dropout(m.conv(x), 0.5, True, inplace=True), "dropout"),
    "attention dropout": (lambda m, x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5), "scaled_dot_product"),
    "a counter": (counts, "changes its own state"),
    "a kept tensor": (keeps_its_input, "changes its own state"),
    "a write to the input": (lambda m, x: m.conv(x.mul_(2)), "writes in place"),
    "a write to a weight": (lambda m, x: x + m.conv.bias.add_(1)[:, None, None], "writes in place"),
    "out=": (lambda m, x: torch.add(m.conv(x), 1, out=x), "add"),
    "a view of the input as the result": (lambda m, x: x[:, :8], "share memory"),
}


@pytest.mark.parametrize("name", UNREPEATABLE)
def test_what_cannot_be_replayed_stays_eager(engine, name):
    assert_stays_eager(engine, *UNREPEATABLE[name])


def test_state_that_a_call_overwrites_with_the_same_value(engine):
    block, x, y = deployed(ready(Block(keeps_its_input)), engine), image(), image()
    for given in (x, x):
        block(given)
    assert torch.equal(block(y), block.module.conv(y) + x)


def test_an_untrusted_class_is_not_recorded(engine):
    assert_stays_eager(engine, None, "Block runs code from test_footguns.py", trust=Trust())


def test_an_untrusted_function_is_not_recorded(engine, monkeypatch):
    monkeypatch.setattr(F, "silu", lambda x, inplace: x * 2)
    block, x = deployed(nn.SiLU(), engine, trust=Trust()), image()
    assert torch.equal(block(x), x * 2)
    assert "code from test_footguns.py runs inside" in block.report.line()


def test_a_write_in_place_to_a_temporary_is_replayed(engine):
    block = deployed(ready(Block(lambda m, x: F.silu(m.conv(x).mul_(2), inplace=True).add_(x))), engine)
    for x in (image(), image()):
        assert distance(block(x), block.module(x)) < CLOSE
    assert block.report.replays == 2


# Silent failures: results outlive the call.


def test_caller_may_keep_and_mutate_the_outputs(engine):
    block = deployed(ready(Block(lambda m, x: (m.conv(x), x.transpose(2, 3).contiguous()))), engine)
    x, y = image(), image()
    block(x)
    kept, original = block(x), x.clone()
    for result in block(y):
        result.zero_()
    for ours, theirs in zip(kept, block.module(x), strict=True):
        assert distance(ours, theirs) < CLOSE and ours.stride()[1:] == theirs.stride()[1:]
    kept[1].zero_()
    assert torch.equal(x, original) and block.report.replays == 3


# Failures that raise, or are caught by the first-result check.


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (lambda inputs, weights: [inputs[0] * 2], "did not match torch's"),
        (lambda inputs, weights: [inputs[0] * torch.nan], "did not match torch's"),
        (lambda inputs, weights: [inputs[0][0]], "stock because"),
        (lambda inputs, weights: 1 / 0, "the engine failed with ZeroDivisionError"),
    ],
    ids=["wrong", "nan", "shape", "crash"],
)
def test_faulty_engine_falls_back_to_eager(engine, monkeypatch, run, reason):
    class Faulty(Executable):
        def bind(self, derived):
            return run

    monkeypatch.setattr(engine, "compile", lambda graph: Faulty())
    assert_stays_eager(engine, None, reason)


@pytest.mark.parametrize("update", [0.05, 0.004])
@pytest.mark.parametrize("outlier", [1, 1e4], ids=["even channels", "a massive channel"])
def test_check_rejects_a_kernel_that_drops_a_small_residual_update(monkeypatch, update, outlier):
    def block_with(kernel):
        engine = CudaEngineOnCpu()
        monkeypatch.setattr(engine, "kernels", lambda: {fused.modulate: kernel})
        return deployed(ready(Block(lambda m, x, y, gate: x + gate * y)).to("cpu", torch.float32), engine)

    def in_fp32(x, term, modulation):
        return [(x.float() + term.gate.float() * term.x.float()).to(x.dtype)] * 2

    x, y = torch.randn(2, 1, 64, 96, generator=torch.Generator().manual_seed(0)).bfloat16()
    x[..., 3] *= outlier
    inputs = x, y, torch.full((1, 1, 96), update, dtype=torch.bfloat16)
    sound, broken = block_with(in_fp32), block_with(lambda x, term, modulation: [x.clone()] * 2)
    sound(*inputs)
    assert sound.report.replays == 1
    assert torch.equal(broken(*inputs), broken.module(*inputs)) and "did not match torch's" in broken.report.line()


@pytest.mark.parametrize("level", [0.0, -1.0], ids=["zeros", "black"])
def test_check_on_noise_finds_a_fault_that_a_constant_input_hides(engine, monkeypatch, level):
    class Mirroring(Executable):
        def bind(self, derived):
            return lambda inputs, weights: [inputs[0].flip(-1) * 2]

    monkeypatch.setattr(engine, "compile", lambda graph: Mirroring())
    block, x = deployed(ready(Block(lambda m, x: x * 2)), engine), image()
    block(torch.full_like(x, level))
    assert torch.equal(block(x), x * 2) and "did not match torch's" in block.report.line()


def test_recording_is_not_kept_if_the_eager_result_is_not_finite(engine):
    block, x = deployed(ready(Block()), engine), image()
    assert block(x * torch.inf).isnan().any() and block.report.recordings == 0
    assert distance(block(x), block.module(x)) < CLOSE and block.report.recordings == 1


def test_a_call_outside_inference_mode_after_one_inside(engine):
    block, x = deployed(ready(Block()), engine, 1), image()
    with torch.inference_mode():
        block(x)
    block.context.version = 2
    assert distance(block(x), block.module(x)) < CLOSE and block.report.replays == 2


def test_an_offloaded_block_builds_no_guard_and_resumes_when_its_weights_return(engine, monkeypatch):
    block, x = deployed(ready(Block()), engine), image()
    block.module.spare = nn.Parameter(torch.empty(1, device="meta"), requires_grad=False)
    with monkeypatch.context() as unguarded:
        unguarded.setattr(binding, "Guard", None)
        assert torch.equal(block(x), block.module(x))
    assert block.report.replays == 0 and "weights are not all on" in block.report.line()
    block.module.spare = nn.Parameter(draw(1), requires_grad=False)
    assert distance(block(x), block.module(x)) < CLOSE and block.report.replays == 1
