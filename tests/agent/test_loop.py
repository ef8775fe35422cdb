import signal
import threading

import pytest

from coda_agent.agent import Stop, Terms, new_record, submit
from coda_agent.agent.conversation import transcript
from coda_agent.agent.step import outside_author
from coda_agent.errors import InputError, MachineError
from coda_agent.evaluator import Failure, Verdict
from coda_agent.runs import Run, read_record
from coda_agent.runs.record import Reply
from tests.agent.fakes import TASK, FakeJudge, Scripted, finished_run, program, reply, resumed_run
from tests.runs.test_record import files_limited_to


def test_feedback_reaches_the_author_and_the_best_program_is_kept(tmp_path):
    author = Scripted(reply("wrong"), reply("takes(80)"), reply("takes(40)"), reply("takes(60)"), reply("broken"))
    record = finished_run(tmp_path, author, turns=5)
    assert "off by a row factor" in author.requests[1].messages[-1].text
    assert program("takes(40)") in author.requests[4].messages[-1].text
    assert (record.winner, record.ending.reason) == (2, "turns")
    assert (tmp_path / "best.py").read_text() == program("takes(40)")


def test_a_program_that_fails_its_confirmation_is_not_the_winner(tmp_path):
    author = Scripted(reply("takes(80)"), reply("lucky(20)"), reply("lucky(20)"))
    record = finished_run(tmp_path, author, turns=3)
    assert record.winner == 0
    assert [turn.correct for turn in record.turns] == [True, False, False]
    assert "but not the full one" in author.requests[2].messages[-1].text


@pytest.mark.parametrize(("time_us", "winner"), [(995, 0), (980, 1)])
def test_only_a_gain_of_one_percent_unseats_the_best(tmp_path, time_us, winner):
    author = Scripted(reply("takes(1000)"), reply(f"takes({time_us})"))
    record = finished_run(tmp_path, author, turns=2)
    assert (record.winner, "A gain of under 1%" in record.turns[1].feedback) == (winner, winner == 0)


@pytest.mark.parametrize(
    ("measured", "later", "reason"),
    [
        (True, "takes(80)", "it ran at 2.000x the baseline timed beside it, and yours at 1.250x. Improve"),
        (False, "takes(80)", "its estimate is 50.0 us, and yours is 80.0 us. Improve"),
        (False, "takes(49.9)", "its estimate is 50.0 us, and yours is 49.9 us. A gain of under 1%"),
        (False, "+takes(50)", "its estimate is 50.0 us, and yours is 50.0 us. Between equal ones, the earlier stays"),
        (False, "takes(50)", "you have sent that very program again"),
    ],
)
def test_a_correct_program_is_told_why_it_is_not_the_best(tmp_path, measured, later, reason):
    record = finished_run(tmp_path, Scripted(reply("takes(50)"), reply(later)), FakeJudge(measured))
    assert f"is still the best: {reason}" in record.turns[1].feedback


def test_a_lower_estimate_is_told_that_the_best_was_timed(tmp_path):
    finished_run(tmp_path, Scripted(reply("takes(50)")))
    record = resumed_run(tmp_path, Scripted(None, reply("takes(20)")), FakeJudge(measured=False))
    assert record.winner == 0 and "an estimate does not outrank a time" in record.turns[1].feedback


def test_an_older_checkers_estimate_is_made_again_before_it_is_compared(tmp_path):
    class Older(FakeJudge):
        def submit(self, source):
            return super().submit(program("takes(10)")).model_copy(update={"checker": 3})

    finished_run(tmp_path, Scripted(reply("takes(50)")), Older(measured=False))
    record = resumed_run(tmp_path, Scripted(None, reply("takes(60)"), reply("takes(40)")), FakeJudge(measured=False))
    assert record.winner == 2 and "its estimate is 50.0 us" in record.turns[1].feedback


def test_a_run_with_no_confirmed_program_has_no_best_file(tmp_path):
    assert not finished_run(tmp_path, Scripted(reply("lucky(20)")), turns=1).solved
    assert not (tmp_path / "best.py").exists()


@pytest.mark.parametrize(
    ("later", "reason", "rounds"),
    [
        (["DONE"], "done", 2),
        ([reply("takes(50)")], "done", 2),
        ([reply("takes(10.5)")], "converged", 2),
        ([reply("takes(49.9)"), reply("wrong"), reply("takes(70)")], "converged", 4),
    ],
)
def test_the_search_ends_when_no_gain_is_plausible(tmp_path, later, reason, rounds):
    record = finished_run(tmp_path, Scripted(reply("takes(50)"), *later, reply("takes(11)")))
    assert (record.ending.reason, record.rounds) == (reason, rounds)


