"""Every way of installing Plait, each outside the checkout and in a clean environment.

Those marked `from_scratch` compile everything again: `make test-install` runs them. The others take
what `make develop` has built.
"""

import os
import platform
import re
import shlex
import shutil
import sys

import plait
import pytest
from commands import ROOT, run
from models import smollm2

BUILD = ROOT / "build" / "python"
PROGRAM = ROOT / "examples" / "sublayer.c"
RELEASE = plait.__version__.rpartition(".")[0]
ANSWER = "x[0][1][0] = 3.000\n"
# What differs between the routes is not the kernels, so most of those are left out.
LEAN = ["-DPLAIT_CUDA=OFF", "-DPLAIT_AVX512=OFF"]
JOB = """
import numpy as np, plait
x, fn = np.ones((2, 4, 64), np.float32), np.zeros((24, 256), np.float32)
u, post, comb = plait.mhc_pre(x, fn, np.ones(3, np.float32), np.zeros(24, np.float32))
print(plait._core.cpu_info()["isa"], round(float(plait.mhc_post(u, x, post, comb).mean()), 3))
"""

pytestmark = pytest.mark.slow
from_scratch = pytest.mark.from_scratch
needs_build = pytest.mark.skipif(not BUILD.exists(), reason="it takes what `make develop` builds")


@pytest.fixture(autouse=True)
def _outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CMAKE_BUILD_PARALLEL_LEVEL", str(os.cpu_count()))
    for name in ("PYTHONPATH", "LD_LIBRARY_PATH", "PLAIT_ISA"):
        monkeypatch.delenv(name, raising=False)


def install(source, tmp_path):
    """Into a new environment, where it then does the main job. Returns that one's Python."""
    scripts = tmp_path / "venv" / "bin"
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    pip = (sys.executable, "-m", "pip", "--python", scripts / "python")
    run(*pip, "install", "--no-compile", source, timeout=3000, CMAKE_ARGS=" ".join(LEAN))
    assert run(scripts / "python", "-c", JOB).endswith(" 3.0\n")
    assert run(scripts / "plait", "check").endswith(" 0 failed\n")
    run("cc", PROGRAM, *shlex.split(run(scripts / "plait", "config", "--cflags", "--libs")))
    assert run("./a.out") == ANSWER
    return scripts / "python"


def build_user(tmp_path, finding, *options):
    (tmp_path / "CMakeLists.txt").write_text(
        f"cmake_minimum_required(VERSION 3.22)\nproject(user C)\n{finding}\n"
        f'add_executable(program "{PROGRAM}")\ntarget_link_libraries(program plait::plait)\n'
    )
    run("cmake", "-S", ".", "-B", "user", *options)
    run("cmake", "--build", "user", timeout=3000)
    assert run("user/program") == ANSWER


@needs_build
def test_a_wheel(tmp_path):
    reusing = ("--no-build-isolation", f"-Cbuild-dir={BUILD}", "-Ccmake.define.PLAIT_TESTS=ON")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", *reusing, ROOT, timeout=3000)
    (wheel,) = tmp_path.glob("*.whl")
    python = install(wheel, tmp_path)
    # Without transformers, pip may choose other versions for the extra than the other tests have.
    run(sys.executable, "-m", "pip", "--python", python, "install", f"{wheel}[serve]")
    run(python, "-c", "import plait._server.server")
    assert "Paris" in run(python, "-m", "plait", "generate", smollm2(), "What is France's capital?")
    if platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"):
        pytest.skip("the wheel works, but there is no qemu-x86_64 to run it without AVX")
    # The oldest CPU that NumPy supports.
    assert run("qemu-x86_64", "-cpu", "Nehalem", python, "-c", JOB) == "portable 3.0\n"


@needs_build
def test_cmake_install_then_find_package_and_pkg_config(tmp_path):
    run("cmake", "--install", BUILD, "--prefix", tmp_path / "first")
    prefix = (tmp_path / "first").rename("moved").resolve()
    finding = (
        'find_package(plait 0.1 QUIET)\nif(plait_FOUND)\nmessage(FATAL_ERROR "0.1 is too old")\n'
        f"endif()\nfind_package(plait {RELEASE} REQUIRED)"
    )
    build_user(tmp_path, finding, f"-DCMAKE_PREFIX_PATH={prefix}")
    assert f"[libplait.so.{RELEASE}]" in run("readelf", "--dynamic", "user/program")
    assert f"[libplait_acl.so.{RELEASE}]" in run(
        "readelf", "--dynamic", prefix / "lib" / "libplait_acl.so"
    )
    for package in ("plait", "plait-acl"):
        flags = run(
            "pkg-config",
            "--cflags",
            "--libs",
            package,
            PKG_CONFIG_PATH=prefix / "lib" / "pkgconfig",
        )
        run("cc", PROGRAM, *shlex.split(flags), *["-include", "acl/acl.h"] * ("acl" in package))
        assert run("./a.out") == ANSWER


def test_the_oldest_cmake_that_we_allow_configures_everything(tmp_path):
    oldest = re.search(r"VERSION ([\d.]+)", (ROOT / "CMakeLists.txt").read_text())[1]
    run(sys.executable, "-m", "pip", "install", "--target", "old", f"cmake=={oldest}.*")
    python = ("-DPLAIT_PYTHON=ON", f"-DPython_EXECUTABLE={sys.executable}")
    output = run("old/cmake/data/bin/cmake", "-S", ROOT, "-B", "build", *python)
    assert f"Build files have been written to: {tmp_path}/build" in output


@from_scratch
def test_the_sdist(tmp_path):
    run(sys.executable, "-m", "build", "--sdist", "--outdir", tmp_path, ROOT)
    install(*tmp_path.glob("*.tar.gz"), tmp_path)


@from_scratch
def test_a_git_url(tmp_path):
    install(f"git+{ROOT.as_uri()}", tmp_path)


@from_scratch
@pytest.mark.skipif(not shutil.which("clang++"), reason="there is no clang++")
def test_add_subdirectory_with_clang_and_no_warnings(tmp_path):
    compilers = ("-DCMAKE_C_COMPILER=clang", "-DCMAKE_CXX_COMPILER=clang++")
    # File by file, so that none leans on a neighbour's includes.
    options = ("-DPLAIT_CUDA=OFF", "-DPLAIT_WERROR=ON", "-DCMAKE_UNITY_BUILD=OFF")
    build_user(tmp_path, f'add_subdirectory("{ROOT}" plait)', *compilers, *options)
