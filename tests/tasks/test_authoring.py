import hashlib
import re
from pathlib import Path

import pytest
import torch

from coda_agent.primitives import meaning, parse, verify
from coda_agent.tasks import derive_shape, draw, exact, load_task, widen
from coda_agent.tasks.lint import lint

AUTHORING = Path(__file__).parents[2] / "authoring"


@pytest.mark.parametrize("path", sorted(AUTHORING.glob("*/*.yaml")), ids=lambda path: path.stem)
def test_a_task_from_another_project_is_named_as_its_file_and_lints_clean(path):
    task = load_task(str(path))
    assert task.name == path.stem
    assert lint(task) == []


@pytest.mark.parametrize("path", sorted(AUTHORING.glob("tuning/*.yaml")), ids=lambda path: path.stem)
def test_each_tuning_task_has_a_program_that_means_what_its_reference_does(path):
    task = load_task(str(path))
    arguments = draw(task, derive_shape(task, "small"), vary_scalars=True)
    program = verify(parse((AUTHORING / "programs" / f"{path.stem}.py").read_text()), arguments)
    torch.testing.assert_close(meaning(program, widen(task, arguments)), exact(task, arguments))


def test_each_pair_is_split_by_the_digests_of_its_names():
    pairs = re.findall(r"\| `(\w+)` \| `(\w+)` \|", (AUTHORING / "README.md").read_text())
    assert pairs
    for tuning, kept in pairs:
        assert hashlib.sha256(kept.encode()).digest() < hashlib.sha256(tuning.encode()).digest()
    for half, names in zip(["tuning", "kept"], zip(*pairs, strict=True), strict=True):
        assert sorted(names) == sorted(path.stem for path in (AUTHORING / half).glob("*.yaml"))
