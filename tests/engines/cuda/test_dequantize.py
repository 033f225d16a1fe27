"""The GGUF kernel against the `gguf` package's own dequantisation."""

import gguf
import numpy
import pytest
import torch

from onediff_comfy.engines.cuda.kernels.gguf_weights import dequantize
from onediff_comfy.register_comfy.gguf import BLOCK_SIZES
from support.blocks import DEVICE
from support.launches import make_kernels_runnable

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Random bytes hold infinite scales.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def runnable(monkeypatch):
    make_kernels_runnable(monkeypatch)


def assert_unpacks(data, kind, dtype):
    wanted = torch.from_numpy(gguf.quants.dequantize(data.cpu().numpy(), gguf.GGMLQuantizationType[kind])).flatten()
    found = dequantize(data, kind, dtype).cpu()
    is_finite = wanted.to(dtype).isfinite()
    assert found.dtype == dtype and is_finite.float().mean() > 0.3 and not found[~wanted.isfinite()].isfinite().any()
    # Only a fused multiply-add may differ from numpy, by the rounding of the block's largest product.
    peaks = wanted.view(-1, 16).nan_to_num(0, 0, 0).abs().amax(1).repeat_interleave(16)
    allowed = torch.finfo(dtype).eps * wanted.abs() + 1e-6 * peaks + torch.finfo(dtype).smallest_normal / 1024
    assert ((found.float() - wanted).abs() <= allowed)[is_finite].all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", BLOCK_SIZES)
def test_random_blocks_match_the_gguf_package(kind, dtype):
    values, nbytes = BLOCK_SIZES[kind]
    assert (values, nbytes) == gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    generator, blocks = torch.Generator().manual_seed(nbytes), 2 * 4096 // values + 3
    data = torch.randint(256, (blocks, nbytes), generator=generator, dtype=torch.uint8)
    assert_unpacks(data.to(DEVICE), kind, dtype)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"])
def test_a_quantised_matrix_at_an_unaligned_address(kind):
    matrix = numpy.random.default_rng(0).standard_normal((5, 96), numpy.float32)
    packed = torch.from_numpy(gguf.quants.quantize(matrix, gguf.GGMLQuantizationType[kind]))
    data = torch.cat([packed.new_zeros(2), packed.flatten()]).to(DEVICE)[2:].view(packed.shape)
    assert_unpacks(data, kind, torch.float32)
    assert abs(dequantize(data, kind, torch.float32).cpu().numpy() - matrix.flatten()).max() < 0.4
