"""Arguments for each kernel, with awkward shapes and strides."""

import torch

from onediff_comfy.engines.cuda import constants, fused


def cases(dtype, device):
    """Maps each case's name to (reference operation, arguments)."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape, scale=1.0):
        return (torch.randn(shape, generator=generator) * scale).to(device, dtype)

    def image(*shape):
        return draw(*shape).contiguous(memory_format=torch.channels_last)

    def heads(batch, tokens, count, width):
        return draw(batch, tokens, count, width).transpose(1, 2)

    def norm(x, groups, bias=False, shift=False, silu=False):
        n, c = x.shape[:2]
        extras = draw(c) if bias else None, draw(n, c, 1, 1) if shift else None
        return fused.norm_groups, (x, *extras, groups, draw(c), draw(c), 1e-5, silu)

    def grouped(*shape, width, count):
        weights = [draw(width, shape[-1], scale=0.1) for _ in range(count)]
        return fused.grouped_linear, (draw(*shape), constants.address_table(*weights), *weights)

    def attend(batch, count, queries, keys, width):
        q, k, v = (heads(batch, tokens, count, width) for tokens in (queries, keys, keys))
        return fused.attention, (q, k, v, width**-0.5)

    def upsampled(x, size):
        weight = draw(80, 24, 3, 3, scale=0.1)
        return fused.upsample_convolve, (x, size, weight, constants.quarters(weight), draw(80))

    def modulated(x, images, *, update=False, normed=False, norm=None):
        vectors = draw(images, *[1] * (x.ndim - 2), 3 * x.shape[-1]).chunk(3, -1)
        gamma = draw(x.shape[-1])
        term = fused.Update(draw(*x.shape), vectors[0], gamma if normed else None, 1e-5) if update else None
        layer, rms = (True, None, 1e-6, 1.0, *vectors[1:]), (False, gamma, 1e-2, 0.0, vectors[1], None)
        return fused.modulate, (x, term, norm and fused.Modulation(*{"layer": layer, "rms": rms}[norm]))

    def joined(batch, lengths, count, width, axis, tables):
        parts = [draw(batch, length, 3, count, width)[:, :, 1].transpose(1, axis) for length in lengths]
        if not tables:
            return fused.join_heads, ([fused.Heads(part) for part in parts], axis, None)
        table = draw(tables, sum(lengths), 1, width // 2, 2, 2).transpose(1, axis)
        normed = [fused.Heads(part, draw(width), 1e-2) for part in parts]
        return fused.join_heads, (normed, axis, table.float() if axis == 2 else table)

    def video(*shape):
        return draw(*shape).contiguous(memory_format=torch.channels_last_3d)

    def convolved_video(depth, padding):
        weight = draw(32, 16, 3, 3, 3, scale=0.1)[:, :, -depth:]
        return fused.convolve, (draw(2, 16, 3, 5, 4), weight, (1, 1, 1), (padding, 1, 1), (1, 1, 1), 1)

    def convolved_frames(blank, *parts):
        weight = draw(32, parts[0].shape[1], 3, 3, 3, scale=0.1)
        return fused.convolve_frames, (blank, parts, weight, (1, 1, 1), (0, 1, 1), (1, 1, 1), 1)

    def rotated(x, shape, table, in_halves):
        return fused.rotate, (x, draw(x.shape[-1]), 1e-2, shape, table, in_halves)

    def in_slices(*, update):
        x, gamma, slices = draw(9, 96), draw(96), []
        for rows in (slice(4, None), slice(0, 1), slice(1, 4)):
            term, norm = (
                fused.Update(draw(9, 96)[rows], draw(96)),
                fused.Modulation(False, gamma, 1e-2, 1.0, *draw(2, 96)),
            )
            slices.append((rows, term, None) if update else (rows, None, norm))
        return fused.modulate_slices, (x, slices)

    flat = torch.full((1, 32, 24, 24), 200.0).to(device, dtype)
    flat[:, :, 5, 7] += 2
    sliced = draw(2, 9, 3, 2, 16)
    return {
        "bias": (fused.add_bias, (image(2, 80, 5, 7), draw(80), None, None)),
        "bias and a leaky ReLU": (fused.add_bias, (image(2, 32, 5, 7), draw(32), None, None, 0.2)),
        "bias and a ReLU": (fused.add_bias, (image(1, 16, 3, 7), draw(16), draw(1, 16, 3, 7), None, 0.0)),
        "bias and a gain": (fused.add_bias, (image(1, 16, 3, 7), draw(16), draw(1, 16, 3, 7), draw(16), 1.0, 0.2)),
        "bias and residuals": (fused.add_bias, (image(1, 32, 9, 5), draw(32), draw(1, 32, 9, 5), draw(32))),
        "sigmoid gate": (fused.sigmoid_gate, (image(2, 48, 5, 7) * 4, draw(2, 48, 5, 7), 0.5)),
        "saturated sigmoid gate": (fused.sigmoid_gate, (draw(1, 8, 1, 3, scale=200), image(1, 16, 1, 3)[:, 8:], 0.25)),
        "convolution": (fused.convolve, (draw(2, 16, 7, 5), draw(32, 16, 3, 3, scale=0.1), (2, 2), (1, 1), (1, 1), 1)),
        "narrow convolution": (fused.narrow_convolve, (image(2, 24, 5, 12)[:, :8], draw(8, 8, 17, 17, scale=0.1))),
        "narrow convolution of odd width": (fused.narrow_convolve, (draw(1, 6, 7, 9), draw(6, 6, 11, 11, scale=0.1))),
        "narrow convolution of one pixel": (fused.narrow_convolve, (draw(1, 16, 1, 1), draw(16, 16, 13, 13))),
        "groups": norm(image(2, 96, 13, 11), 8),
        "groups with everything": norm(draw(2, 80, 9, 15), 8, bias=True, shift=True, silu=True),
        "groups of one pixel": norm(image(1, 64, 1, 1), 2, shift=True),
        "groups on a flat area": norm(flat, 4),
        "rows": (fused.norm_rows, (draw(2, 5, 80), None, draw(80), draw(80), 1e-5)),
        "rows and residual": (fused.norm_rows, (draw(3, 640) + 9, draw(640, 3).T, draw(640), draw(640), 1e-5)),
        "geglu": (fused.geglu, (draw(2, 3, 2400, scale=3),)),
        "GEMM and geglu": (fused.linear_geglu, (draw(3, 50, 80), draw(512, 80, scale=0.2), draw(512))),
        "GEMM and geglu in whole tiles": (fused.linear_geglu, (draw(300, 80), draw(512, 80, scale=0.2), draw(512))),
        "stacked projections": (fused.linears, (draw(2, 9, 32), draw(48, 32, scale=0.2), draw(16, 32, scale=0.2))),
        "grouped GEMM": grouped(2, 77, 128, width=80, count=3),
        "attention": attend(2, 2, 70, 77, 64),
        "attention with odd heads": attend(1, 3, 9, 154, 40),
        "attention on one token": attend(2, 1, 5, 1, 16),
        "wide attention": (fused.wide_attention, attend(2, 1, 9, 2056, 264)[1]),
        "wide attention in two steps": (fused.wide_attention, attend(1, 2, 1030, 1032, 16)[1]),
        "attention on slices": (fused.attention, (*(t.transpose(1, 2) for t in sliced.unbind(2)), 0.25)),
        "gated sum": modulated(draw(2, 9, 96)[:, 2:], 2, update=True),
        "modulated LayerNorm": modulated(draw(2, 1, 3, 2, 80) + 5, 2, norm="layer"),
        "gated sum and LayerNorm": modulated(draw(3, 80, 5).transpose(1, 2), 1, update=True, norm="layer"),
        "normed sum and RMSNorm": modulated(draw(2, 3, 3840), 2, update=True, normed=True, norm="rms"),
        "gated sums in slices": in_slices(update=True),
        "modulations in slices": in_slices(update=False),
        "SwiGLU of a matrix": (fused.activate, (None, draw(3, 96, scale=4), "silu", draw(3, 192)[:, 96:])),
        "SwiGLU": (fused.activate, (None, draw(2, 3, 1104, scale=4), "silu", draw(2, 3, 2208)[..., 1104:])),
        "GELU after attention": (fused.activate, (draw(2, 5, 1040), draw(2, 5, 1200, scale=4)[..., 48:], "gelu", None)),
        "queries of two streams": joined(2, (3, 5), 9, 128, 2, 1),
        "queries with odd heads": joined(2, (4,), 3, 24, 1, 2),
        "values of two streams": joined(1, (1, 6), 2, 32, 2, 0),
        "rotated neighbours": rotated(draw(2, 3, 9 * 128), (2, 3, 9, -1), draw(1, 3, 1, 64, 2, 2).float(), False),
        "some rotated neighbours": rotated(draw(1, 2, 3, 48), (1, 2, 3, 48), draw(1, 2, 1, 16, 2, 2), False),
        "rotated halves": rotated(draw(2, 3, 10 * 64), (2, 3, 10, 64), draw(2, 3, 10, 32, 2, 2), True),
        "some rotated halves": rotated(draw(1, 3, 3, 9, 128)[:, :, 1], (1, 3, 9, 128), draw(1, 3, 1, 48, 2, 2), True),
        "pixels": (fused.norm_pixels, (video(1, 48, 2, 5, 7), draw(48), 1e-2, True)),
        "mirrored frames": (fused.mirror_frames, ([draw(2, 16, 1, 2, 5), video(2, 16, 3, 2, 5)],)),
        "channels": (fused.norm_channels, (image(2, 96, 5, 9), None, draw(96, 1, 1), 9.8, 1e-12, False)),
        "channels of a video": (fused.norm_channels, (video(1, 48, 2, 5, 7), draw(48), draw(48), 7.0, 1e-12, True)),
        "bias of a video": (fused.add_bias, (video(2, 32, 2, 3, 5), draw(32), draw(2, 32, 2, 3, 5), draw(32))),
        "convolution of a video": convolved_video(3, 0),
        "convolution of frames": convolved_video(1, 0),
        "convolution of padded frames": convolved_video(1, 1),
        "frames after zeros": convolved_frames(1, draw(2, 16, 1, 3, 5), video(2, 16, 3, 3, 5)[:, :, 1:]),
        "frames": convolved_frames(0, video(1, 16, 2, 3, 5), video(1, 16, 1, 3, 5)),
        "wide frames after zeros": convolved_frames(2, video(2, 64, 1, 3, 5), draw(2, 64, 2, 3, 5)),
        "upsampling": upsampled(image(2, 24, 3, 7), None),
        "upsampling of one pixel": upsampled(draw(3, 24, 1, 1), (2, 2)),
        "upsampling to an odd size": upsampled(image(1, 24, 3, 4), (5, 8)),
    }


def two_level_cases(device, dtype=torch.float16):
    """Returns the two-level kernels' cases, sized for a GPU of three SMs. M and N end inside a tile."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape, scale=1.0):
        return (torch.randn(shape, generator=generator) * scale).to(device, dtype)

    def gemm(rows, width, *epilogue):
        return fused.two_level_linear, (draw(*rows, 192), draw(width, 192, scale=0.1), *epilogue)

    def convolved(shape, outputs, size, stride, padding, *epilogue):
        weight = draw(outputs, shape[1], size, size, scale=0.05)
        return fused.two_level_convolve, (draw(*shape), weight, stride, padding, *epilogue)

    def video(blank, lengths, channels, depth, stride=1):
        parts = [draw(1, channels, length, 19, 13) for length in lengths]
        weight = draw(48, channels, depth, 3, 3, scale=0.05)
        return fused.two_level_convolve_frames, (blank, parts, weight, (1, stride, stride), (0, 1, 1), (1, 1, 1), 1)

    residuals = draw(144), draw(2, 144, 9, 11), draw(144)
    only_bf16 = {
        "convolution of 96 channels": convolved((3, 96, 20, 9), 32, 3, 1, 1, draw(32), None, None),
        "first frames of a video": video(2, [2], 96, 3),
        "later frames of a video": video(0, [2, 3], 64, 3),
        "frames of a video one by one": video(0, [5], 64, 1, stride=2),
    }
    return (only_bf16 if dtype == torch.bfloat16 else {}) | {
        "GEMM on rows with gaps": (
            fused.two_level_linear,
            (draw(2, 150, 200)[..., 8:136], draw(48, 128), None, None),
        ),
        "GEMM": gemm((2, 70), 144, None, None),
        "GEMM in whole tiles": gemm((300,), 112, draw(112), None),
        "GEMM in two bands": gemm((1100,), 144, draw(144), draw(144, 1100).T),
        "Q, K and V": (fused.two_level_linears, (draw(2, 70, 64), *(draw(144, 64, scale=0.1) for _ in range(3)))),
        "K and V": (fused.two_level_linears, (draw(130, 128), *(draw(16, 128, scale=0.1) for _ in range(2)))),
        "GEGLU": (fused.two_level_geglu, (draw(300, 128), draw(144, 128, scale=0.1), draw(144))),
        "GEGLU in whole tiles": (fused.two_level_geglu, (draw(300, 64), draw(240, 64, scale=0.1), draw(240))),
        "convolution": convolved((2, 128, 9, 11), 144, 3, 1, 1, *residuals),
        "convolution in whole tiles": convolved((3, 64, 13, 7), 112, 3, 1, 1, None, None, None),
        "convolution with a stride": convolved((3, 64, 20, 17), 16, 3, 2, 1, draw(16), None, None),
        "convolution with no padding": convolved((3, 64, 21, 20), 16, 3, 2, 0, draw(16), None, None),
        "convolution of single pixels": convolved((260, 64, 1, 1), 16, 3, 1, 1, None, None, None),
        "1x1 convolution": convolved((2, 128, 9, 11), 144, 1, 1, 0, *residuals[:2], None),
    }


