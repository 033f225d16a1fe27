"""Model files with the real architectures and seeded weights. They load through the stock nodes and draw noise."""

from .catalogue import StandIn, parse
from .picture import PICTURE, draw_picture
from .store import provide, provide_named

__all__ = ["PICTURE", "StandIn", "draw_picture", "parse", "provide", "provide_named"]
