"""Training. Each file uses only those before it, so read them in this order.

learner      all that training asks of a model
supervised   an `Objective`'s answers
plain        a plain loss function's answers
optimizers   what optax's optimisers need beyond a gradient
step         one step, as a pure function
data         rows on the device or streamed, their order, and means over them
job          a run as the loop sees it: traced programs, and a plan of short scans
loop         the compiled loop
driver       the length of each compiled call, and the way back to a sound state
identity     what makes a run the same run
checkpoint   a run on disk
result       what a run returns and raises
host         the loop around the compiled calls: checks, callbacks, checkpoints, exceptions
fit          `fit` and `evaluate`
fit_many     a stack of runs
"""
