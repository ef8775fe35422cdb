"""The context window: the one that the user states, and the one that a server keeps to in silence."""

import json

import pytest

from coda_agent.agent.tokens import cuts
from tests.agent.fakes import reply
from tests.agent.server import Fails, Says, tokens_in

PROSE = "The scale of each row commutes with the product, so the second block can apply it afterwards. "


@pytest.mark.parametrize("api", ["openai", "anthropic", "chat"])
@pytest.mark.parametrize("window", [6144, 16_000])
@pytest.mark.parametrize("limit", [{}, {"max_tokens": 10**6}, {"max_cost": 50}, {"reply_tokens": 20_000}])
def test_prompt_and_reply_fit_the_window(api, window, limit, play):
    def strict(request):
        allowed = request.get("max_tokens") or request["max_output_tokens"]
        if tokens_in(request) + allowed > window:
            return Fails(400, {"message": f"This model's maximum context length is {window} tokens."})
        return PROSE * (allowed // 50) + reply("wrong")

    record = play(api, *[strict] * 3, turns=3, context_tokens=window, price=(1, 1), **limit)
    assert (record.ending.reason, record.rounds) == ("turns", 3)


def test_a_window_that_cannot_hold_the_prompt_buys_nothing(play, server):
    ending = play("chat", reply("wrong"), context_tokens=1000).ending
    assert (ending.reason, "--context-tokens 1000" in ending.detail, server.requests) == ("context", True, [])


def truncating(window, text, saw_the_task):
    """Drops the oldest messages but the system's and the last, and then tokens, as Ollama does."""

    def answer(request):
        system, *rest = (message["content"] for message in request["messages"])
        while len(rest) > 1 and tokens_in([system, *rest]) > window:
            rest.pop(0)
        saw_the_task.append("# Your task" in rest[0])
        return Says(text, tokens=(min(window, tokens_in([system, *rest])), tokens_in(text)))

    return answer


@pytest.mark.parametrize("sentences", [8, 20, 60])
def test_a_server_that_drops_the_task_is_noticed_and_gets_it_again(sentences, play):
    saw = []
    record = play("chat", *[truncating(4096, PROSE * sentences + reply("wrong"), saw)] * 8, turns=8)
    assert 1 <= saw.count(False) <= 2
    assert saw[-1]
    assert f"in turn {cuts(record)[0].round} the server read" in record.ending.detail
    assert not saw[cuts(record)[0].round - 1]


def test_a_window_too_small_for_the_first_prompt_is_named_at_once(cli, server):
    server.script += [truncating(1024, "Hm.", [])] * 2
    err = cli("solve", "lora", "--model", "chat:m", "--turns", 2)[2]
    assert err.index("the server read 1,024 tokens") < err.index("turn 2 of 2")


@pytest.mark.parametrize(
    "says",
    [
        Says(PROSE * 40),
        Says(f"<think>{PROSE * 40}</think>Hm."),
        Says("-" * 4000 + "\n" + " " * 4000 + "Hm."),
        Says("Hm.", edit=lambda answer: answer | {"usage": answer["usage"] | {"completion_tokens": 9000}}),
    ],
    ids=["prose", "thoughts that the template drops", "runs of one character", "hidden reasoning"],
)
def test_a_server_that_reads_everything_is_not_suspected(says, play):
    def answer(request):
        seen = [
            " ".join(one["content"].rpartition("</think>")[2].replace("--", "").split()) for one in request["messages"]
        ]
        return Says(says.text, tokens=(len(json.dumps(seen)) // 4, len(says.text) // 4), edit=says.edit)

    record = play("chat", *[answer] * 4, turns=4)
    assert (cuts(record), [turn.recap for turn in record.turns]) == ([], [0] * 4)
