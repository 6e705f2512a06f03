"""Evaluates a Mosaic GPU kernel's jaxpr in NumPy, on one thread.

A launch is one host callback that never calls back into JAX, so it cannot wait on XLA's thread
pool. Warpgroups are generators that yield at a barrier. Asynchronous operations take effect when
issued, and vector clocks prove that no other timing could have given another result.

    lowering       replaces a launch with the callback
    launch         runs the grid, and schedules the warpgroups of a block
    warps          schedules the warps of a warp mesh
    program        turns a jaxpr into steps; control flow and scopes
    arithmetic     operations on values
    instructions   operations on memory and barriers
    tcgen05        Blackwell's matmuls, and its loads and stores of tensor memory
    memory         buffers, views of them, and the record of who touched each element
    tensor_memory  where an allocation lies in tensor memory
    unions         where the members of a `RefUnion` lie
    ordering       warpgroups, barriers and their clocks
"""
