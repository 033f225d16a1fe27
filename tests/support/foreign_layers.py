"""Imitates another pack's code, for tests that trust their own file."""

from torch import nn


class Linear(nn.Linear):
    calls, keeps_one_token = 0, False

    def forward(self, x):
        Linear.calls += 1
        return super().forward(x[:, :1] if self.keeps_one_token else x)


class IntoOneBuffer:
    """A hook that returns every result in the same buffer."""

    buffer = None

    def __call__(self, layer, args, result):
        if self.buffer is None or self.buffer.shape != result.shape:
            self.buffer = result.clone()
        return self.buffer.copy_(result)[:]


def halve_the_input(layer, args):
    args[0].mul_(0.5)


def replace_the_result(constant, layer, args, result):
    return constant.expand_as(result)


def raise_epsilon(norm, layer, args):
    norm.eps += 0.5
