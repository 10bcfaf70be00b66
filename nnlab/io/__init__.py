"""Files: the container, architectures as JSON, and the readers of tables."""
