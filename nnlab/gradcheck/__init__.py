"""The gradient of any function: references and verdicts. Nothing here knows of networks."""
