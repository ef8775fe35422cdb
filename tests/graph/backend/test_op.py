import weakref
from unittest.mock import create_autospec

import pytest
import torch

from coda_agent.compiler import Kernel
from coda_agent.compiler.runtime import executable, interpreter
from coda_agent.graph.backend import op
from coda_agent.graph.backend.op import REGION, Fused, prepared

SOURCE = """
def kernel(x, scale, w):
    assert x.shape[0] != 3
    with gemm(x, w.T) as acc:
        out = store(acc * scale)
    return out.T
"""
FUSED = Fused("scaled", [(SOURCE, None)], "def reference(x, scale, w):\n    return (x @ w.T * scale).T\n", [1])


def call(count):
    x, w = torch.randn(16, count).T, torch.randn(8, 16)
    (found,) = REGION(FUSED.text, [x, w], [0.5])
    torch.testing.assert_close(found, (x @ w.T * 0.5).T)
    assert found.is_contiguous()
    return x, w


@pytest.mark.parametrize("count", [0, 5])
def test_the_real_outputs_are_laid_out_as_the_fake_ones(count):
    torch.library.opcheck(REGION, (FUSED.text, [*call(count)], [0.5]), test_utils=("test_schema", "test_faketensor"))


def test_a_size_that_every_program_refuses_runs_unfused_and_warns_once(ran):
    with pytest.warns(UserWarning, match=r"region scaled runs unfused at some sizes, such as \(\(3, 16\)"):
        call(3)
    call(3), call(4)
    assert ran == [SOURCE]


def test_a_prepared_call_follows_each_change_in_its_arguments(monkeypatch):
    run, w, memory = prepared(FUSED.text), torch.randn(8, 16), torch.randn(200)
    monkeypatch.setattr(Kernel, "executable", create_autospec(Kernel.executable, side_effect=Kernel.executable))
    x = memory[:80].view(5, 16)
    changed = [x[:4], memory[:80].view(16, 5).T, memory[1:81].view(5, 16), x._neg_view()]
    for given, scale in [(x, 0.5), *[(each, 0.5) for other in changed for each in (other, x)], (x, 2.0)]:
        Kernel.executable.reset_mock()
        for _ in range(2):
            torch.testing.assert_close(run([given, w], [scale]), [(given @ w.T * scale).T])
        assert Kernel.executable.call_count == 1


def test_inductors_code_goes_through_the_dispatcher_only_for_a_profiler(monkeypatch):
    compiled = torch.compile(lambda x, w: REGION(FUSED.text, [x, w], [0.5]), options={"fx_graph_cache": False})
    x, w = torch.randn(5, 16), torch.randn(8, 16)
    compiled(x, w)
    with torch.profiler.profile() as profile:
        compiled(x, w)
    assert "coda_agent::region" in {event.key for event in profile.key_averages()}
    monkeypatch.setattr(op, "runner_of", None)
    torch.testing.assert_close(compiled(x, w), [(x @ w.T * 0.5).T])


def test_each_tensor_lives_from_its_first_launch_to_its_last_unless_it_is_held(monkeypatch):
    def allocator(*what):
        make = original(*what)
        return lambda: (made.append(weakref.ref(tensor := make())), tensor)[1]

    def launch(kernel, values):
        alive.append([reference() is not None for reference in made])

    made, alive, original = [], [], executable.allocator
    monkeypatch.setattr(executable, "allocator", allocator)
    monkeypatch.setattr(executable, "SMALL_BYTES", 0)
    monkeypatch.setattr(interpreter, "run", launch)
    blocks = [f"    with gemm({x}, w) as acc:\n        {y} = store(acc)\n" for x, y in ("xa", "ab", "bc")]
    arguments = executable.HandedOver([torch.randn(4, 16), w := torch.randn(16, 16)])
    made += [weakref.ref(arguments[0]), weakref.ref(w)]
    Kernel(f"def kernel(x, w):\n{''.join(blocks)}    return c\n").executable(*arguments).run(arguments)
    assert alive == [[True, True, True], [False, True, True, True], [False, True, False, True, True]]
