"""Ctrl-C while a call that has failed is being undone."""

import itertools

from jaxattn._support import undo
from tests.interrupts import Failed, interrupted_at


def test_ctrl_c_at_any_point_of_a_failing_call_changes_nothing():
    state = {"a": 0, "b": 0}

    @undo.atomic
    def change_and_fail():
        for key in state:
            undo.keep(state, key)
            state[key] = 1
        raise Failed

    for point in itertools.count():
        try:
            with interrupted_at(point):
                change_and_fail()
        except Failed:
            break
        finally:
            assert state == {"a": 0, "b": 0}, point
    assert point > 15
