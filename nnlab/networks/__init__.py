"""Networks: the sweep and the δ recursion, losses, penalties and the objective."""