def test_done_does_not_end_a_run_that_has_no_correct_program(tmp_path):
    assert finished_run(tmp_path, Scripted("DONE", reply("takes(50)"))).solved


def test_a_program_is_evaluated_once_whatever_its_comments(tmp_path):
    judge = FakeJudge()
    record = finished_run(tmp_path, Scripted(reply("wrong"), reply("wrong  # surely"), reply("other")), judge)
    assert judge.submitted == [program("wrong"), program("other")]
    assert record.turns[1].repeats == 0
    assert "sent this program before" in record.turns[1].feedback


def test_a_program_that_the_machine_failed_gets_another_try(tmp_path):
    judge = FakeJudge()
    verdicts = [Verdict(correct=False, stage="kernel", failure=Failure(kind="crash", message="", ours=True))]
    judge.submit = lambda source: verdicts.pop() if verdicts else FakeJudge().submit(source)
    assert finished_run(tmp_path, Scripted(reply("takes(50)"), reply("takes(50)")), judge).winner == 1


def test_a_last_program_that_the_machine_failed_is_judged_again_on_resume_and_not_bought_again(tmp_path):
    judge = FakeJudge()
    judge.confirm = lambda source: FakeJudge().submit("crashes")
    record = finished_run(tmp_path, Scripted(reply("takes(50)")), judge, turns=1)
    assert (record.ending.reason, "other inputs" in record.turns[0].feedback) == ("error", False)
    assert resumed_run(tmp_path, author := Scripted()).solved
    assert not author.requests


def test_turns_that_we_failed_do_not_use_up_the_patience(tmp_path):
    script = ["takes(50)", "crashes", "miscompiles", "crashes", "takes(20)"]
    assert finished_run(tmp_path, Scripted(*map(reply, script)), turns=5).winner == 4


@pytest.mark.parametrize(("measured", "rounds"), [(False, 2), (True, 4)])
def test_any_author_can_be_free_and_rank_its_own_programs(tmp_path, measured, rounds):
    author = Scripted(*(reply(f"takes({time})") for time in range(50, 58)))
    author.terms = Terms(free=True, best_first=True)
    record = finished_run(tmp_path, author, FakeJudge(measured), max_tokens=0, context_tokens=1)
    assert (record.ending.reason, record.rounds, record.tokens, record.cost) == ("converged", rounds, 0, 0)


def test_a_reply_is_on_disk_before_it_is_evaluated(tmp_path):
    judge, seen = FakeJudge(), []
    judge.submit = lambda source: seen.append(read_record(tmp_path).turns[-1]) or FakeJudge().submit(source)
    finished_run(tmp_path, Scripted(reply("wrong")), judge)
    assert [(turn.reply.text, turn.verdict) for turn in seen] == [(reply("wrong"), None)]


def test_a_run_cut_at_any_save_resumes_to_the_same_end_and_buys_no_reply_twice(tmp_path, monkeypatch):
    script = reply("wrong"), reply("takes(80)"), reply("lucky(20)"), reply("takes(40)"), "DONE"
    saves, save = [], Run.save
    with monkeypatch.context() as patch:
        patch.setattr(Run, "save", lambda run: (save(run), saves.append((run.folder / "run.json").read_text())))
        whole = finished_run(tmp_path / "whole", Scripted(*script))
    assert len(saves) > 3 * len(script)
    for number, text in enumerate(saves):
        (folder := tmp_path / str(number)).mkdir()
        (folder / "run.json").write_text(text)
        received, author = len(read_record(folder).turns), Scripted(*script)
        record = resumed_run(folder, author)
        assert [request.number for request in author.requests] == list(range(received, len(script)))
        assert [turn.feedback for turn in record.turns] == [turn.feedback for turn in whole.turns]
        assert (folder / "best.py").read_text() == program("takes(40)")


