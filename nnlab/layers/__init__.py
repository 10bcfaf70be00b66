"""Layers, one file a family, each `forward` beside its hand-written `backward`."""
