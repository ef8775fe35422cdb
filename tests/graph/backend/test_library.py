"""How the back end uses a library, and when it warns of one."""

import shutil

import pytest
import torch

import coda_agent
from coda_agent.graph.library import Library
from tests.graph.backend.models import Layer, assert_same_step, graphs_compiled, rows

MARK = "  # from the library"


@pytest.fixture(scope="module")
def for_even_counts(tmp_path_factory):
    """A marked copy of the rewriter's program for each of the layer's regions, in every pass."""
    library = Library.create(tmp_path_factory.mktemp("library"))
    for grad in (True, False):
        with torch.set_grad_enabled(grad), torch.device("meta"):
            for each in coda_agent.explain(Layer(), rows()).regions:
                names = [argument.name for argument in each.region.arguments]
                tokens = next(x.name for x in each.region.arguments if not isinstance(x.shape[0], int))
                guards = f"def kernel({', '.join(names)}):\n    assert {tokens}.shape[0] % 2 == 0\n"
                entry = library.describe(each.pass_name, each.region.key, [each.pass_name], "", guards)
                library.keep(entry, each.source.rstrip() + MARK, "a test")
    return library


def copied(library, folder):
    return Library.open(shutil.copytree(library.folder, folder / "copy"))


def compiled(model, library):
    return torch.compile(model, backend="coda", options={"library": library.folder})


def test_a_librarys_program_runs_wherever_its_guards_hold_and_the_rewriters_elsewhere(for_even_counts, ran):
    layer = Layer()
    run = compiled(layer, for_even_counts)
    torch._dynamo.mark_dynamic(first := rows(5), 0)
    for x in (first, rows(6), rows(7), rows(5)):
        assert_same_step(run, layer, x)
    assert [MARK in source for source in ran] == [False, False, True, True, False, False, False, False]
    assert graphs_compiled() == 1


@torch.no_grad()
def test_a_changed_library_is_not_hidden_by_the_cache_and_a_wrong_program_gives_way(for_even_counts, tmp_path, ran):
    library, layer, x = copied(for_even_counts, tmp_path), Layer(), rows()
    for _ in range(2):
        torch.compiler.reset()
        compiled(layer, library)(x)
    assert torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"] == 1
    entry = next(entry for entry in library.entries if entry.name == "inference")
    library.keep(entry, entry.source.replace("tanh(", "sigmoid("), "a test")
    torch.compiler.reset()
    with pytest.warns(UserWarning, match="does not use the library's program inference"):
        torch.testing.assert_close(compiled(layer, library)(x), layer(x))
    assert [MARK in source for source in ran] == [True, True, False]


@torch.no_grad()
def test_a_library_for_another_model_warns_at_once(for_even_counts):
    with pytest.warns(UserWarning, match="match nothing in this model: inference[.]"):
        compiled(Layer(activation=torch.relu), for_even_counts)(rows())


def test_one_stale_entry_warns_when_the_backward_pass_ends_and_only_then(for_even_counts, tmp_path):
    library, layer = copied(for_even_counts, tmp_path), Layer()
    first = library.entries[0]
    library.keep(library.describe("stale", "0" * 32, ["backward"], "", first.guards), first.source, "a test")
    run = compiled(layer, library)
    output = run(rows())
    with pytest.warns(UserWarning, match="match nothing in this model: stale[.]"):
        output.sum().backward()
    run(rows()).sum().backward()
