"""Compile the named built-in tasks, or all, for Hopper and with the portable back end for one other GPU in turn."""

import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle

import triton

from coda_agent.compiler import Target, lower
from coda_agent.primitives import parse, verify
from coda_agent.tasks import builtin_names, builtin_solution, load_task, meta_arguments


def compile_task(name: str, other: str) -> str:
    task = load_task(name)
    arguments = meta_arguments(task, task.shapes[0])
    program = verify(parse(builtin_solution(name)), arguments)
    lower(program, arguments, Target.named("sm_90"), "hopper")
    lower(program, arguments, Target.named(other))
    return f"{name} compiles for sm_90 and {other} with Triton {triton.__version__}"


if __name__ == "__main__":
    with ProcessPoolExecutor(2) as pool:
        for line in pool.map(compile_task, sys.argv[1:] or builtin_names(), cycle(["sm_80", "sm_89", "sm_100"])):
            print(line, flush=True)
