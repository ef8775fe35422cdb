"""The command, with an evaluator that reads its verdicts from the programs. test_end_to_end.py has the real one."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from coda_agent.agent.optimize.report import Report
from coda_agent.graph.library import Library
from coda_agent.runs.storage import sole_writer
from tests.agent.fakes import program, reply
from tests.agent.server import Fails, Says
from tests.runs.samples import A100


@pytest.fixture
def run(cli, problem, machine):
    def run(*options, status=0):
        found, out, err = cli("optimize", problem, "--out", "lib", "--only", "inference", "--json", *options)
        assert found == status, err
        return json.loads(out)

    return run


def saying(outcome, first=""):
    """An author that notes the name of each task that it is asked about."""
    command = f"grep -oE '^name: (up|down)_inference' >> asked; {first}printf %s {shlex.quote(reply(outcome))}"
    return "--model", f"command:{command}", "--turns", 1


def asked():
    return [line.split()[1].partition("_")[0] for line in Path("asked").read_text().splitlines()]


def by_name(report, field):
    return {one["name"].partition("_")[0]: one[field] for one in report["regions"]}


def authors(report):
    return {name: author and author.partition(":")[0] for name, author in by_name(report, "author").items()}


def files():
    return {file: file.read_bytes() for file in Path("lib").rglob("*") if file.is_file()}


def test_the_report_has_each_regions_program_and_times_and_the_whole_step(cli, problem, machine):
    machine.device = "cpu"
    status, out, err = cli("optimize", problem, "--out", "lib", "--only", "inference", *saying("takes(25)"))
    assert (status, "[2/2]" in err) == (0, True)
    assert out.count("return takes(25)") == out.count("50.0   25.0  command:") == 2
    assert "since there is no GPU" in " ".join(out.split())
    assert "a step of inference, estimated" in out


def test_an_authors_program_is_kept_only_where_it_beats_the_rewriters(run, machine):
    machine.rewritten = {"up": 30.2, "down": 60}
    report = run(*saying("takes(30)"))
    assert authors(report) == {"up": "rewriter", "down": "command"}
    assert by_name(report, "after_us") == {"up": 30.2, "down": 30}
    assert ["takes" in entry.source for entry in Library.open("lib").entries] == [True, False]
    (step,) = report["steps"]
    assert step["contenders"]["library"]["us"] < step["contenders"]["no library"]["us"]


def test_a_region_whose_own_program_beats_its_tasks_is_solved_with_no_file(run, monkeypatch):
    monkeypatch.setattr("coda_agent.agent.optimize.contest.program_us", lambda *_: 1e9)
    assert [(one["solved"], one["author"], one["program"]) for one in run()["regions"]] == [
        (True, "rewriter", None)
    ] * 2
    assert not any(entry.source for entry in Library.open("lib").entries)


def test_a_wrong_author_leaves_the_rewriters_programs(run):
    assert authors(run(*saying("wrong"))) == {"up": "rewriter", "down": "rewriter"}


def test_a_second_call_asks_for_nothing_judges_nothing_and_changes_no_file(run, machine):
    first = run(*saying("takes(30)"))
    before, machine.judged = files(), []
    assert run(*saying("takes(30)")) == first
    assert (len(asked()), machine.judged, files()) == (2, [], before)


@pytest.mark.parametrize("order", [["up", "down"], ["down", "up"]])
def test_the_budget_goes_first_where_there_is_most_to_win_and_counts_earlier_calls(run, machine, order):
    machine.rewritten = dict(zip(order, (90, 40), strict=True))
    for limit, bought in ((1, 1), (1, 1), (5, 2)):
        assert run(*saying("takes(30)"), "--max-turns", limit)["turns"] == bought
        assert asked() == order[:bought]


@pytest.mark.parametrize("limit", [["--max-cost", 1.1], ["--max-tokens", 15_000]])
def test_cost_and_tokens_are_limited_over_all_the_regions(run, server, limit):
    server.script += [Says(reply("takes(30)"), tokens=(10_000, 1000))] * 2
    model = ["--model", "chat:any", "--base-url", server.url("openai"), "--price", 0, 1000, "--reply-tokens", 1000]
    report = run(*model, "--turns", 1, *limit)
    assert (len(server.requests), report["cost"], report["tokens"]) == (1, 1.0, 11_000)
    assert sorted(authors(report).values()) == ["chat", "rewriter"]


def test_when_the_time_is_up_it_reports_what_it_has_and_later_goes_on(run):
    run()
    slow = saying("takes(30)", first="while [ ! -e go ]; do sleep 0.05; done; ")
    report = run(*slow, "--max-time", 0.5)
    Path("go").touch()
    assert authors(report) == {"up": "rewriter", "down": "rewriter"}
    assert any("--max-time" in note for note in report["notes"])


def test_a_rejected_key_is_an_error_and_the_library_is_still_made(run, server):
    server.script += [Fails(401, {"message": "no such key"})]
    report = run("--model", "chat:any", "--base-url", server.url("openai"), "--jobs", 1, status=2)
    assert (len(server.requests), authors(report)) == (1, {"up": "rewriter", "down": "rewriter"})


@pytest.mark.parametrize(("folder", "options"), [("lib/runs/me/up", []), ("mine/up", ["--runs", "mine"])])
def test_the_winner_of_a_run_that_an_outside_agent_made_is_gathered(run, cli, folder, options):
    Path("kernel.py").write_text(program("takes(20)"))
    assert cli("start", by_name(run(), "task")["up"], "--author", "me", "--out", folder)[0] == 0
    assert cli("submit", folder, "kernel.py")[0] == 0
    assert by_name(run(*options), "author") == {"up": "outside:me", "down": "rewriter"}


def test_a_clone_with_no_runs_keeps_its_programs_until_one_is_beaten(run):
    run(*saying("takes(30)"))
    shutil.rmtree("lib/runs")
    assert by_name(run(*saying("takes(29.9)")), "after_us") == {"up": 30, "down": 30}
    assert by_name(run(*saying("takes(25)")), "after_us") == {"up": 25, "down": 25}


def test_an_estimate_does_not_displace_a_timed_program_but_another_gpu_may(run, machine):
    run(*saying("takes(30)"))
    machine.device, machine.rewritten = "cpu", {"up": 10}
    assert authors(run()) == {"up": "command", "down": "command"}
    machine.device = A100
    assert authors(run()) == {"up": "rewriter", "down": "command"}


def test_a_program_that_lost_a_timing_does_not_win_on_an_estimate(run, machine):
    run(*saying("takes(70)"))
    machine.device, machine.rewritten = "cpu", {"up": 90, "down": 90}
    assert authors(run()) == {"up": "rewriter", "down": "rewriter"}


def test_a_program_that_was_edited_is_judged_and_replaced_if_it_is_wrong(run):
    paths = by_name(run(), "program")
    Path(paths["up"]).write_text(program("wrong"))
    Path(paths["down"]).write_text(program("takes(20)"))
    assert authors(run()) == {"up": "rewriter", "down": "unknown"}


def test_a_program_whose_key_is_out_of_date_is_carried_over_in_any_order_of_arguments(run, machine, monkeypatch):
    run()
    library = Library.open("lib")
    old = next(entry for entry in library.entries if entry.name.startswith("down"))
    source = "def kernel(w, x, t):\n    with gemm(x, w.T) as fast:\n        out = store(fast + tile(t))\n    return out"
    library.keep(library.describe("old", "0" * 32, ["inference"], old.task.read_text(), old.guards), source, "someone")
    shutil.rmtree(old.folder)
    judge = machine.verdict
    monkeypatch.setattr(machine, "verdict", lambda task, text: judge(task, "takes(9)" if "fast" in text else text))
    report = run()
    assert (authors(report), report["unmatched"]) == ({"up": "rewriter", "down": "someone"}, ["old"])
    assert by_name(report, "source")["down"].startswith("def kernel(t, x, w):")


def test_a_task_keeps_its_edits_and_a_damaged_run_is_named(run):
    task = Path(by_name(run(), "task")["up"])
    task.write_text(text := "# Mind the bias.\n" + task.read_text())
    Path("lib/runs/broken").mkdir()
    Path("lib/runs/broken/run.json").write_text("{")
    assert ("broken/run.json" in " ".join(run()["notes"]), task.read_text()) == (True, text)


def test_a_library_has_one_optimize_at_a_time(run):
    with sole_writer(Path("lib"), ""):
        assert "another `optimize`" in run(status=2)["error"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["none.py"], "cannot read none.py"),
        (["mlp.py", "--tokens", "2x8"], "--tokens is for hf:"),
        (["mlp.py", "--dtype", "int8"], "unknown dtype"),
        (["mlp.py", "--autocast", "fp32"], "bf16 or fp16"),
        (["mlp.py", "--max-cost", "nan"], "--max-cost"),
        (["mlp.py", "--model", "gpt"], "names no author"),
        (["mlp.py", "--model", "command:true", "--max-cost", 1], "price"),
        (["mlp.py", "--runs", "none"], "does not exist"),
        (["mlp.py", "--out", "mlp.py"], "a file is in the way"),
        (["mlp.py", "--scheduler", ""], "not a Dask scheduler's address"),
        (["hf:./none"], "needs --tokens BxT"),
        (["hf:./none", "--tokens", "0x8"], "needs --tokens BxT"),
        (["hf:./none", "--tokens", "2x8"], "there is no folder"),
        (["hf:.", "--tokens", "2x8"], "cannot make a model"),
    ],
)
def test_bad_usage_is_refused_and_leaves_no_library(cli, problem, machine, words, cause):
    status, _, err = cli("optimize", "--out", "lib", "--only", "inference", *words)
    assert (status, cause in err, list(Path().glob("lib/*"))) == (2, True, []), err


def test_git_ignores_only_a_runs_folder_that_optimize_made(run):
    run()
    ignoring = Path("lib/runs/.gitignore")
    assert ignoring.read_text() == "*\n"
    ignoring.unlink()
    run()
    assert not ignoring.exists()


def test_a_models_folder_is_pointed_to_hf(cli, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    status, _, err = cli("optimize", tmp_path, "--out", "lib", "--tokens", "2x8")
    assert (status, f"hf:{tmp_path}" in err) == (2, True), err


def test_the_report_says_when_the_library_is_slower(run):
    report = Report.model_validate(run())
    costs = report.steps[0].contenders
    for factor in (0.9, 1, 1.1):
        costs["library"].us = factor * costs["torch.compile"].us
        assert ("slower than under torch.compile" in str(report)) == (factor > 1)


def test_a_model_that_raises_is_reported_at_its_line(cli, problem):
    problem.write_text(problem.read_text().replace("self.up(x)", "self.down(x)"))
    status, _, err = cli("optimize", problem, "--out", "lib")
    assert (status, "mlp.py:10:" in err) == (2, True), err
