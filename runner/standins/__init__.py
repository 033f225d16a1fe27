"""Stand-ins: model files with real architectures and seeded weights. They load in stock nodes and generate noise."""

from .catalogue import StandIn, parse
from .picture import PICTURE, draw_picture
from .store import provide, provide_named

__all__ = ["PICTURE", "StandIn", "draw_picture", "parse", "provide", "provide_named"]
