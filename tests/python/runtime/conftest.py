import functools
import sys
from pathlib import Path

import plait
import pytest
from families import build
from talking import save_talker

sys.path.append(str(Path(__file__).parents[1] / "comm"))


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """Saves each case once."""

    @functools.cache
    def save(case):
        folder = tmp_path_factory.mktemp("model")
        build(case).save_pretrained(folder)
        return folder

    return save


@pytest.fixture(autouse=True)
def _restore_threads():
    threads = plait.get_num_threads()
    yield
    plait.set_num_threads(threads)


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    return save_talker(tmp_path_factory.mktemp("talker"))
