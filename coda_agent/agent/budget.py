"""Limits on tokens, money and the context window. Each request is capped, beforehand, at what is left."""

import math
import operator
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from coda_agent.agent.author import Author, terms_of
from coda_agent.agent.stopping import Stop
from coda_agent.errors import InputError
from coda_agent.runs.record import Record, Settings, Usage

DEFAULT_REPLY_TOKENS = 32_000
SHORTEST_USEFUL_REPLY = 256


class Amount(NamedTuple):
    dollars: float
    tokens: float
    turns: float

    @staticmethod
    def used_by(record: Record) -> "Amount":
        return Amount(spent(record), record.tokens, record.rounds)

    def less(self, other: "Amount") -> "Amount":
        return Amount(*map(operator.sub, self, other))


class Purse:
    """Dollars, tokens and turns that several runs share, from any thread."""

    def __init__(self, dollars: float = math.inf, tokens: float = math.inf, turns: float = math.inf) -> None:
        self.left = Amount(dollars, tokens, turns)
        self._lent = 0
        self._changed = threading.Condition()

    @contextmanager
    def lend(self, record: Record, most: Amount) -> Iterator[Callable[[], Amount]]:
        """Set aside up to `most` for one round of a run; then charge what its record shows that it used.

        Gives a function for what is left of the loan.
        """
        with self._changed:
            self._changed.wait_for(lambda: min(self.left.less(most)) >= 0 or not self._lent)
            loan = Amount(*(max(0, min(pair)) for pair in zip(most, self.left, strict=True)))
            self.left = self.left.less(loan)
            self._lent += 1
        before = Amount.used_by(record)
        try:
            yield lambda: loan.less(Amount.used_by(record).less(before))
        finally:
            with self._changed:
                self.left = self.left.less(Amount.used_by(record).less(before).less(loan))
                self._lent -= 1
                self._changed.notify_all()


def cost_of(usage: Usage, author: Author, settings: Settings) -> float | None:
    """In dollars, by the user's price or else the list price. None when neither is known."""
    terms = terms_of(author)
    if terms.free:
        return 0.0
    if settings.price:
        return (usage.input_tokens * settings.price[0] + usage.output_tokens * settings.price[1]) / 1e6
    if author.credit.kind != "model":
        return None
    import genai_prices

    api, _, model = author.credit.name.partition(":")
    counts = genai_prices.Usage(**usage.model_dump(exclude={"estimated", "cost"}))
    sellers: list[dict[str, str]] = [{"provider_id": "anthropic" if api == "anthropic" else "openai"}]
    if server := terms.server or settings.base_url:
        sellers.insert(0, {"provider_api_url": server})
    for seller in sellers:
        try:
            return float(genai_prices.calc_price(counts, model, **seller).total_price)  # type: ignore[call-overload]
        except (LookupError, ValueError):  # no such seller or model; or a server's counts contradict each other
            continue
    return None


def priced(usage: Usage, author: Author, settings: Settings) -> Usage:
    return usage.model_copy(update={"cost": cost_of(usage, author, settings)})


def require_price(author: Author, settings: Settings) -> None:
    if cost_of(Usage(), author, settings) is None:
        raise InputError(
            f"the price of {author.credit.name} is not known, so a limit on cost could not hold. "
            "Give --price IN OUT, in dollars a million tokens, or limit the run with --max-tokens."
        )


def spent(record: Record) -> float:
    return sum(usage.cost or 0.0 for usage in record.usages)


@contextmanager
def reply_limit(record: Record, author: Author, sent: int, purse: Purse | None) -> Iterator[Callable[[], int | None]]:
    """Gives a function for the most tokens that each reply to `sent` tokens may have, or None if nothing binds it.

    The function raises Stop if a limit leaves too few.
    """
    settings = record.settings
    wanted = settings.reply_tokens or DEFAULT_REPLY_TOKENS
    enough = min(wanted, SHORTEST_USEFUL_REPLY)
    wanted = min(wanted, max(settings.context_tokens - sent, enough))  # `sent` is a high guess, so this may still fit
    unlimited = (settings.max_tokens, settings.max_cost, settings.reply_tokens, purse) == (None,) * 4
    if terms_of(author).free or (unlimited and wanted == DEFAULT_REPLY_TOKENS):
        yield lambda: None
        return

    def worst_cost(written: int) -> float:
        """Of a whole round that misses the cache. Some providers charge extra for writing it."""
        require_price(author, settings)
        usages = [Usage(input_tokens=sent, output_tokens=written, cache_write_tokens=n) for n in (0, sent)]
        return settings.samples * max(cost_of(usage, author, settings) or 0.0 for usage in usages)

    def affordable(most: int, dollars: float) -> int:
        reading, whole = worst_cost(0), worst_cost(most)
        if whole <= dollars:
            return most
        return int(most * (dollars - reading) / (whole - reading)) if dollars > reading else 0

    def limit(loan: Amount | None) -> int:
        most = wanted
        if settings.max_tokens is not None:
            most = min(most, (settings.max_tokens - record.tokens) // settings.samples - sent)
            if most < enough:
                raise Stop("max_tokens", f"another turn could pass --max-tokens {settings.max_tokens}")
        if settings.max_cost is not None and (most := affordable(most, settings.max_cost - spent(record))) < enough:
            raise Stop("max_cost", f"another turn could pass --max-cost {settings.max_cost:g}")
        if loan is not None:
            most = min(most, int(loan.tokens) // settings.samples - sent)
            most = affordable(most, loan.dollars) if shares_cost and most >= enough else most
            if most < enough:
                raise Stop("shared_cap", "another turn could pass the shared spending cap")
        return most

    if purse is None:
        yield lambda: limit(None)
        return
    shares_cost, most = purse.left.dollars < math.inf, limit(None)
    with purse.lend(
        record, Amount(worst_cost(most) if shares_cost else 0, settings.samples * (sent + most), 1)
    ) as loan:
        if loan().turns < 1:
            raise Stop("shared_cap", "none of the shared turns are left")
        yield lambda: limit(loan())
