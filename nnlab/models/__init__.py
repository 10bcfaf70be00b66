"""Constructors for the usual architectures."""
