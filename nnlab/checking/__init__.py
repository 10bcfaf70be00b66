"""Gradient checks: references, verdicts and reports, and studies of the gradient."""
