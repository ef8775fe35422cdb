"""`solve --backward`, and what the other commands make of its two runs."""

import json
from pathlib import Path

import pytest
import torch

import coda_agent
from coda_agent.agent.prompt import fenced
from coda_agent.errors import InputError
from coda_agent.evaluator import Evaluator, Profile, Verdict
from coda_agent.runs import read_record
from coda_agent.runs.backward import Subject, backward_task
from coda_agent.runs.derivatives import derived, usual_request
from coda_agent.runs.replay import task_to_replay
from coda_agent.runs.score.collection import collect
from coda_agent.tasks import builtin_solution, load_task
from tests.agent.conftest import server  # noqa: F401
from tests.runs.test_export import exported

FORWARD = builtin_solution("gemm_rmsnorm")
# Its gradient of `r` is wrong on purpose, so that a result shows which program ran.
MARKED = """def kernel(a, w, r, accumulator_0, d):  # marked
    with tiles(d) as t:
        scaled = store(t * per_row(r))
        d_r = row_sum(t * tile(accumulator_0))
    with gemm(scaled, w) as acc:
        d_a = store(acc)
    with gemm(scaled.T, a) as acc:
        d_w = store(acc)
    return d_a, d_w, d_r + 1000
"""


class LikesTheMarked:
    def __init__(self, task, seed):
        self.task = task

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def submit(self, source):
        profile = Profile(sizes={}, launches=(), measured=False, time_us=10 if "marked" in source else 20, limit_us=1)
        return Verdict(correct=True, stage="timing", passes=1, profiles=[profile])

    confirm = submit


@pytest.fixture
def solved(cli, server, monkeypatch):  # noqa: F811
    monkeypatch.setattr("coda_agent.evaluator.Evaluator", LikesTheMarked)
    server.script += [fenced(FORWARD), fenced(MARKED)]
    options = ["--model", "openai:m", "--turns", 1, "--max-tokens", 10**6, "--out", "run", "--json"]
    status, output, errors = cli("solve", "gemm_rmsnorm", "--backward", *options)
    assert status == 0, errors
    return json.loads(output)


def gradient_of_r(function):
    a, w = (torch.ones(shape, dtype=torch.bfloat16, requires_grad=True) for shape in [(3, 8), (4, 8)])
    r = torch.ones(3, requires_grad=True)
    return torch.autograd.grad(function(a, w, r).sum(), r)[0].unique().tolist()


def test_the_same_author_improves_on_the_derived_program_within_what_is_left(solved):
    assert (solved["backward"]["run"], solved["backward"]["best_by"]) == ("run/backward", "model")
    forward, backward = read_record(Path("run")), read_record(Path("run/backward"))
    assert [(turn.round, turn.by) for turn in backward.turns] == [(0, "rewriter"), (1, "model")]
    assert backward.author == forward.author
    assert backward.settings.max_tokens == 10**6 - forward.tokens < 10**6


def test_load_and_export_use_the_better_program_until_the_winner_changes(solved, tmp_path):
    assert gradient_of_r(coda_agent.load("run")) == gradient_of_r(exported(tmp_path, Path("run"))) == [1032]
    Path("run/best.py").write_text(FORWARD.replace("acc * per_row(r)", "per_row(r) * acc"))
    assert gradient_of_r(coda_agent.load("run")) == [32]


def test_an_edited_backward_run_is_refused(solved):
    Path("run/backward/best.py").write_text(MARKED.replace("1000", "1"))
    with pytest.raises(InputError, match="has changed since it was checked"):
        coda_agent.load("run")


def test_replay_needs_no_trust_for_a_built_in_task_and_score_counts_one_run(solved, cli):
    status, output, _ = cli("replay", "run", "--json")
    assert (status, [run["solved"] for run in json.loads(output)["runs"]]) == (0, [True, True])
    assert [[run.folder.name for run in collect([Path(path)])[0]] for path in ("run", "run/backward")] == [
        ["run"],
        ["backward"],
    ]
    assert cli("report", "run", "--out", "report.html")[0] == cli("score", "run")[0] == 0
    record = read_record(Path("run/backward"))
    record.task = record.task.model_copy(update={"text": record.task.text.replace("FORMAT = 1", "FORMAT = 1; exit()")})
    with pytest.raises(InputError, match="add --trust"):
        task_to_replay(record, "run", trust=False)


def test_resume_adds_a_backward_run_and_then_goes_on_with_it(cli, monkeypatch):
    monkeypatch.setattr("coda_agent.evaluator.Evaluator", LikesTheMarked)
    assert (
        cli("solve", "gemm_rmsnorm", "--model", f"command:printf %s '{fenced(FORWARD)}'", "--turns", 1, "--out", "run")[
            0
        ]
        == 0
    )
    for turns in (1, 2):
        assert cli("resume", "run", "--backward", "--turns", turns)[0] == 0
        assert read_record(Path("run/backward")).rounds == turns


@pytest.mark.parametrize("task", ["gemm_int4", "moe_bf16", "mlp_bias_gelu_backward"])
def test_a_task_that_can_have_no_backward_task_is_refused_before_it_is_solved(cli, task):
    assert cli("solve", task, "--backward", "--out", "run")[0] == 2
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_the_checker_passes_the_derived_program_of_a_loss_and_fails_a_wrong_one(device):
    task, source = load_task("gemm_cross_entropy"), builtin_solution("gemm_cross_entropy")
    derivative = derived(task, source, usual_request(task, source))
    with Evaluator(backward_task(task, Subject(source, derivative.saved), ("a", "w")), device=device) as judge:
        assert judge.submit(derivative.source).correct
        assert not judge.submit(derivative.source.replace("exp(", "exp2(")).correct
