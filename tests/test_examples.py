"""Each example checks its own result, and ends with an error if that is wrong."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import coda_agent
from coda_agent.errors import InputError
from coda_agent.graph.library import Library
from coda_agent.runs import read_record

ROOT = Path(__file__).parents[1]


def shrunk_smollm2(folder):
    """Its configuration and its kind of tokenizer, at sizes that the interpreter can run."""
    _, transformers = map(pytest.importorskip, ("trl", "transformers"))
    name, sizes = "HuggingFaceTB/SmolLM2-135M", {"hidden_size": 96, "head_dim": 32, "intermediate_size": 128}
    sizes |= {"num_attention_heads": 3, "num_key_value_heads": 1, "num_hidden_layers": 1, "vocab_size": 288}
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(name, **sizes))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name).train_new_from_iterator(["backwards is"], 288)
    for part in (model, tokenizer):
        part.save_pretrained(folder / "model")
    return ["--model", "model", "--steps", "2", "--batch", "2"]


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("example", sorted(path.name for path in ROOT.glob("examples/*.py")))
def test_an_example_runs_from_any_folder(example, device, tmp_path):
    environment = dict(os.environ, PYTHONPATH=os.pathsep.join([str(ROOT), *sys.path]))
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, ROOT / "examples" / example]
    if example == "fine_tune_with_lora.py":
        command += shrunk_smollm2(tmp_path)
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_each_run_in_the_example_library_solves_one_of_its_tasks():
    library = Library.open(ROOT / "examples/gemma-3-1b/library")
    records = [read_record(folder) for folder in library.folder.glob("runs/claude/*")]
    assert records and all(record.best for record in records)
    authored = [entry for entry in library.entries if entry.author == "outside:claude"]
    assert {record.task.text for record in records} == {entry.task.read_text() for entry in authored}


def test_loading_a_task_says_to_solve_it_first():
    with pytest.raises(InputError, match="is a task: solve it"):
        coda_agent.load(ROOT / "examples/gated_projection.yaml")
