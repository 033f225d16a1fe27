"""One model's call: finding its blocks, its proxy and its full graph."""
