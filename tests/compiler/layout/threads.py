"""What a layout means, element by element."""

import functools
import itertools


def spanned(bases):
    elements = [(0, 0)]
    for down, across in bases:
        elements += [(row ^ down, column ^ across) for row, column in elements]
    return elements


@functools.cache
def held(layout):
    """Each thread's elements."""
    threads, registers = spanned([*layout.lanes, *layout.warps]), spanned(layout.registers)
    return [{(row ^ down, column ^ across) for down, across in registers} for row, column in threads]


def covers(layout):
    return set().union(*held(layout)) == set(itertools.product(range(layout.rows), range(layout.columns)))