def test_ctrl_c_is_recorded_and_the_best_program_stays(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        finished_run(tmp_path, Scripted(reply("takes(50)"), KeyboardInterrupt()))
    assert read_record(tmp_path).ending.reason == "interrupted"
    assert (tmp_path / "best.py").exists()


def test_a_full_disk_shows_before_a_reply_is_bought(tmp_path):
    author = Scripted(reply("takes(50)"))
    with files_limited_to(100_000), pytest.raises(MachineError, match="cannot write the run"):
        finished_run(tmp_path, author)
    assert not author.requests
    assert resumed_run(tmp_path, author).solved


def test_max_time_breaks_into_an_evaluation_and_counts_across_resumes(tmp_path):
    judge = FakeJudge()
    judge.submit = lambda source: threading.Event().wait()
    record = finished_run(tmp_path, Scripted(reply("takes(50)")), judge, max_time=1)
    assert record.ending.reason == "max_time"
    again = resumed_run(tmp_path, author := Scripted(reply("takes(50)")))
    assert (again.ending.reason, author.requests) == ("max_time", [])


def test_samples_are_asked_at_once_and_the_next_round_follows_the_best(tmp_path):
    together = threading.Barrier(3, timeout=60)

    def waits(outcome):
        return lambda request: (together.wait(), reply(outcome))[1]

    author = Scripted(*map(waits, ["wrong", "takes(40)", "takes(70)", "a", "b", "c"]))
    record = finished_run(tmp_path, author, turns=2, samples=3)
    assert [turn.round for turn in record.turns] == [1, 1, 1, 2, 2, 2]
    assert [message.text for message in author.requests[-1].messages[1::2]] == [reply("takes(40)")]
    assert record.best.program == program("takes(40)")


def test_ctrl_c_ends_the_wait_for_samples_even_if_another_thread_catches_it(tmp_path):
    asked, over, gave_up = threading.Barrier(2), threading.Event(), []

    def stall(request):
        if asked.wait() == 0:
            over.wait(0.2)  # until the main thread is asleep
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        gave_up.append(not over.wait(30))
        return reply("takes(50)")

    with pytest.raises(KeyboardInterrupt):
        finished_run(tmp_path, Scripted(stall, stall), samples=2)
    over.set()
    assert not any(gave_up)


def test_one_failed_sample_does_not_lose_the_others(tmp_path):
    record = finished_run(tmp_path, Scripted(Stop("service", "down"), reply("takes(50)")), turns=1, samples=2)
    assert record.solved


def test_the_conversation_only_grows_until_it_must_be_recapped(tmp_path):
    author = Scripted(*(f"{'Thinking. ' * 1500}\n{reply(f'wrong{n}')}" for n in range(8)))
    record = finished_run(tmp_path, author, context_tokens=32_000, reply_tokens=7000)
    texts = [transcript(request.instructions, request.messages) for request in author.requests]
    recaps = [number for number in range(1, 8) if not texts[number].startswith(texts[number - 1])]
    assert 1 <= len(recaps) <= 2
    assert max(map(len, texts)) < 2.5 * 25_000
    assert record.turns[recaps[0]].recap == recaps[0]
    assert program(f"wrong{recaps[0] - 1}") in texts[recaps[0]]
    assert "off by a row factor" in texts[recaps[0]]


def test_half_a_surrogate_pair_in_a_reply_does_not_spoil_the_record(tmp_path):
    finished_run(tmp_path, Scripted(Reply.model_construct(text="\ud83d " + reply("takes(50)"))))
    assert read_record(tmp_path).solved


def test_a_draft_is_shown_to_the_author_and_credited_to_the_rewriter(tmp_path, monkeypatch):
    monkeypatch.setattr("coda_agent.agent.authors.Rewriter.reply", lambda *_: Reply(text=reply("takes(50)")))
    record = finished_run(tmp_path, author := Scripted(None, reply("takes(90)")), draft=True, turns=1)
    assert program("takes(50)") in author.requests[0].messages[0].text
    assert [(turn.round, turn.by) for turn in record.turns] == [(0, "rewriter"), (1, "command")]
    assert record.best.by == "rewriter"


def test_a_run_that_moves_to_a_gpu_times_its_programs_again(tmp_path, monkeypatch):
    source = program("takes(50)")
    with Run.create(new_record(TASK, outside_author("me")), tmp_path / "here") as run:
        submit(run, FakeJudge(measured=False), source, source)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    with Run.open((tmp_path / "here").rename(tmp_path / "there")) as run:
        submit(run, FakeJudge(measured=True), source, source)
    assert read_record(tmp_path / "there").best.confirmation.speedup == 2


def test_a_program_cannot_be_submitted_under_another_authors_name(tmp_path):
    finished_run(tmp_path, Scripted(reply("wrong")))
    with Run.open(tmp_path) as run, pytest.raises(InputError, match="credited to command:scripted"):
        submit(run, FakeJudge(), "", program("takes(50)"))
