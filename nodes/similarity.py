"""Structural similarity (SSIM) of two images."""

import torch
from torch.nn import functional

_WINDOW = 7


def ssim(first: torch.Tensor, second: torch.Tensor) -> float:
    """Returns the mean SSIM of two [height, width, channel] images with values from 0 to 1.

    It uses scikit-image's default window and constants, as onediff did, so that saved thresholds keep their meaning.
    """
    window = min(_WINDOW, *first.shape[:2])
    x, y = (picture.cpu().double().movedim(-1, 0) for picture in (first, second))
    mean_x, mean_y, mean_xx, mean_yy, mean_xy = (
        functional.avg_pool2d(values, window, stride=1) for values in (x, y, x * x, y * y, x * y)
    )
    unbiased = window**2 / max(window**2 - 1, 1)
    squares, product = mean_x**2 + mean_y**2, mean_x * mean_y
    luminance = (2 * product + 0.01**2) / (squares + 0.01**2)
    structure = (2 * unbiased * (mean_xy - product) + 0.03**2) / (unbiased * (mean_xx + mean_yy - squares) + 0.03**2)
    return float((luminance * structure).mean())