def chain_cases(device):
    """Maps each case's name to arguments for `convolve_chain`. Pixels and channels end inside a tile."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape):
        return torch.randn(shape, generator=generator).to(device)

    def layer(outputs, inputs, upsamples=False, **fields):
        return fused.ConvLayer(upsamples, draw(outputs, inputs, 3, 3) / (3 * inputs**0.5), draw(outputs), **fields)

    dense = [
        layer(32, 32, slope=0.2, joins=True),
        layer(32, 64, residuals=[(0.2, 0)]),
        layer(32, 32, residuals=[(0.5, 2), (0.2, 0)], is_output=True),
    ]
    uneven = [
        layer(40, 20, slope=3 * draw(40), is_output=True),
        layer(16, 40, activation="silu")._replace(bias=None),
        layer(16, 16, slope=draw(1)),
        layer(3, 16, is_output=True),
    ]
    enlarging = [layer(16, 16, True, activation="mish"), layer(32, 16, True, activation="gelu", is_output=True)]
    return {
        "dense block": (draw(2, 32, 5, 13), dense),
        "uneven channels": (draw(1, 7, 20, 9).transpose(1, 2), uneven),
        "upsampling": (draw(2, 16, 1, 5), enlarging),
        "single pixels": (draw(130, 16, 1, 1), [layer(32, 16, slope=0.0, is_output=True)]),
    }


def fp8_cases(dtype, device):
    x, weight, bias = cases(dtype, device)["GEMM and geglu"][1]
    gamma, beta = 1 + weight[0], weight[1]
    scale = constants.norm_scale(gamma, beta)
    operands = fused.to_fp8(x, scale), scale, constants.weight_fp8(weight), constants.weight_scale(weight), bias
    return {
        "rows": (fused.norm_rows_fp8, (x, x.flip(0), gamma, beta, 1e-5, scale)),
        "GEMM": (fused.linear_fp8, (*operands, dtype)),
        "GEMM and geglu": (fused.linear_geglu_fp8, operands),
        "quantize": (fused.quantize, (x, x.abs().amax((1, 2)).float())),
    }
