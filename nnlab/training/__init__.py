"""Training: a step, a compiled chunk of steps, a host loop, a data source and a checkpoint.

Each file uses only those before it, so read them in this order.

placement       the mesh, and how arrays are split over it
options         the arguments of `fit`, checked
batches         a user's data as checked batches on the device
metrics         means over examples, and users' metrics
task            all that training asks of a model
target_use      what a loss function gets for masked targets, and which it would misread
objective_task  the task of an `Objective`
function_task   the task of a plain loss function, with Flax NNX and Equinox models
optimizers      what optax's optimisers need beyond a gradient
step            one step, as a pure function
tracing         the step, traced into programs
evaluation      `evaluate`, and validation
shuffle         the order of the rows
chunk           one compiled call: many steps, and the decisions at the end of an epoch
sources         the chunks of arrays
iterables       the chunks of an iterable of batches
start           a run's first state, and the size of its chunks
result          what a run returns and raises
host_copy       a copy of the run on the host
trainer         the host's state between two compiled calls
checkpoint      a run on disk
host            the host loop: checks, callbacks, checkpoints and exceptions
fit, fit_many   the entry points
"""
