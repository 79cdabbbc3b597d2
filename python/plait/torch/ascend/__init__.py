"""Kernels for Ascend NPUs, in Triton. They have never run on an NPU, so they start turned off."""

import importlib
import importlib.util
from typing import Any

from plait._arguments import whole_number
from plait.torch._operators import routes
from plait.torch.ascend import _cases

__all__ = ["check", "disable", "enable"]


def _launchers(blocks: int = 48) -> Any:
    blocks = whole_number("blocks", blocks, 65535, 1)
    if not importlib.util.find_spec("triton") or not importlib.util.find_spec(
        "triton.backends.ascend"
    ):
        raise ImportError("the Ascend kernels need triton-ascend; install plait's extra, 'ascend'")
    return importlib.import_module("plait.torch.ascend._launch").Launchers(blocks)


def enable(blocks: int = 48) -> None:
    """From now on, `npu` tensors that need no gradient take these kernels, where there is one.

    Args:
        blocks: The most that a kernel is launched with. A 910B2 has 48 vector cores.
    """
    routes.DEVICE_KERNELS["npu"] = _launchers(blocks)


def disable() -> None:
    """Goes back to the plain definitions."""
    routes.DEVICE_KERNELS.pop("npu", None)


def check() -> list[tuple[str, str, float]]:
    """Runs them on the NPU. Returns each case's operator, label, and share of its tolerance."""
    if not importlib.util.find_spec("torch_npu"):
        raise ValueError("the device is npu, but torch_npu is not installed")
    importlib.import_module("torch_npu")
    return _cases.check(_launchers(), "npu")
