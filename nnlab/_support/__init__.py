"""Checks of arguments and arrays, placement on devices, and printed tables."""
