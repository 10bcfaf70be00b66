"""Networks, losses and penalties, and the two ways to differentiate them.

A good order in which to read the package:

    network.py       `Network`, the public description of a tree of layers
    nodes.py         each layer's place in that tree; layout.py builds it
    inputs.py        checking a user's data; padded.py has `Padded` and helpers for pytrees of data
    passes.py        the forward pass, and the hand-written backward pass
    objective.py     `Objective`: a network, a loss (losses.py) and penalties (penalties.py)
    cross_entropy.py the losses for classification
    terms.py         the terms of the objective, and their hand-written derivatives
    weighting.py     which weights and masks apply to each term
    gradients.py     the gradient by "backprop" and by "autodiff"

The public classes have only their documented methods. What the rest of nnlab needs from them is
written as functions that take the network or the objective as their first argument.
"""
