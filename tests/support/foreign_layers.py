"""Stands for another pack's code, in tests that trust their own file."""

from torch import nn


class Linear(nn.Linear):
    calls = 0

    def forward(self, x):
        Linear.calls += 1
        return super().forward(x)


def halve_the_input(layer, args):
    args[0].mul_(0.5)
