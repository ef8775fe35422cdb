"""A record as the first release wrote it, of scripted replies. Never change the file: change the code that reads it."""

import json
import shutil
from pathlib import Path

import pytest

from coda_agent.runs import read_record

RUN = Path(__file__).parent / "fixtures" / "format-1"


def holds(now, then):
    """Whether all that was written is still there. Fields may have been added."""
    if isinstance(then, dict):
        return all(name in now and holds(now[name], value) for name, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


def test_it_opens_with_nothing_lost():
    record = read_record(RUN)
    assert holds(record.model_dump(mode="json"), json.loads((RUN / "run.json").read_text()))
    assert [turn.correct for turn in record.turns] == [False, False, False, True, True]
    assert (record.winner, record.turns[4].repeats, record.turns[0].program) == (3, 3, None)


def test_it_is_scored_and_reported(cli, tmp_path):
    status, out, err = cli("score", RUN, "--json")
    (row,) = json.loads(out)["scores"]
    assert (status, err, row["solved"], row["turns_to_correct"]["value"]) == (0, "", 1, 4)
    assert cli("report", RUN, "--out", tmp_path / "page.html")[0] == 0
    assert "The bias is added, not subtracted." in (tmp_path / "page.html").read_text()


@pytest.mark.slow
def test_the_real_evaluator_reproduces_it(cli, tmp_path):
    status, out, _ = cli("replay", shutil.copytree(RUN, tmp_path / "moved"), "--trust", "--json")
    (run,) = json.loads(out)["runs"]
    assert (status, run["differences"], run["solved"]) == (0, [], True)
    assert [turn["verdict"] and turn["verdict"]["stage"] for turn in run["turns"][:3]] == [None, "parse", "algebra"]
