import pytest
import torch

from coda_agent.compiler.runtime import cold


@pytest.fixture(autouse=True)
def cache_of_1000_bytes(monkeypatch):
    monkeypatch.setattr(cold, "cache_bytes", lambda _: 1000)


def test_the_sets_together_move_twice_the_cache_within_their_own_limit():
    arguments = [torch.randn(100), 1.5, torch.randn(25)]
    assert len(cold.cold_sets(arguments)) == 4 and len(cold.cold_sets(arguments, moved=250)) == 8
    assert len(cold.cold_sets(arguments, most_bytes=1000)) == 3


def test_only_the_chosen_arguments_are_copied_and_they_keep_their_strides():
    chosen, other = torch.randn(4, 9)[1:, ::2].expand(2, 3, 5), torch.randn(3)
    _, (copied, kept), *_ = cold.cold_sets([chosen, other], which={0})
    assert kept is other and copied.data_ptr() != chosen.data_ptr()
    assert copied.stride() == chosen.stride() and torch.equal(copied, chosen)
