"""Checks and studies of a network, layer by layer."""
