"""The cache of compiled programs, precision, and all tuning for one backend.

Start with `programs`, which the rest of nnlab uses in place of `jax.jit`. It rests on
`fingerprint`, `hoisting`, `trace_cache` and `cache`, which chooses its `compiler_options`.
`precision`, `members` and `threefry` are transformations of a traced function, written with the
helpers in `jaxprs`. Mixed precision also uses `activations` and `fused_attention`.
`explicit_axes` lets any layer run on a mesh, and `convolutions` and `materialize` are tuning
for the CPU.
"""
