import warnings

import pytest
import torch

from coda_agent.agent.rl import Environment, KernelReward, chats, generate, grade, training_row
from coda_agent.agent.rl.parts import ENDINGS, LINKS, STEPS
from coda_agent.errors import InputError, MachineError
from coda_agent.evaluator import Profile, Verdict
from coda_agent.primitives import meaning, parse, verify
from coda_agent.runs import Run, read_record
from coda_agent.tasks import derive_shape, draw, exact, load_task
from coda_agent.tasks.lint import lint
from tests.agent.fakes import RIGHT, TASK, FakeJudge, Scripted, finished_run, reply


def correct(time_us, limit_us=1, baselines=None):
    profile = Profile(
        sizes={},
        launches=(),
        measured=bool(baselines),
        time_us=time_us,
        limit_us=limit_us,
        baselines_us=baselines or {},
    )
    return Verdict(correct=True, stage="timing", profiles=[profile])


@pytest.mark.parametrize("baselines", [None, {"eager": 100}])
def test_rewards_rise_from_no_program_through_each_stage_to_fast(baselines):
    failed = [Verdict(correct=False, stage=stage) for stage in ("parse", "verify", "algebra", "timing")]
    passed = [correct(time, baselines=baselines) for time in (1e9, 100, 90, 1e-3)]
    rewards = [grade(verdict, TASK) for verdict in (None, *failed, *passed)]
    assert rewards == sorted(set(rewards))
    assert rewards[0] == 0 and rewards[4] < 0.5 <= rewards[5] and rewards[-1] <= 1


def test_needless_products_lower_an_estimated_reward():
    task = load_task("gemm_swiglu")
    assert grade(correct(2000, limit_us=2000), task) < grade(correct(1000, limit_us=1000), task)


def test_the_batch_reward_takes_trls_arguments_and_judges_each_program_once():
    judge, row = FakeJudge(), training_row(TASK)
    texts = [reply("takes(100)"), reply("wrong"), "No code.", reply("takes(100)  # again"), reply("lucky(1)")]
    completions = [[{"role": "assistant", "content": text}] for text in texts]
    reward = KernelReward(judge)
    rewards = reward(prompts=[row["prompt"]] * 5, completions=completions, task=[row["task"]] * 5, trainer_state=None)
    assert rewards == [0.75, 0.2, 0, 0.75, 0.2]
    assert (len(judge.submitted), judge.task.name, reward.__name__) == (3, TASK.name, "kernel_reward")


def test_the_batch_reward_takes_a_tasks_path_and_content_in_parts(task_file):
    message = {"role": "assistant", "content": [{"type": "text", "text": reply("takes(100)")}]}
    assert KernelReward(FakeJudge())(completions=[[message]], task=[str(task_file)]) == [0.75]


@pytest.mark.parametrize(("task", "cause"), [("lora", "a list"), (["lora"] * 2, "a list"), (["lorra"], "did you mean")])
def test_a_bad_task_column_is_refused_with_the_cause(task, cause):
    with pytest.raises(InputError, match=cause):
        KernelReward(FakeJudge())(completions=[reply("takes(100)")], task=task)


@pytest.mark.parametrize("outcome", ["crashes", "miscompiles"])
def test_a_fault_of_ours_is_not_graded_or_exported(outcome):
    with pytest.warns(UserWarning, match="no reward"):
        rewards = KernelReward(FakeJudge())(completions=[reply(outcome), reply("wrong")], task=[TASK.text] * 2)
    assert rewards == [None, 0.2]
    environment = Environment(FakeJudge())
    environment.reset(TASK)
    assert [environment.step(reply(one)).reward for one in (outcome, "wrong")] == [None, 0.2]
    assert [chat["turn"] for chat in chats(environment.record, every_turn=True)] == [2]


def test_a_machine_that_fails_in_a_confirmation_loses_no_other_reward_of_the_batch():
    def confirm(source):
        raise MachineError("the disk is full")

    judge = FakeJudge()
    judge.confirm = confirm
    with pytest.warns(UserWarning, match="the disk is full"):
        assert KernelReward(judge)(completions=[reply("takes(9)"), reply("wrong")], task=["lora"] * 2) == [None, 0.2]


