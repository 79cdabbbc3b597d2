"""What programs rely on, against the lists in tests/interface. `pytest --record` rewrites those.

A release keeps every line of them: lines may be added, and none changed or removed.
"""

import argparse
import inspect
import re
from pathlib import Path

import plait
import plait.torch
import pytest
from commands import ROOT, run
from plait.cli import make_parser

INSTALLED = Path(plait._core.__file__).parent


def symbols():
    for library in ("libplait.so", "libplait_acl.so"):
        table = run(
            "nm", "--dynamic", "--defined-only", "--just-symbols", INSTALLED / "lib" / library
        )
        yield from (f"{library} {name}" for name in sorted(table.split()))


def signature_of(function):
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def signatures():
    for module in (plait, plait.torch, plait.torch.ascend):
        for name in sorted(module.__all__):
            public = getattr(module, name)
            yield f"{module.__name__}.{name}{signature_of(public)}"
            for member in sorted(vars(public)) if inspect.isclass(public) else []:
                if not member.startswith("_") and inspect.isroutine(
                    method := getattr(public, member)
                ):
                    yield f"{module.__name__}.{name}.{member}{signature_of(method)}"


def flags():
    (commands,) = (
        each for each in make_parser()._actions if isinstance(each, argparse._SubParsersAction)
    )
    for name, command in commands.choices.items():
        for action in command._actions:
            for flag in action.option_strings or [action.dest]:
                yield from (f"{name} {flag} {choice}".strip() for choice in action.choices or [""])


@pytest.mark.parametrize("listing", [symbols, signatures, flags])
def test_the_interface_is_as_recorded(listing, request):
    record = ROOT / "tests" / "interface" / f"{listing.__name__}.txt"
    if request.config.getoption("--record"):
        record.write_text("".join(f"{line}\n" for line in listing()))
    assert list(listing()) == record.read_text().splitlines()


def test_the_library_exports_what_its_header_declares():
    header = "".join(
        (INSTALLED / "include/plait" / name).read_text() for name in ("plait.h", "model.h")
    )
    declared = re.findall(r"^PLAIT_API [^(]*?(\w+)\(", header, re.MULTILINE)
    assert sorted(declared) == [
        line.split()[1] for line in symbols() if line.startswith("libplait.so")
    ]
