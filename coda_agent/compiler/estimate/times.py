"""A time that remembers what it is spent on, and the two ways in which such times add up."""

from typing import Literal

Cause = Literal["product", "alu", "sfu", "waits", "bytes", "spills", "launch", "idle"]
Time = dict[Cause, float]

OF_THE_EPILOGUE: tuple[Cause, ...] = ("alu", "sfu", "waits", "spills")
SHARPNESS = 4  # Two equal things that overlap take 19% longer than one.


def total(time: Time) -> float:
    return sum(time.values())


def scaled(time: Time, factor: float) -> Time:
    return {cause: part * factor for cause, part in time.items()}


def in_turn(*times: Time) -> Time:
    whole: Time = {}
    for time in times:
        for cause, part in time.items():
            whole[cause] = whole.get(cause, 0.0) + part
    return whole


def overlapped(*times: Time) -> Time:
    """A little more than the longest, since nothing overlaps perfectly. Most of it is put down to the longest."""
    longest = sum(total(time) ** SHARPNESS for time in times) ** (1 / SHARPNESS)
    return in_turn(*(scaled(time, (total(time) / longest) ** (SHARPNESS - 1)) for time in times if total(time)))
