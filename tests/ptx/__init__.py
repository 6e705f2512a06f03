"""Runs Mosaic GPU kernels on the CPU from the PTX and the launch code that a card would be given.

    from tests.ptx.card import run_ptx

    with run_ptx("h100") as recording:
        conformance.check(case, backend="mosaic")

It is written from NVIDIA's PTX ISA, and shares no arithmetic with `interpret_gpu`. A fault that a
card would trap on, hang on or leave undefined is a `KernelError`. What the runner does not know is
a `NotImplementedError`, which is no verdict on the kernel.

    card           `run_ptx`: replaces each launch with a run of its compiled code
    assembler      the process that compiles for one GPU
    host           runs the launch code: the grid, the parameters and the tensor maps
    parser         splits PTX into statements
    program        turns each statement into a function of a warp
    divergence     guards, and branches that only some lanes take
    isa            what each instruction does
    machine        warps, blocks and the order in which they run
    memory         global and shared memory, with their bounds and races
    tensor_memory  the same for Blackwell's tensor memory
    generate       a command that runs a real checkpoint
"""
