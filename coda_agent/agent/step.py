"""The one step behind the loop, `submit`, MCP and the environment: record a reply, judge it, keep the best."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol, get_args

from coda_agent.agent.extract import fingerprint, says_done
from coda_agent.agent.prompt import fenced, prompt_for
from coda_agent.agent.redact import redact, redact_setting
from coda_agent.errors import InputError
from coda_agent.evaluator import Verdict, feedback
from coda_agent.evaluator.verdict import CHECKER_VERSION, Stage
from coda_agent.runs import Journal, Record, Settings, Turn
from coda_agent.runs.record import AuthorKind, Credit, Reply, TaskText, Usage, digest, installed_versions

if TYPE_CHECKING:
    from coda_agent.tasks import Task

# Two timings of one kernel differ by about this much, so a smaller gain, timed or estimated, does not unseat the best.
NOISE = 1.01
_ASK_AGAIN = "Reply with the whole program, `def kernel(...)`, in one ```python block."
_EMPTY = f"The reply was empty. {_ASK_AGAIN}"
_NO_PROGRAM = {
    "complete": f"The reply holds no program. {_ASK_AGAIN}",
    "cut_off": f"The reply was cut off at its limit of tokens before a program ended. Be briefer. {_ASK_AGAIN}",
    "refused": f"The reply was a refusal. {_ASK_AGAIN}",
}


class Judge(Protocol):
    """An evaluator for the run's task: the local one, or one that sends the work elsewhere."""

    def submit(self, source: str) -> Verdict: ...

    def confirm(self, source: str) -> Verdict: ...


def new_record(task: Task, author: Credit, settings: Settings | None = None, check_seed: int = 0) -> Record:
    """`check_seed` is the seed of the evaluator that will judge the run."""
    return Record(
        task=TaskText(name=task.name, digest=task.digest, text=task.text),
        author=Credit(kind=author.kind, name=redact_setting(author.name)),
        settings=without_keys(settings or Settings()),
        check_seed=check_seed,
        versions=installed_versions(),
        prompt=prompt_for(task),
    )


def outside_author(name: str) -> Credit:
    if not name.strip() or not name.isprintable():
        raise InputError("an author's name is one line of text, such as a model's name or your own")
    return Credit(kind="outside", name=name.strip())


def without_keys(settings: Settings) -> Settings:
    return settings.model_copy(update={"base_url": settings.base_url and redact_setting(settings.base_url)})


def task_of(record: Record) -> Task:
    """This runs the reference in the record, which is code."""
    from coda_agent.tasks import parse_task

    return parse_task(record.task.text, f"the task of run {record.id[:6]}")


def submit(run: Journal, evaluator: Judge, reply: str, program: str | None) -> Turn:
    """A whole turn of an author that we do not call, and whose tokens we cannot count."""
    if run.record.author.kind != "outside":
        raise InputError(f"this run's programs are credited to {run.record.author.label}; `start` begins one for yours")
    settle(run, evaluator)
    received = Reply(text=storable(reply), usage=Usage(cost=None))
    receive(run, run.record.rounds + 1, run.record.author.kind, received, program and storable(program))
    return settle(run, evaluator)[-1]


def storable(text: str) -> str:
    """Without keys, and without the halves of surrogate pairs that JSON can carry and UTF-8 cannot."""
    return redact(text).encode(errors="replace").decode()


def receive(run: Journal, round: int, by: AuthorKind, reply: Reply, program: str | None, recap: int = 0) -> None:
    """Save a reply before anything can go wrong with it."""
    turn = Turn(
        round=round,
        by=by,
        reply=reply,
        reply_digest=digest(reply.text),
        program=program,
        program_digest=None if program is None else digest(program),
        recap=recap,
    )
    run.record.turns.append(turn)
    run.save()


def settle(run: Journal, evaluator: Judge) -> list[Turn]:
    """Finish every turn that has no feedback yet, from wherever it was left, and return those turns."""
    record = run.record
    pending = [index for index, turn in enumerate(record.turns) if turn.feedback is None]
    for index in pending:
        turn = record.turns[index]
        if turn.program is not None and turn.verdict is None:
            _evaluate(record, turn, turn.program, evaluator)
            run.save()
        rival = _comparable(record.best, evaluator) if turn.correct else record.best
        if turn.program is not None and turn.repeats is None and _beats(turn, rival):
            turn.confirmation = turn.confirmation or evaluator.confirm(turn.program)
            if turn.confirmation.correct:
                record.winner = index
        turn.feedback = _feedback(record, turn, rival)
        run.save()
    return [record.turns[index] for index in pending]


