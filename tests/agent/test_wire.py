"""Answers that do not have their documented shape, through the real SDKs."""

import json
from copy import deepcopy
from functools import reduce
from operator import getitem

import httpx2
import pytest

from coda_agent.agent.authors import chat, messages, responses
from coda_agent.agent.authors.faults import Fault
from coda_agent.agent.authors.wire import objects
from coda_agent.agent.stopping import Clock
from coda_agent.runs import read_record
from coda_agent.runs.record import Reply
from tests.agent.fakes import reply
from tests.agent.server import Fails, Says, completion, message_events, response_events

every_api = pytest.mark.parametrize("api", ["openai", "anthropic", "chat"])
GOOD = reply("takes(50)")
COUNTED = Says(GOOD, tokens=(3000, 200))
PARTS = [{"type": "thinking", "text": "Hm."}, {"type": "text", "text": GOOD[:9]}, None, GOOD[9:]]
CHOICE, RESPONSE = ("choices", 0), (-1, "response")


def with_value(answer, path, value):
    answer = deepcopy(answer)
    reduce(getitem, path[:-1], answer)[path[-1]] = value
    return answer


def spoilt(path, value):
    return Says(GOOD, tokens=COUNTED.tokens, edit=lambda answer: with_value(answer, path, value))


def paths(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [(key, *rest) for key in keys for rest in [(), *paths(value[key])]]


@pytest.mark.parametrize(
    ("api", "path", "value", "estimated"),
    [
        ("chat", (*CHOICE, "message", "content"), PARTS, False),
        ("chat", (*CHOICE, "message"), GOOD, False),
        ("chat", (*CHOICE, "finish_reason"), None, False),
        ("chat", ("usage",), "n/a", True),
        ("chat", ("usage", "prompt_tokens"), "3000", False),
        ("chat", ("usage", "completion_tokens"), -5, True),
        ("chat", ("usage", "prompt_tokens_details", "cached_tokens"), 10**6, False),
        ("chat", ("model",), "\ud83d", False),
        ("openai", (*RESPONSE, "output", 1, "content"), PARTS, False),
        ("openai", (*RESPONSE, "output", 0), None, False),
        ("openai", (*RESPONSE, "output", 0, "summary"), float("nan"), False),
        ("openai", (*RESPONSE, "usage"), "n/a", True),
        ("openai", (0,), "nonsense", False),
        ("anthropic", (0, "message"), None, True),
        ("anthropic", (4, "content_block"), None, False),
        ("anthropic", (5, "delta", "text"), PARTS, False),
        ("anthropic", (-2, "usage"), "n/a", True),
        ("anthropic", (-1,), {}, False),
    ],
)
def test_a_reply_in_an_odd_answer_is_read_and_paid_for_once(api, path, value, estimated, play, tmp_path):
    play(api, spoilt(path, value), model="claude-haiku-4-5" if api == "anthropic" else "gpt-4o")
    [turn] = read_record(tmp_path).turns
    usage = turn.reply.usage
    assert (turn.reply.text, usage.estimated, usage.cost > 0) == (GOOD, estimated, True)
    assert estimated or (usage.input_tokens, usage.output_tokens) == COUNTED.tokens


@pytest.mark.parametrize(
    ("api", "body"),
    [
        ("anthropic", json.dumps({"content": [{"type": "text", "text": GOOD}], "stop_reason": "end_turn"})),
        ("openai", json.dumps(list(response_events(COUNTED))[-1]["response"])),
        (
            "openai",
            f"event: response.output_text.delta\ndata: {json.dumps({'delta': GOOD})}\n\n"
            'event: response.completed\ndata: {"response": {"output": null}}\n\n',
        ),
        (
            "chat",
            f"data: {json.dumps({'choices': [{'delta': {'content': GOOD}}]})}\n\n"
            'data: {"choices": [{"delta": {}, "finish_reason": "stop"}]}\n\ndata: [DONE]\n\n',
        ),
    ],
    ids=["messages whole", "responses whole", "responses in pieces only", "chat streamed"],
)
def test_a_reply_is_read_whether_it_is_streamed_or_not(api, body, play):
    assert [turn.reply.text for turn in play(api, Fails(200, body)).turns] == [GOOD]


@every_api
@pytest.mark.parametrize("status", [200, 500])
def test_a_body_that_holds_no_reply_is_a_fault_of_the_service(api, status, play, server):
    bodies = [b"\xff\xfe{", "", "[null]", "[" * 100_000, '{"error": {"message": [7], "code": {}}}']
    script = [*(Fails(status, body) for body in bodies), Fails(status, "not gzip", {"Content-Encoding": "gzip"})]
    record = play(api, *script)
    assert (record.ending.reason, record.turns, len(server.requests)) == ("service", [], 6)


@every_api
@pytest.mark.parametrize("status", [200, 500])
def test_a_body_that_is_not_in_its_stated_charset_is_retried(api, status, play):
    assert play(api, Fails(status, "abc", {"Content-Type": "text/plain; charset=utf-16"}), GOOD).solved


@pytest.mark.parametrize(
    ("api", "path", "tokens"),
    [
        ("chat", CHOICE, 3200),
        ("openai", (*RESPONSE, "output"), 3200),
        ("anthropic", (5,), 3000),
        ("anthropic", (5, "delta", "text"), 3000),
    ],
)
def test_an_answer_that_was_billed_and_holds_no_reply_costs_no_turn_and_is_counted(api, path, tokens, play, tmp_path):
    assert play(api, spoilt(path, None), COUNTED, price=(1, 1)).solved
    record = read_record(tmp_path)
    assert (record.rounds, record.tokens, record.cost) == (1, tokens + 3200, pytest.approx((tokens + 3200) / 1e6))


def test_retries_that_are_billed_stay_under_the_limit(play):
    record = play("chat", *[spoilt(CHOICE, None)] * 6, max_tokens=13_000)
    assert (record.ending.reason, record.tokens) == ("max_tokens", 6400)


@pytest.mark.parametrize(
    ("read", "answer"),
    [
        (chat._read, [completion(COUNTED)]),
        (responses._read, list(response_events(COUNTED))),
        (messages._read, list(message_events(COUNTED))),
    ],
    ids=["chat", "openai", "anthropic"],
)
def test_any_value_in_any_field_gives_a_reply_that_can_be_stored_or_a_fault(read, answer):
    values = [None, True, -1, 1e999, 10**400, "", "text", [], [None], [[]], ["text"], {}, {"type": {}, "text": 1}]
    for path in paths(answer):
        for value in values:
            body = "".join(f"data: {json.dumps(event)}\n\n" for event in with_value(answer, path, value))
            try:
                found = read(
                    list(objects(httpx2.Response(200, text=body, request=httpx2.Request("POST", "/")), Clock()))
                )
            except Fault as fault:
                assert (fault.reason, "usage" in path) == ("service", False), (path, value)
            else:
                assert Reply.model_validate_json(found.model_dump_json()) == found, (path, value)
                assert found.text == GOOD or "usage" not in path, (path, value)
