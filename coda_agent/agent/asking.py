"""One round of requests to an author: inside the context window and the budget, each reply saved as it arrives."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from queue import Empty, SimpleQueue
from threading import Thread

from coda_agent.agent.author import Author, Progress, Request, terms_of
from coda_agent.agent.budget import DEFAULT_REPLY_TOKENS, SHORTEST_USEFUL_REPLY, Purse, priced, reply_limit
from coda_agent.agent.conversation import messages_for
from coda_agent.agent.extract import find_program
from coda_agent.agent.step import receive, storable
from coda_agent.agent.stopping import Clock, Stop
from coda_agent.agent.tokens import cuts, fewest_tokens, input_tokens, tokens_in
from coda_agent.runs import Run
from coda_agent.runs.record import Record, Reply, Usage

_ROOM_FOR_A_REPLY = 1 << 18
_LONGEST_WAIT = 0.1


def ask(run: Run, author: Author, clock: Clock, purse: Purse | None, progress: Progress) -> None:
    record = run.record
    last, recap = record.rounds, record.turns[-1].recap if record.turns else 0
    window = record.settings.context_tokens
    room = window - min(record.settings.reply_tokens or DEFAULT_REPLY_TOKENS, window // 2)
    known = cuts(record)
    if known and known[0].round > 1:  # if even the first request was cut, a recap would be too
        room = min(room, *(cut.counted for cut in known))
    if input_tokens(record, messages_for(record, last + 1, recap)) > room:
        recap = last
    try:
        _ask_once(run, author, recap, clock, purse, progress)
    except Stop as stop:
        if stop.reason != "context" or recap == last:
            raise
        progress("the context window is full; going on from the last program alone")
        _ask_once(run, author, last, clock, purse, progress)
    if not known and (found := cuts(record)):
        progress(str(found[0]))


def _ask_once(run: Run, author: Author, recap: int, clock: Clock, purse: Purse | None, progress: Progress) -> None:
    record = run.record
    round, samples = record.rounds + 1, record.settings.samples
    messages = messages_for(record, round, recap)
    sent = input_tokens(record, messages)
    window, fewest = record.settings.context_tokens, fewest_tokens(record, messages)
    if window < fewest + SHORTEST_USEFUL_REPLY and not terms_of(author).free:
        raise Stop("context", f"a prompt of over {fewest:,} tokens and a reply do not fit --context-tokens {window}")
    with reply_limit(record, author, sent, purse) as limit:

        def charge(usage: Usage) -> int | None:
            record.unanswered.append(priced(usage, author, record.settings))
            return limit()

        first = Request(record.prompt.instructions, messages, len(record.turns), limit(), clock, progress, charge)
        run.reserve(samples * _ROOM_FOR_A_REPLY)
        for reply in _replies(author, [replace(first, number=first.number + n) for n in range(samples)]):
            reply = _accounted(record, author, reply, sent)
            program = None if reply.stop == "refused" else find_program(reply.text, reply.stop == "cut_off")
            receive(run, round, author.credit.kind, reply, program, recap)


def _replies(author: Author, requests: list[Request]) -> Iterator[Reply]:
    """In the order of arrival. One failure does not lose the other replies; it is raised only if there are none."""
    if len(requests) == 1:
        yield _timed_reply(author, requests[0])
        return
    arrivals: SimpleQueue[Reply | BaseException] = SimpleQueue()

    def deliver(request: Request) -> None:
        try:
            arrivals.put(_timed_reply(author, request))
        except BaseException as error:
            arrivals.put(error)

    for request in requests:
        Thread(target=deliver, args=(request,), daemon=True).start()  # unlike an executor's, it holds up no exit
    failures = []
    for _ in requests:
        if isinstance(arrival := _next(arrivals), Stop):
            failures.append(arrival)
        elif isinstance(arrival, BaseException):
            raise arrival
        else:
            yield arrival
    if len(failures) == len(requests):
        raise failures[0]


def _next(arrivals: SimpleQueue[Reply | BaseException]) -> Reply | BaseException:
    """In short waits. Any thread may catch Ctrl-C or the alarm, but only the main one acts on it, once it wakes."""
    while True:
        with suppress(Empty):
            return arrivals.get(timeout=_LONGEST_WAIT)


def _timed_reply(author: Author, request: Request) -> Reply:
    start = time.monotonic()
    return author.reply(request).model_copy(update={"seconds": time.monotonic() - start})


def _accounted(record: Record, author: Author, reply: Reply, sent: int) -> Reply:
    """The reply, fit to be stored, with its cost. Tokens that nobody counted are estimated."""
    text, usage = storable(reply.text), reply.usage
    state = json.dumps(reply.state, ensure_ascii=False)
    counts = {"input_tokens": usage.input_tokens or sent, "output_tokens": usage.output_tokens or tokens_in(text)}
    if not terms_of(author).free and counts != usage.model_dump(include=set(counts)):
        usage = usage.model_copy(update=counts | {"estimated": True})
    kept = reply.state if storable(state) == state else ()  # it is signed, so it goes back unchanged or not at all
    usage, model = priced(usage, author, record.settings), reply.model and storable(reply.model)
    return reply.model_copy(update={"text": text, "usage": usage, "state": kept, "model": model})
