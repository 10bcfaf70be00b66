"""The parts of `audit`: the points that it tries, the modes, the search, and the reproducers."""
