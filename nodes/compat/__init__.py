"""Nodes that exist so that workflows saved with onediff's pack open and run."""

from .legacy import node_class
from .table import TABLE

NODES: dict[str, type] = {name: node_class(name, row) for name, row in TABLE.items()}
