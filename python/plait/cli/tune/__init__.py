"""Find the fastest plan for each shape in a CSV file or a model, and keep it for later calls."""

import argparse
import functools
import importlib
import itertools
from pathlib import Path
from typing import Any

import numpy as np

import plait
from plait import Candidate, Group, _core
from plait._tune import DYNAMIC_AXES, PRODUCT_AXES, STATIC_AXES, axes_of
from plait.cli import ranks
from plait.cli.array_files import DTYPES
from plait.cli.info import describe_machine, device_of, name_machine
from plait.cli.options import add_timing_flags, positive
from plait.cli.output import print_json, print_note, progress_bar
from plait.cli.tune import report, shapes
from plait.cli.tune.results import FILES, JOURNAL, Results, Task, title_of

_OPERATORS = ", ".join(_core.TUNED_OPERATORS)
_FUSED = ["matmul_all_reduce", "matmul_reduce_scatter", "all_gather_matmul"]


def _operators(text: str) -> list[str]:
    known = {name.lower(): op for op in _core.TUNED_OPERATORS for name in (op, title_of(op))}
    try:
        return [known[name.strip().lower()] for name in text.split(",")]
    except KeyError as name:
        raise argparse.ArgumentTypeError(f"{name} is not one of {_OPERATORS}") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "file",
        nargs="?",
        metavar="SHAPES.csv",
        type=Path,
        help="its header is M,K,N[,Transpose A,Transpose B], or B,S,D,N, or Tokens,Streams,D",
    )
    source.add_argument(
        "--model", help="a folder or a name on the hub, whose calls give the shapes"
    )
    parser.add_argument(
        "--tokens",
        nargs="+",
        type=positive(int, 1 << 20),
        help="to run the model on (default: 1 512)",
    )
    parser.add_argument("--quantize", choices=["fp8", "mxfp4"], help="as the model will be loaded")
    parser.add_argument("--torch", action="store_true", help="for plait.torch, and not the runtime")
    parser.add_argument(
        "--op",
        type=_operators,
        action="extend",
        metavar="NAME[,NAME]",
        help=f"{_OPERATORS} (default: by the header, and the ranks)",
    )
    parser.add_argument(
        "--dtype", choices=DTYPES, type=str.lower, default="bf16", help="default: bf16"
    )
    parser.add_argument("--out", type=Path, default=Path(), metavar="DIR", help="default: here")
    search = parser.add_mutually_exclusive_group()
    choose = functools.partial(search.add_argument, dest="search", action="store_const")
    choose("--exhaustive", const="exhaustive", help="time the losers as often as the winner")
    choose("--list", const="list", help="only list the candidates")
    parser.set_defaults(search="quick")
    parser.add_argument("--restart", action="store_true", help="time finished shapes again")
    parser.add_argument("--no-save", action="store_true", help="leave the tuning file as it is")
    ranks.add_arguments(parser, "2 for a fused operator, else 1")
    add_timing_flags(parser, plot="how much each knob matters")


def _default_operators(axes: tuple[str, ...], has_ranks: bool) -> list[str]:
    return {
        PRODUCT_AXES: _FUSED if has_ranks else ["matmul"],
        STATIC_AXES: ["static_pre", "static_post", "static_res"],
        DYNAMIC_AXES: ["mhc_pre", "mhc_post", "mhc_post_pre"],
    }[axes]


def _tasks_of_file(options: argparse.Namespace, axes: tuple[str, ...] | None) -> dict[Task, str]:
    if options.tokens:
        raise ValueError(f"--tokens is for --model, but the shapes come from {options.file}")
    found = shapes.read(options.file, axes)
    if options.file.resolve() in [(options.out / name).resolve() for name in (*FILES, JOURNAL)]:
        raise ValueError(
            f"{options.file} would be overwritten by the results; choose another --out"
        )
    options.warnings = [f"{options.file}: {warning}" for warning in found.warnings]
    has_ranks = (options.ranks or 1) > 1 or ranks.launcher() is not None
    operators = options.op or _default_operators(found.axes, has_ranks)
    return {
        Task(op, shape): f"{options.file} line {line}"
        for shape, line in found.lines.items()
        for op in operators
    }


def _calls_of_model(group: Group, options: argparse.Namespace) -> list[Task]:
    """The runtime's, unless it refers the model to `plait.torch`."""
    batches = options.tokens or [1, 512]
    try:
        if not options.torch:
            model = plait.Model(
                options.model, options.dtype, options.quantize, group=group, prefix_cache=False
            )
            return [
                Task(op, shapes.Shape(sizes, (0, flag) if axes_of(op) == PRODUCT_AXES else ()))
                for tokens in batches
                for op, sizes, flag in model._list_problems(min(tokens, model.context))
            ]
    except ValueError as error:
        if "plait.torch" not in str(error):
            raise
    through_torch = importlib.import_module("plait.cli.tune.model")
    return list(through_torch.tasks_of(options.model, options.dtype, batches))


