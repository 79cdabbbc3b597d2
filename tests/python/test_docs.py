"""Runs the manual's examples. Each page's Python blocks are one program."""

import re
import shutil
import sys

import numpy as np
import pytest
from commands import ROOT, plait, run
from models import smollm2, tiny_model

pytestmark = pytest.mark.slow

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks_of(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def pages_with(language):
    pages = [page for page in PAGES if blocks_of(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PLAIT_TUNING", str(tmp_path / "tuning.txt"))


@pages_with("python")
def test_python(page, tmp_path):
    source = "\n".join(blocks_of(page, "python"))
    if "cuda" in source and "GPUs      none" in plait("info"):
        pytest.skip("its examples need a GPU")
    if "from_pretrained" in source:
        tiny_model("deepseek_v4").save_pretrained("checkpoint")
    if "SmolLM2" in source:
        smollm2()  # which skips the test if there is no hub
    (tmp_path / "page.py").write_text(source)
    launcher = "-m torch.distributed.run --standalone --nproc-per-node=2" * ("Group.from" in source)
    run(sys.executable, *launcher.split(), "page.py")


@pages_with("cpp")
def test_cpp(page, tmp_path):
    """With just the command that the page gives, or else the one that Interfaces does."""
    commands = "".join(blocks_of(page, "sh") + blocks_of(ROOT / "docs" / "interfaces.md", "sh"))
    command, name = re.search(r"^[cg]\+\+ .*?(\w+\.cpp).*", commands, re.MULTILINE).group(0, 1)
    for source in blocks_of(page, "cpp"):
        (tmp_path / name).write_text(source if "int main" in source else source + "int main() {}")
        run("sh", "-ec", command)


def test_cpp_in_a_cmake_project_that_sets_no_standard(tmp_path):
    (tmp_path / "page.cpp").write_text(blocks_of(ROOT / "docs" / "interfaces.md", "cpp")[0])
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.22)\nproject(user CXX)\nfind_package(plait REQUIRED)\n"
        "add_executable(page page.cpp)\ntarget_link_libraries(page plait::plait)\n"
    )
    run("cmake", ".", f"-Dplait_DIR={plait('config --cmake-dir').strip()}")
    run("cmake", "--build", ".")
    run("./page")


@pages_with("sh")
def test_commands(page, tmp_path):
    """Those of `plait` and of the C compiler. Others install things, or need other machines."""
    for name, array in {"x": np.ones((2, 3)), "w": np.ones((4, 3)), "b": np.ones(4)}.items():
        np.save(name, array.astype(np.float32))
    for name in ("x1.bin", "x2.bin"):
        np.ones(16 * 1024, np.float16).tofile(name)
    (tmp_path / "shapes.csv").write_text("M,K,N\n40,64,130\n")
    shutil.copytree(ROOT / "examples", "examples")
    lines = "".join(blocks_of(page, "sh")).splitlines()
    commands = [line for line in lines if re.match("plait (?!chat|serve)|cc ", line)]
    if "SmolLM2" in "".join(commands):
        smollm2()
    if not commands:
        pytest.skip("it has no command that runs by itself")
    run("sh", "-ec", "\n".join(commands))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
            ]
