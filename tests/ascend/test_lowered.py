"""Lowers each kernel and type for the 910B2, as far as the public tools go.

That is through memory planning and synchronisation. The last stage, which makes the binary, comes
only with Huawei's toolkit.
"""

import subprocess
from pathlib import Path

import ascendnpuir
import pytest
import torch
import triton
from plait.torch.ascend import _cases, _launch
from triton._C.libtriton import ir
from triton.backends.ascend.compiler import AscendBackend
from triton.backends.compiler import GPUTarget

TARGET = GPUTarget("npu", "Ascend910B2", 0)
COMPILER = Path(ascendnpuir.__file__).parent / "bin" / "bishengir-compile"
TYPES = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    int: "i32",
    float: "fp32",
}


def launches():
    """The checked cases that differ to the compiler, with only the largest tile of each."""
    found = {}

    class Recorder(_launch.Launchers):
        def launch(self, kernel, tasks, *arguments, **constants):
            types = tuple(TYPES[getattr(each, "dtype", type(each))] for each in arguments)
            others = [str(value) for name, value in constants.items() if name != "TILE"]
            key = "-".join([kernel.__name__, *(each[1:] for each in types if "*" in each), *others])
            if key not in found or found[key][2]["TILE"] < constants["TILE"]:
                found[key] = kernel, types, constants

    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        for name, _, arguments in _cases.cases(dtype):
            _cases.run_case(Recorder(1), name, arguments, "meta")
    return found


def lower(kernel, types, constants, folder):
    """Returns what the compiler printed: the code after its last pass, and any errors."""
    backend = AscendBackend(TARGET)
    options, context = backend.parse_options({}), ir.context()
    ir.load_dialects(context)
    source = triton.compiler.ASTSource(
        kernel, dict(zip(kernel.arg_names, types, strict=False)), constants
    )
    code = source.make_ir(
        options, backend.get_codegen_implementation(), backend.get_module_map(), context
    )
    stages, metadata = {}, {"target": TARGET, **vars(options)}
    backend.add_stages(stages, options)
    (folder / "kernel.mlir").write_text(
        stages["ttadapter"](stages["ttir"](code, metadata), metadata)
    )
    flags = ["hfusion-compile", "hivm-compile", "triton-kernel-compile", "auto-multi-buffer"]
    command = [
        COMPILER,
        "kernel.mlir",
        f"--target={TARGET.arch}",
        *(f"--enable-{flag}=true" for flag in flags),
    ]
    command += ["--mlir-print-ir-after=hivm-graph-sync-solver", "-o", "kernel"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False).stderr


LAUNCHES = launches()


@pytest.mark.parametrize("name", LAUNCHES)
def test_a_kernel_fits_and_is_synchronised(name, tmp_path):
    printed = lower(*LAUNCHES[name], tmp_path)
    errors = [line for line in printed.splitlines() if "error:" in line and "hivmc" not in line]
    assert errors == []
    assert "External hivmc run fails" in printed or any(tmp_path.glob("kernel*.o"))
    assert "hivm.hir.wait_flag" in printed


def test_a_tile_that_is_too_large_is_noticed(tmp_path):
    kernel, types, constants = next(each for name, each in LAUNCHES.items() if "add_slices" in name)
    assert "ub overflow" in lower(kernel, types, constants | {"TILE": 65536}, tmp_path)
