"""Where a failed gradient starts: one file for each kind of origin, and `search` over them."""
