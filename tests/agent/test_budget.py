from concurrent.futures import ThreadPoolExecutor

import pytest

from coda_agent.agent import Purse
from coda_agent.runs.record import Reply, Usage
from tests.agent.fakes import Scripted, finished_run


def greedy(request):
    return Reply(text="Hm.", usage=Usage(input_tokens=3000, output_tokens=request.max_tokens))


def test_runs_in_parallel_stay_under_a_shared_cap_and_use_most_of_it(tmp_path):
    purse = Purse(1.0)

    def run(name):
        return finished_run(tmp_path / name, Scripted(*[greedy] * 50), purse=purse, turns=50, price=(1, 5))

    with ThreadPoolExecutor() as pool:
        records = list(pool.map(run, "abcd"))
    spent = sum(record.cost for record in records)
    assert {record.ending.reason for record in records} == {"shared_cap"}
    assert 0.9 < spent <= 1
    assert purse.left.dollars == pytest.approx(1 - spent)


@pytest.mark.parametrize(("limit", "used"), [({"tokens": 200_000}, "tokens"), ({"turns": 7}, "rounds")])
def test_runs_in_parallel_share_tokens_or_turns_with_no_price_known(tmp_path, limit, used):
    purse, (cap,) = Purse(**limit), limit.values()

    def run(name):
        return finished_run(tmp_path / name, Scripted(*[greedy] * 50), purse=purse, turns=50)

    with ThreadPoolExecutor() as pool:
        assert 0.9 * cap < sum(getattr(record, used) for record in pool.map(run, "abcd")) <= cap


def test_samples_share_what_is_left(tmp_path):
    record = finished_run(tmp_path, Scripted(*[greedy] * 32), samples=4, max_tokens=50_000)
    assert (record.ending.reason, len(record.turns)) == ("max_tokens", 4)
    assert record.tokens <= 50_000


def test_a_limit_that_the_prompt_alone_would_pass_buys_nothing(tmp_path):
    record = finished_run(tmp_path, author := Scripted(greedy), max_tokens=100)
    assert (record.ending.reason, author.requests) == ("max_tokens", [])
