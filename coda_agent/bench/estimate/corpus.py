"""The programs that the estimate is fitted to and scored on, and the sizes at which they are timed."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch
from ruamel.yaml import YAML

from coda_agent.agent.rewriter import CannotRewrite, candidates
from coda_agent.bench.estimate.epilogues import RECIPES, generated
from coda_agent.bench.estimate.records import Problem, Subject
from coda_agent.compiler.plan.workload import expert_count
from coda_agent.errors import InputError, ProgramError
from coda_agent.primitives import Program, parse, verify
from coda_agent.primitives.rows import statistics_in
from coda_agent.tasks import Sizes, builtin_names, builtin_solution, load_task, meta_arguments
from coda_agent.tasks.sizes import SizeError

# A subject is timed once in each of these ranges of tokens; a generated one, in two of them.
TOKENS = ((1, 4, 16, 24, 64, 100), (200, 512, 1000, 2048), (3000, 4096, 8192, 16384))
SCALES = (0.25, 0.375, 0.5, 0.75, 1, 1, 1.5, 2)  # of every size from LEAST_SCALED up
LEAST_SCALED = 768
MOST_PRODUCTS, FP32_SLOWER, MOST_BYTES = 1e12, 12, 2e9  # so that no program takes more than a few milliseconds
HELD_OUT = 0.45  # of the programs of each kind, among the built-in tasks and among the others
RELATED = ("moe", "rope", "glu", "entropy", "loss", "gelu", "norm")  # built-in tasks with one of these in their names


def corpus(seed: int = 0) -> tuple[dict[str, Subject], list[Problem]]:
    """The problems are shuffled, so that a run that is cut short still has some of every kind."""
    rng, subjects, problems = random.Random(seed), {}, []
    strata: dict[str, tuple[str, bool]] = {}
    counts = Counter[str]()
    for name, subject, shape, ranges in _subjects(rng):
        subjects[name] = subject
        found = [sizes for tokens in ranges if (sizes := _sizes(subject, shape, tokens, rng))]
        problems += [Problem(subject=name, sizes=sizes) for sizes in found]
        strata.setdefault(subject.family, (kind_of(verified(subject, shape)[0]), isinstance(subject.inputs, str)))
        counts[subject.family] += len(found) * len(subject.programs)
    held_out, owed = set(), defaultdict[tuple[str, bool], float](float)
    for family in rng.sample(list(strata), len(strata)):
        owed[strata[family]] += HELD_OUT * counts[family]
        if owed[strata[family]] > counts[family] / 2:
            held_out.add(family)
            owed[strata[family]] -= counts[family]
    for subject in subjects.values():
        subject.held_out = subject.family in held_out
    rng.shuffle(problems)
    return subjects, problems


def verified(subject: Subject, sizes: Sizes) -> list[Program]:
    arguments = meta_arguments(subject.task(sizes), sizes)
    return [verify(parse(source), arguments) for source in subject.programs.values()]


def kind_of(program: Program) -> str:
    terms = [term for block in program.blocks for term in block.terms]
    if any(map(expert_count, program.blocks)):
        return "experts"
    if any(block.quantized for block in program.blocks):
        return "quantized"
    if any(statistics_in(block.results) for block in program.blocks):
        return "whole rows"
    if not terms:
        return "no product"
    return "fp32" if any(term.left.dtype == torch.float32 for term in terms) else "16 bits"


def _subjects(rng: random.Random) -> Iterator[tuple[str, Subject, Sizes, list[tuple[int, ...]]]]:
    for name in builtin_names():
        task, programs = load_task(name), {"solution": builtin_solution(name)}
        with suppress(CannotRewrite):
            programs |= {f"rewriter_{rank}": source for rank, source in enumerate(candidates(task), 1)}
        distinct = {
            _outline(verify(parse(source), meta_arguments(task, task.shapes[0]))): key
            for key, source in reversed(programs.items())
        }
        subject = Subject(
            family=next((word for word in RELATED if word in name), name),
            inputs=name,
            programs={key: source for key, source in programs.items() if key in distinct.values()},
        )
        for index, shape in enumerate(task.shapes):
            yield name + f"_{index}" * (index > 0), subject, shape, list(TOKENS)
    for name, entry in YAML(typ="safe").load(Path(__file__).with_name("subjects.yaml")).items():
        yield (
            name,
            Subject(family=name, inputs=entry["inputs"], programs=entry["programs"]),
            entry["shape"],
            list(TOKENS),
        )
    for number, (kind, length) in enumerate(RECIPES):
        subject, shape = generated(f"generated_{number}", kind, length, rng)
        yield subject.family, subject, shape, [rng.choice(TOKENS[:2]), rng.choice([TOKENS[1], TOKENS[2], TOKENS[2]])]


def _outline(program: Program) -> tuple[tuple[int, ...], ...]:
    """Programs that agree in this are the same but for their spelling."""
    return tuple((len(block.terms), len(block.stores), len(block.reductions)) for block in program.blocks)


def _sizes(subject: Subject, shape: Sizes, tokens: tuple[int, ...], rng: random.Random) -> Sizes | None:
    """Scaling keeps a size's alignment."""
    first, *others = shape
    for _ in range(20):
        sizes = shape | {first: rng.choice(tokens)}
        for name in (name for name in others if shape[name] >= LEAST_SCALED):
            sizes[name] = math.ceil(shape[name] * rng.choice(SCALES) / 128) * 128 + shape[name] % 128
        with suppress(InputError, ProgramError, SizeError):
            if all(map(_is_quick, verified(subject, sizes))):
                return sizes
    return None


def _is_quick(program: Program) -> bool:
    products = sum(
        block.rows * block.width * term.left.shape[2] * (FP32_SLOWER if term.left.dtype == torch.float32 else 1)
        for block in program.blocks
        for term in block.terms
    )
    views = [view for block in program.blocks for view in (*block.reads, *(store.target for store in block.stores))]
    size = sum(math.prod(buffer.shape) * buffer.dtype.itemsize for buffer in {view.buffer for view in views})
    return products <= MOST_PRODUCTS and size <= MOST_BYTES