def _tasks_of_model(group: Group, options: argparse.Namespace) -> dict[Task, str]:
    tasks = _calls_of_model(group, options)
    options.warnings = []
    called = list(dict.fromkeys(task.op for task in tasks))
    wanted = options.op or [op for op in called if axes_of(op) == PRODUCT_AXES]
    if not wanted or not set(wanted) <= set(called):
        raise ValueError(
            f"--op is {','.join(wanted) or 'the products'}, but {options.model} calls "
            f"{', '.join(called) or 'no operator that can be tuned'}"
        )
    return {task: f"{options.model}, {task}" for task in tasks if task.op in wanted}


def run(options: argparse.Namespace) -> None:
    kinds = {axes_of(op) for op in options.op or []}
    if len(kinds) > 1:
        raise ValueError(f"--op has {', '.join(options.op)}, whose shapes have different columns")
    # Each task, and where it comes from.
    options.tasks = _tasks_of_file(options, next(iter(kinds), None)) if options.file else {}
    is_fused = any("matmul" in op and op != "matmul" for op, _ in options.tasks)
    try:
        ranks.run(_search_all, options, 2 if is_fused else 1)
    except KeyboardInterrupt:
        print_note("plait: interrupted; the same command resumes after the finished shapes")
        raise


def _search(group: Group, options: argparse.Namespace, task: Task, **more: Any) -> list[Candidate]:
    more |= zip(("transpose_a", "transpose_b"), task.shape.transposes, strict=False)
    more |= {"group": group, "device": device_of(options.device, group.rank)}
    try:
        return plait.tune(task.op, task.shape.sizes, options.dtype, **more)
    except ValueError as error:
        raise ValueError(f"{options.tasks[task]}: {str(error).removeprefix('tune: ')}") from None


def _finished(group: Group, options: argparse.Namespace, results: Results | None) -> list[Task]:
    """The tasks that need no search. Only the first rank has results, and it tells the others."""
    if results is not None and not options.restart:
        results.read_journal()
    marks = [[results is not None and task in results.found for task in options.tasks]]
    first_ranks = plait.all_gather(np.array(marks, np.float32), group)[0]
    # A shape whose entry has gone from the tuning file is not done, whatever the journal says.
    return [
        task
        for task in itertools.compress(options.tasks, first_ranks)
        if options.no_save or _search(group, options, task, search="saved")
    ]


def _search_all(group: Group, options: argparse.Namespace) -> None:
    if options.model:
        options.tasks = _tasks_of_model(group, options)
    for warning in options.warnings if group.rank == 0 else []:
        print_note(f"plait: warning: {warning}")
    search = functools.partial(_search, group, options)
    tasks = list(options.tasks)
    # Before any timing, these refuse a shape that cannot fit and a file that cannot be written.
    plans = None if options.search == "list" else ()
    lists = {task: search(task, search="list", candidates=plans, save=False) for task in tasks}
    if options.search != "list":
        search = functools.partial(search, search=options.search, save=not options.no_save)
        search(tasks[0], search="list")
    settings = {
        "machine": name_machine(options.device),
        "version": plait.__version__,
        "dtype": options.dtype,
        "ranks": group.size,
        "hosts": group.hosts,
        "search": options.search,
        "tuning_file": None if options.no_save else plait.tuning_info().path,
    }
    if options.search == "list":
        if group.rank == 0:
            _print_json(settings, lists) if options.json else report.show_lists(lists)
        return

    knobs = list(dict.fromkeys(name for each in lists.values() for name in each[0].knobs))
    columns = shapes.columns_of(axes_of(tasks[0].op))
    results = Results(options.out, settings, columns, knobs) if group.rank == 0 else None
    finished = dict.fromkeys(_finished(group, options, results))
    waiting = [task for task in tasks if task not in finished]
    if results is None:
        for task in waiting:
            search(task)
        return
    results.start(finished)
    if finished:
        print_note(f"{len(finished)} of {len(tasks)} are already done; --restart times them again")
    for number, task in enumerate(waiting, 1):
        label = f"[{number}/{len(waiting)}] {task}"
        with progress_bar(label) as progress:
            results.add(task, search(task, progress=progress))
        report.show_outcome(label, results.found[task])
    _finish({task: results.found[task] for task in tasks}, settings, options)


def _print_json(settings: dict[str, Any], found: report.Found) -> None:
    print_json({**describe_machine(), **settings, "results": report.as_json(found)})


def _finish(found: report.Found, settings: dict[str, Any], options: argparse.Namespace) -> None:
    heading = "{machine}; {dtype}, ranks: {ranks}, hosts: {hosts}".format(**settings)
    if options.plot:
        report.plot(options.plot, found, heading)
    if options.json:
        _print_json(settings, found)
        return
    print(f"{heading}\n")
    report.show(found)
    print(f"\n{options.out.resolve()} has {', '.join(FILES)}.")
    if settings["tuning_file"]:
        print(f"Calls of this type, layout, threads and ranks now use {settings['tuning_file']}.")
