"""`bench tasks` at toy sizes on the CPU, with the host's clock for a GPU's and with no Inductor."""

import json
import pickle
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from coda_agent.bench import tasks
from coda_agent.bench.record import Result
from coda_agent.compiler import Target
from coda_agent.evaluator.checks import Rejected
from coda_agent.evaluator.machine import find_machine
from coda_agent.tasks import builtin_solution, load_task, parse_task
from coda_agent.tasks.shapes import with_tokens
from tests.bench.test_subcommands import Graphless

TOY = """
name: toy
inputs:
  w: {type: "bf16[N, K]", values: weight}
  x: bf16[B, T, K]
reference: |
  def reference(w, x):
      return (x @ w.T).float().logsumexp(-1)
shapes:
  - {B: 4, T: 10, N: 16, K: 32}
"""


class Untimed(Graphless):
    def waits_for_device(self, run):
        return False

    def seconds(self, run, repeats):
        return 1.0 * repeats


@pytest.fixture
def machine(monkeypatch):
    cpu = torch.device("cpu")
    machine = replace(find_machine("cpu"), target=Target.of(cpu), clock=Untimed(cpu))

    def in_this_process(jobs, *_):
        return [(job.case, tasks.race_case(pickle.loads(pickle.dumps(job)), lambda _: None, machine)) for job in jobs]

    monkeypatch.setattr("coda_agent.evaluator.machine.find_machine", lambda: machine)
    monkeypatch.setattr(tasks, "run_jobs", in_this_process)
    monkeypatch.setattr(tasks.session, "hardware", lambda: ("", 1))
    monkeypatch.setattr(tasks, "compile_rival", lambda function, *_: function)
    return machine


@pytest.mark.parametrize(("count", "batch", "length"), [(24, 4, 6), (1000, 4, 250), (6, 2, 3), (1, 1, 1)])
def test_tokens_are_shared_among_the_rows_sizes(count, batch, length):
    assert with_tokens(parse_task(TOY, "toy"), count) == {"B": batch, "T": length, "N": 16, "K": 32}


def test_a_task_is_raced_at_each_count_and_at_each_of_its_own_sizes_once():
    assert [job.case.tokens for job in tasks.select(["moe_int4"], [24, 64], trust=False)] == [24, 64, 512]


def test_a_runs_winner_races_the_rewriters_program_at_the_tasks_own_size():
    winner = min((Path(__file__).parents[2] / "runs/recorded").rglob("best.py"))
    jobs = tasks.select([str(winner.parent)], [24], trust=True)
    assert [job.case.sizes for job in jobs] == list(parse_task(jobs[0].case.text, "its task").shapes)
    assert jobs[0].contenders == ("run", "rewriter") and jobs[0].case.sources == {"run": winner.read_text()}


def test_a_size_that_the_rows_have_twice_gets_the_counts_root():
    assert with_tokens(parse_task(TOY.replace("[B, T, K]", "[T, T, K]").replace("B: 4, ", ""), "toy"), 1000)["T"] == 32


def test_a_tasks_file_gets_the_rewriters_program_timed_launch_by_launch(cli, machine, tmp_path):
    (tmp_path / "toy.yaml").write_text(TOY)
    status, out, _ = cli("bench", "tasks", "toy.yaml", "--tokens", 6, "--json")
    launches, times, (summary,) = json.loads(out)["tables"].values()
    assert status == 0 and [row["tokens"] for row in times] == [6, 40] and all(row[tasks.PRODUCTS] for row in times)
    assert [row["launch"] for row in launches] == ["block 1", "vector"] * 2
    assert (summary["program"], summary["cases"]) == ("rewriter", 2)


def test_a_wrong_program_is_not_timed(machine):
    task, source = load_task("gemm_rmsnorm"), builtin_solution("gemm_rmsnorm").replace("acc *", "acc +")
    case = tasks.Case(0, task.name, task.text, {"M": 8, "N": 16, "K": 32}, 8, {"run": source})
    with pytest.raises(Rejected):
        tasks.race_case(tasks.Job(case, ("run",)), lambda _: None, machine)


def test_the_faster_of_two_programs_counts_where_either_was_timed():
    def results(**times):
        raced = {name: tasks.Raced(status="timed", us=us, spread=0, launches=[]) for name, us in times.items()}
        refusal = {"rewriter": Result(status="unsupported", note="no rule")}
        return refusal | raced | {tasks.COMPILE: Result(status="timed", us=8, spread=0)}

    first, second = (tasks.Case(0, name, "", {"M": 1}, 1, {}) for name in "ab")
    tables = tasks.tabulate([(first, results(run=4, rewriter=1)), (second, results(run=4))])
    (faster,) = [row for row in tables["Speed-ups"] if row["program"] == "the faster"]
    assert faster["geometric mean"] == pytest.approx(4) and (faster["worst"], faster["at"]) == (2, "b at M=1")
    assert [row["why"] for row in tables["Not timed"]] == ["no rule"]
