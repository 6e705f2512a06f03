"""Guards, and the branches at which a warp's lanes part.

Of the parts, the one that is earliest in the code goes first, and two merge when they come to one
statement. A part waits at an instruction that needs the whole warp. All share the warp's clock.
"""

import numpy as np

from tests.ptx.machine import BLOCKED

_ALL, _NONE = bytes([1] * 32), bytes(32)
_TURN = 1000  # Instructions, after which the other warps get a look in.


def needs_whole_warp(opcode):
    return opcode.startswith(("ret", "exit", "bar")) or ".sync" in opcode


def guarded(run, flag, negated, written, whole_warp):
    """`@p instruction`: the lanes that are off keep their registers and touch no memory."""

    def run_guarded(warp):
        mask = ~warp.R[flag] if negated else warp.R[flag]
        if warp.mask is not None:
            mask = mask & warp.mask
        lanes = mask.tobytes()
        if lanes == _ALL:
            return run(warp)
        if lanes == _NONE:
            return None
        if whole_warp:
            raise NotImplementedError("The lanes of a warp diverge at an instruction for all.")
        return _masked(warp, mask, run, written)

    return run_guarded


def branch(flag, negated, target):
    """`@p bra target`. Until its parts have merged, a warp counts as being at this statement."""

    def run_branch(warp):
        if warp.parts and warp.mask is None:
            return _run_parts(warp)
        taken = ~warp.R[flag] if negated else warp.R[flag]
        lanes = warp.active(taken).tobytes()
        if 0 not in lanes:
            return target
        if 1 not in lanes:
            return None
        if warp.mask is not None:
            return {target: taken & warp.mask}
        _add(warp.parts, target, taken)
        _add(warp.parts, warp.pc + 1, ~taken)
        return _run_parts(warp)

    return run_branch


def _masked(warp, mask, run, written):
    outer, warp.mask = warp.mask, mask
    before = [warp.R[slot] for slot in written]
    result, warp.mask = run(warp), outer
    for slot, old in zip(written, before, strict=True):
        warp.R[slot] = np.where(mask, warp.R[slot], old)
    return result


def _add(parts, pc, lanes):
    parts[pc] = parts.get(pc, False) | lanes


def _run_parts(warp):
    program, parts, home = warp.block.program, warp.parts, warp.pc
    for count in range(_TURN):
        if len(parts) == 1:
            return parts.popitem()[0]
        able = sorted(pc for pc in parts if not program.whole_warp[pc])
        if not able:
            raise NotImplementedError("The lanes of a warp diverge, and do not meet again.")
        moved = any(_step(warp, pc) for pc in able)
        warp.pc = home
        if not moved:
            return home if count else BLOCKED
    return home


def _step(warp, pc):
    """Runs one statement in one part, unless it blocks."""
    program, lanes, warp.pc = warp.block.program, warp.parts[pc], pc
    if warp.pending:
        raise NotImplementedError("The lanes of a warp diverge while a wgmma runs.")
    after = _masked(warp, lanes, program.code[pc], program.writes[pc])
    if after == BLOCKED:
        return False
    del warp.parts[pc]
    if isinstance(after, dict):  # Some of its lanes have branched.
        [(target, taken)] = after.items()
        _add(warp.parts, target, taken)
        after, lanes = None, lanes & ~taken
    _add(warp.parts, pc + 1 if after is None else after, lanes)
    return True
