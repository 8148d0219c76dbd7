"""The ops' GPU versions, in Triton. Importing this registers their launchers; docs/guide/gpu.md explains the design.

A launcher never reads a tensor's values, so a CUDA graph can capture it. Where the size of a result depends on
values, the result is padded at its end to the most that the arguments' shapes allow.
"""

from autodeploy.kernels.triton import (
    attention,
    conv,
    drafting,
    embedding,
    experts,
    follow_on,
    kv_cache,
    logits,
    lora,
    matmul,
    noise,
    recurrence,
    relaxed,
    routes,
    rows,
    sampling,
    shared_cache,
    trees,
    verify,
)
from autodeploy.kernels.triton.regions import launcher
