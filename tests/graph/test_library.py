from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import coda_agent
from coda_agent.errors import InputError, MachineError
from coda_agent.graph.library import Library
from coda_agent.tasks.importer.kernelbench import read_problem

FORMAT_1 = Path(__file__).parent / "fixtures" / "library-format-1"
REGION = SimpleNamespace(key="123e45")
SOURCE = "def kernel(x):\n    return x\n"
GUARDS = "def kernel(x):\n    assert x.shape[0] % 4 == 0, 'M must be a multiple of 4'\n"


@pytest.fixture
def folder(tmp_path):
    library = Library.create(tmp_path)
    library.keep(library.describe("one", REGION.key, ["forward"], "1 / 0", GUARDS), SOURCE, "command:a\nb", "H100")
    return tmp_path


def test_a_program_is_found_by_its_key_wherever_its_guards_hold(folder):
    library = Library.open(str(folder))
    assert library.program(REGION) == library.program(REGION, [torch.empty(8)]) == SOURCE
    assert library.program(REGION, [torch.empty(7)]) is library.program(SimpleNamespace(key="other")) is None
    assert [(one.author, one.timed_on, one.passes) for one in library.entries] == [
        ("command:a b", "H100", ("forward",))
    ]


def test_a_library_is_added_to_and_a_restated_entry_keeps_its_program(folder):
    library = Library.create(folder)
    library.describe("two", "unsolved", ["backward"], "", GUARDS)
    library.describe("one", REGION.key, ["forward", "inference"], "", GUARDS)
    assert [entry.source for entry in Library.open(folder).entries] == [SOURCE, None]


def test_a_write_that_fails_leaves_the_old_program(folder, monkeypatch):
    def half(path, data):
        with path.open("wb") as file:
            file.write(data[:9])
        raise OSError(28, "No space left on device")

    library, before = Library.open(folder), sorted(folder.rglob("*"))
    monkeypatch.setattr(Path, "write_bytes", half)
    with pytest.raises(MachineError, match="No space"):
        library.keep(library.entries[0], SOURCE.replace("x", "y"), "another")
    assert (Library.open(folder).program(REGION), sorted(folder.rglob("*"))) == (SOURCE, before)


def test_files_from_windows_read_the_same(folder):
    before = Library.open(folder)
    for file in (file for file in folder.rglob("*") if file.is_file()):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert Library.open(folder).entries == before.entries


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("library.yaml", None, "is not a library"),
        ("library.yaml", b"format: 2\nnew: 1", "has format 2, and this version reads up to 1; upgrade"),
        ("library.yaml", b"format: one", "library.yaml:1: `format` must be a whole number"),
        ("library.yaml", b"", "library.yaml:1: the file is empty"),
        ("regions/one/region.yaml", b"passes: []", "region.yaml:1: the file lacks the key `key`"),
        ("regions/one/region.yaml", b"key: [\n<<<<<<< HEAD", "region.yaml:2: not valid YAML"),
        ("regions/one/guards.py", None, "cannot read .*guards.py"),
        ("regions/one/program.py", b"\xff\xfe", "program.py is not UTF-8"),
        ("regions/one/program.py", b"#" * 2_000_000, "program.py: .* this has 2,000,000 bytes"),
        ("regions/one/program.py", b"\nimport os\ndef kernel(x): pass", "program.py:2: there are no imports"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_damaged_or_newer_library_is_refused_with_the_file_and_the_cause(folder, name, content, cause):
    (folder / name).unlink() if content is None else (folder / name).write_bytes(content)
    with pytest.raises(InputError, match=cause):
        Library.open(folder)


def test_opening_runs_no_python(folder):
    for name in ("program.py", "guards.py", "task.yaml"):
        (folder / "regions/one" / name).write_text(f"open({str(folder / 'ran')!r}, 'w')\n{SOURCE}")
    assert Library.open(folder).program(REGION, [torch.empty(8)]) is None
    assert not (folder / "ran").exists()


def test_a_library_of_format_1_still_matches_its_model():
    """If this fails, a change to regions' keys has cut users off from their libraries until they run `optimize`."""
    problem = read_problem(FORMAT_1 / "model.py")
    regions = coda_agent.explain(problem.model.to("meta"), *problem.args, options={"library": FORMAT_1}).regions
    kept = {entry.key: entry.source for entry in Library.open(FORMAT_1).entries}
    assert kept and {each.region.key: each.source for each in regions} == kept