@pytest.mark.parametrize(
    ("rank", "gpus", "given", "device"),
    [("3", 4, None, "cuda:3"), ("3", 1, None, "cuda:0"), ("", 4, None, "cuda:2"), ("3", 4, "cuda:1", "cuda:1")],
)
def test_each_rank_judges_on_its_own_gpu(rank, gpus, given, device, monkeypatch):
    devices = []
    monkeypatch.setenv("LOCAL_RANK", rank)
    for name, value in {"is_available": True, "device_count": gpus, "current_device": 2}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr("coda_agent.agent.judges.Evaluator", lambda task, device: devices.append(device) or FakeJudge())
    KernelReward(device=given)(completions=[reply("wrong")], task=["lora"])
    assert devices == [device]


@pytest.mark.gpu
def test_the_reward_is_measured_on_the_last_ranks_gpu(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", str(torch.cuda.device_count() - 1))
    with warnings.catch_warnings(), KernelReward(confirm=False) as reward:
        warnings.filterwarnings("error", message=".*reward")
        assert reward(completions=[RIGHT], task=[TASK.text])[0] > 0.5


def test_an_estimated_reward_says_so():
    with pytest.warns(UserWarning, match="an estimate stands for speed"):
        KernelReward(FakeJudge(measured=False))(completions=[reply("takes(9)")], task=["gemm_swiglu"])


def test_an_episode_gives_feedback_and_can_be_kept_as_a_run(tmp_path):
    with Environment(FakeJudge(measured=False), turns=4) as environment:
        assert environment.reset(TASK) == training_row(TASK)["prompt"]
        wrong, right, last = map(environment.step, [reply("wrong"), reply("takes(9)"), "DONE"])
        with pytest.raises(InputError, match="call reset"):
            environment.step("DONE")
    assert "off by a row factor" in wrong.feedback
    assert [step.done for step in (wrong, right, last)] == [False, False, True]
    assert (right.reward > wrong.reward, right.estimated) == (True, True)
    Run.create(environment.record, tmp_path).close()
    assert read_record(tmp_path).solved


def test_an_episode_ends_when_its_turns_do():
    environment = Environment(FakeJudge(), turns=2)
    environment.reset("gemm_swiglu")
    assert [environment.step("DONE").done for _ in range(2)] == [False, True]


def test_an_exported_chat_is_what_the_author_saw_and_said(tmp_path):
    author = Scripted(reply("wrong"), reply("takes(50)"), reply("takes(70)"))
    record = finished_run(tmp_path, author, turns=3)
    [chat], request = chats(record), author.requests[1]
    seen = [request.instructions, *(message.text for message in request.messages)]
    assert [message["content"] for message in chat["messages"]] == [*seen, reply("takes(50)")]
    assert [message["role"] for message in chat["messages"]] == ["system", "user", "assistant", "user", "assistant"]
    assert [one["correct"] for one in chats(record, every_turn=True)] == [False, True, True]


def test_generated_tasks_are_lint_clean_and_solved_by_their_programs():
    samples = [generate(seed, split) for seed in range(50, 60) for split in ("train", "test")]
    for sample in samples:
        arguments = draw(sample.task, derive_shape(sample.task, "small"))
        program = verify(parse(sample.solution), arguments)
        torch.testing.assert_close(meaning(program, arguments), exact(sample.task, arguments))
        assert lint(sample.task) == []
    used = {kind for sample in samples for kind in sample.structure.split()}
    assert used >= {part.kind for part in (*LINKS, *ENDINGS, *(choices[0] for choices in STEPS))}


def test_the_splits_share_no_structure_and_a_seed_repeats():
    train, test = ({generate(seed, split).structure for seed in range(60)} for split in ("train", "test"))
    assert not train & test
    assert min(len(train), len(test)) > 45
    assert generate(3).task.text == generate(3).task.text != generate(4).task.text
