import pytest
import torch

from coda_agent.compiler.runtime import choices
from coda_agent.errors import InputError, MachineError

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("CODA_AGENT_CACHE", str(tmp_path / "cache"))


def test_the_first_to_store_a_choice_decides_it_for_machines_with_other_caches(monkeypatch, tmp_path):
    monkeypatch.setenv(choices.FOLDER, str(tmp_path / "frozen"))
    assert choices.settle("block", "2") == "2"
    monkeypatch.setenv("CODA_AGENT_CACHE", str(tmp_path / "another"))
    assert (choices.settle("block", "1"), choices.untimed("block", "0")) == ("2", "2")


def test_a_default_that_was_used_is_final_only_in_a_frozen_folder(monkeypatch, tmp_path):
    assert (choices.untimed("block", "0"), choices.settle("block", "3")) == ("0", "3")
    monkeypatch.setenv(choices.FOLDER, str(tmp_path / "frozen"))
    assert (choices.untimed("block", "0"), choices.settle("block", "3")) == ("0", "0")


def test_with_tuning_off_nothing_is_timed_or_written_and_only_a_named_folder_is_read(monkeypatch, tmp_path):
    choices.settle("block", "2")
    monkeypatch.setenv(choices.TUNING, "off")
    assert not choices.may_time(CPU)
    assert choices.untimed("block", "0") == "0"
    monkeypatch.setenv(choices.FOLDER, str(folder := tmp_path / "cache" / "tuning"))
    assert (choices.untimed("block", "0"), choices.untimed("other", "0")) == ("2", "0")
    assert len(list(folder.iterdir())) == 1


def test_a_damaged_choice_is_made_again(tmp_path):
    choices.settle("block", "2")
    next((tmp_path / "cache" / "tuning").iterdir()).write_text("")
    assert (choices.recall("block"), choices.settle("block", "1"), choices.recall("block")) == (None, "1", "1")


def test_bad_settings_are_named(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv(choices.FOLDER, str(tmp_path / "file"))
    with pytest.raises(MachineError, match=choices.FOLDER):
        choices.settle("block", "1")
    monkeypatch.setenv(choices.TUNING, "0")
    with pytest.raises(InputError, match="on or off"):
        choices.may_time(CPU)
