"""Looking for trouble away from one ordinary point: the points, the modes, and the search."""
