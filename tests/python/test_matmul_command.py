"""`plait matmul`: files in, file out."""

import json

import ml_dtypes
import numpy as np
import plait
import pytest
from plait.cli import main
from support import run_python

RANDOM = np.random.default_rng(0)
A, B, BIAS = (RANDOM.normal(size=shape).astype("f2") for shape in ((16, 1024), (1024, 12), 12))
RAW = "a.bin b.bin --mnk 16 12 1024 --dtype fp16"


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, array in {"a": A, "b": B, "at": A.T.copy(), "bt": B.T.copy(), "bias": BIAS}.items():
        array.tofile(f"{name}.bin")
        np.save(name, array)


def run(arguments):
    return main(["matmul", *arguments.split()])


def test_raw_files_give_raw_fp32_in_a_new_folder(capsys):
    assert run(f"{RAW} -o new/folder/output.bin --json") == 0
    got = np.fromfile("new/folder/output.bin", "<f4").reshape(16, 12)
    np.testing.assert_allclose(got, A.astype("f8") @ B, atol=1e-3)
    assert json.loads(capsys.readouterr().out)["shape"] == [16, 12]


@pytest.mark.parametrize(
    "inputs",
    [
        "a.npy b.npy --bias bias.npy",
        "at.npy bt.npy --transpose-a --transpose-b --bias bias.bin --split-k 3",
        "at.bin bt.bin --transpose-a --transpose-b --mnk 16 12 1024 --dtype FP16 --bias wide.bin",
        "fortran.npy big_endian.npy --bias row.npy",
        "float64.npy misnamed.bin --dtype fp16 --bias bias.bin",
    ],
)
def test_every_way_of_storing_the_inputs(inputs, tmp_path):
    BIAS.astype("f4").tofile("wide.bin")
    np.save("fortran", np.asfortranarray(A))
    np.save("big_endian", B.astype(">f2"))
    np.save("row", BIAS[None])
    np.save("float64", A.astype("f8"))
    (tmp_path / "misnamed.bin").write_bytes((tmp_path / "b.npy").read_bytes())
    assert run(f"{inputs} -o C.NPY") == 0
    np.testing.assert_array_equal(np.load("C.NPY"), plait.matmul(A, B, BIAS), strict=True)


def test_bf16_goes_through_npy():
    a, b = A.astype(ml_dtypes.bfloat16), B.astype(ml_dtypes.bfloat16)
    np.save("a", a)
    np.save("b", b)
    assert run("a.npy b.npy -o a.npy") == 0
    np.testing.assert_array_equal(np.load("a.npy").view(a.dtype), plait.matmul(a, b))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (
            RAW.replace("1024", "1000"),
            "a.bin has 32768 bytes of data, but [16, 1000] in fp16 needs 32000",
        ),
        ("cut.npy b.npy", "cut.npy is not a valid .npy file"),
        ("long.npy b.npy", "long.npy has 2 bytes after its array of [16, 1024]"),
        ("later.npy b.npy", "later.npy is not a valid .npy file"),
        (f"{RAW} --bias a.bin", "a.bin has 32768 bytes of data, but [12] in fp32 needs 48"),
        ("a.bin b.bin", "a.bin is a raw file, so it needs --mnk"),
        ("a.npy bt.npy", "b has shape [12, 1024]; expected [1024, N]"),
        ("a.npy b.npy --mnk 16 13 1024", "b.npy has shape [1024, 12]; expected [1024, 13]"),
        ("a.npy bias.npy", "bias.npy has shape [12]; expected a matrix"),
        ("a.npy gone.npy", "gone.npy does not exist"),
        ("text.npy b.npy", "text.npy is not a valid .npy file"),
        ("objects.npy b.npy", "Python objects in dtype"),
        ("float64.npy b.npy", "float64.npy holds float64; choose a type"),
        (RAW.replace("12", "-1"), "a size cannot be negative"),
        ("a.npy b.npy --out-dtype bf16", "out_dtype is bf16"),
        ("a.npy b.npy --split-k 0", "split_k is 0"),
    ],
)
def test_a_failed_run_says_why_and_leaves_the_output(arguments, words, tmp_path, capsys):
    (tmp_path / "cut.npy").write_bytes((tmp_path / "a.npy").read_bytes()[:1000])
    (tmp_path / "long.npy").write_bytes((tmp_path / "a.npy").read_bytes() + b"00")
    with open("later.npy", "wb") as file:
        np.lib.format.write_array(file, A, version=(2, 0))
        file.seek(6)
        file.write(b"\x09")
    (tmp_path / "text.npy").write_text("1,2\n3,4\n")
    np.save("objects", np.array([[None]]))
    np.save("float64", A.astype("f8"))
    (tmp_path / "c.bin").write_text("precious")
    assert run(f"{arguments} -o c.bin") == 1
    assert words in capsys.readouterr().err
    assert (tmp_path / "c.bin").read_text() == "precious"


def test_a_write_that_fails_half_way_leaves_the_output(tmp_path):
    (tmp_path / "c.bin").write_text("precious")
    before = set(tmp_path.iterdir())
    source = f"""
        import resource, signal
        from plait.cli import main
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        assert main("matmul {RAW} -o c.bin".split()) == 1
    """
    run_python(source)
    assert (tmp_path / "c.bin").read_text() == "precious"
    assert set(tmp_path.iterdir()) == before
