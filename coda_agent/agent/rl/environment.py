"""The loop turned inside out: the caller is the author."""

from pathlib import Path
from typing import NamedTuple

from coda_agent.agent.conversation import Chat
from coda_agent.agent.extract import find_program, says_done
from coda_agent.agent.judges import WarmJudge
from coda_agent.agent.rl.chats import opening
from coda_agent.agent.rl.reward import grade
from coda_agent.agent.step import new_record, outside_author, submit
from coda_agent.errors import InputError
from coda_agent.evaluator import Evaluator, Verdict
from coda_agent.runs import Journal, Record, Settings
from coda_agent.tasks import Task, load_task


class Step(NamedTuple):
    """`estimated` says that the reward's part for speed comes from an estimate, for want of a GPU.

    `reward` is None if the machine or the compiler was at fault.
    """

    feedback: str
    reward: float | None
    done: bool
    estimated: bool
    verdict: Verdict | None


class Environment(WarmJudge):
    """An episode is one task. It ends after `turns` replies, or at a reply of DONE once a program is correct."""

    def __init__(
        self, evaluator: Evaluator | None = None, *, turns: int = 5, author: str = "policy", device: str | None = None
    ) -> None:
        super().__init__(evaluator, device=device)
        self._author, self._settings = outside_author(author), Settings(turns=turns)
        self._record: Record | None = None
        self._task: Task | None = None  # None between episodes

    @property
    def record(self) -> Record:
        """The episode so far. `Run.create(environment.record, folder).close()` keeps it as a run."""
        if self._record is None:
            raise InputError("there is no episode: call reset first")
        return self._record

    def reset(self, task: Task | str | Path) -> Chat:
        self._task = task if isinstance(task, Task) else load_task(task)
        self._record = new_record(self._task, self._author, self._settings)
        return opening(self._record.prompt)

    def step(self, reply: str) -> Step:
        if (task := self._task) is None:
            raise InputError("no episode is under way: call reset first")
        turn = submit(Journal(self.record), self.turn_to(task), reply, find_program(reply))
        gave_up = turn.program is None and self.record.solved and says_done(reply)
        if done := gave_up or turn.round >= self._settings.turns:
            self._task = None
        verdict = turn.outcome
        estimated = verdict is not None and verdict.correct and not verdict.measured
        return Step(turn.feedback or "", grade(verdict, task), done, estimated, verdict)
