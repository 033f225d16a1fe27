"""A tiny transformer spends about a tenth of its arithmetic outside its blocks, far more than a real one."""

from dataclasses import replace


def of_its_blocks(report):
    """Returns the report as if the model had no layers outside its blocks."""
    work = {
        method: tuple(layer for layer in layers if not layer[0].startswith("outside "))
        for method, layers in report.work.items()
    }
    return replace(report, work=work)