def merit(turn: Turn) -> tuple[int, float, int]:
    """Orders turns. It reads a turn's first timing, so that the confirmation's stays free of selection bias."""
    verdict = turn.verdict
    if verdict is None or not turn.correct:
        return 0, 0.0 if verdict is None else 1.0 + get_args(Stage).index(verdict.stage), 0
    if verdict.speedup is not None:
        return 2, verdict.speedup, 0
    return 1, -(verdict.time_us or 0.0), -(verdict.passes or 0)


def _comparable(best: Turn | None, evaluator: Judge) -> Turn | None:
    """An earlier version of the checker estimated in another way, so its winner is estimated again."""
    if not (best and best.program and best.verdict) or best.verdict.measured or best.verdict.checker == CHECKER_VERSION:
        return best
    return best.model_copy(update={"verdict": evaluator.submit(best.program), "confirmation": None})


def _beats(turn: Turn, best: Turn | None) -> bool:
    if not turn.correct or best is None:
        return turn.correct
    level, speed, blocks = merit(best)
    has_fewer_blocks = merit(turn) > merit(best) and merit(turn)[2] > blocks
    return has_fewer_blocks or merit(turn) > (level, speed * NOISE if speed > 0 else speed / NOISE, blocks)


def _evaluate(record: Record, turn: Turn, program: str, evaluator: Judge) -> None:
    turn.versions = installed_versions()
    key = fingerprint(program)
    for index, earlier in enumerate(record.turns):
        verdict = earlier.verdict if earlier.correct else earlier.outcome
        if earlier.program is None or verdict is None or earlier.repeats is not None or not _still_holds(verdict):
            continue
        # A rejection points at a line and a column, so it holds only for the very same text.
        if earlier.program == program or (verdict.passes is not None and fingerprint(earlier.program) == key):
            turn.repeats, turn.verdict = index, verdict
            return
    turn.verdict = evaluator.submit(program)


def _still_holds(verdict: Verdict) -> bool:
    """Not if the checks have changed, or the machine was at fault, or an estimate can now give way to a time."""
    import torch

    if verdict.checker != CHECKER_VERSION:
        return False
    if verdict.failure:
        return not verdict.cut_short
    return verdict.measured or not torch.cuda.is_available()


def _feedback(record: Record, turn: Turn, rival: Turn | None) -> str:
    best = record.best
    if best is None or best.program is None:
        return _about(turn)
    or_stop = "or stop" if record.author.kind == "outside" else "or reply DONE"
    if best is turn:
        return f"{_about(turn)}\n\nThis is the best program so far. Send a faster one, {or_stop} if you see none."
    if turn.program is None and says_done(turn.reply.text):
        return "Done."
    why = f": {_why_not(record, turn, rival)}" if turn.correct and rival else ""
    standing = f"An earlier program, shown below, is still the best{why}. Improve on it, {or_stop}."
    return f"{_about(turn)}\n\n{standing}\n{fenced(best.program)}"


def _why_not(record: Record, turn: Turn, best: Turn) -> str:
    """Why a correct program does not unseat the best."""
    (level, speed, _), (best_level, best_speed, _) = merit(turn), merit(best)
    if turn.repeats == record.winner:
        return "you have sent that very program again"
    if level < best_level:
        return "it was timed on a GPU, and an estimate does not outrank a time"
    if speed > 0:
        figures = f"it ran at {best_speed:.3f}x the baseline timed beside it, and yours at {speed:.3f}x"
    else:
        figures = f"its estimate is {-best_speed:,.1f} us, and yours is {-speed:,.1f} us"
    if speed > best_speed:
        return f"{figures}. A gain of under 1% is within the noise"
    return figures + ". Between equal ones, the earlier stays" * (speed == best_speed)


def _about(turn: Turn) -> str:
    if turn.verdict is None:
        return _NO_PROGRAM[turn.reply.stop] if turn.reply.text.strip() or turn.reply.stop != "complete" else _EMPTY
    if turn.confirmation and not turn.confirmation.correct:
        unfinished = turn.confirmation.cut_short
        full = "the full one could not be finished" if unfinished else "not the full one, on other inputs"
        return f"It passed the quick check, but {full}.\n{feedback(turn.confirmation)}"
    repeated = "" if turn.repeats is None else "You have sent this program before. Its verdict stands.\n"
    return repeated + feedback(turn.verdict)
