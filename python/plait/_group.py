"""Groups of ranks."""

from __future__ import annotations

import functools
import weakref
import zlib
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, NoReturn, TypeVar, cast, get_args

import numpy as np

from plait import _core
from plait._arguments import index_of, real_number, whole_number
from plait._engines import MpiEngine, TorchEngine, process_group_of
from plait._schema import Schema

Link = Literal["auto", "engine"]
Function = TypeVar("Function", bound=Callable[..., Any])

# By their numbers, for torch's compiler, which sees nothing else of them.
OPEN_GROUPS: weakref.WeakValueDictionary[int, Group] = weakref.WeakValueDictionary()
WHEN_JOINED: list[Callable[[Group], None]] = []


class Plan(NamedTuple):
    """How a collective is cut up. It changes no bit, 0 is automatic, and rank 0's counts.

    Attributes:
        tile_rows: The rows in one exchange, over all ranks.
        tile_columns: Its columns. A tile shrinks to fit the exchange buffer.
        lag: How many later tiles a rank starts before it waits for one: 1 to 3.
    """

    tile_rows: int = 0
    tile_columns: int = 0
    lag: int = 0


AUTOMATIC_PLAN = (0, 0, 0)
RUN = 32  # columns of `linear`, which no slice cuts through
_HEADER_BYTES = 512
_GATHER = Schema("all_gather(Tensor x, int group, int[] plan, int total_rows) -> out")
_gather_headers = _GATHER.bind(_core.NumpyFrontend())


def _seconds(timeout: float) -> float:
    if not real_number("timeout", timeout) > 0:
        raise ValueError(f"timeout is {timeout}; expected more than 0 seconds")
    return float(timeout)


def _is_forced(link: Link) -> bool:
    return bool(index_of("link", link, get_args(Link)))


class Group:
    """Ranks that call collectives together, in the same order. All of them make it at once.

    Ranks on one host share memory, and the engine carries the rest; `link="engine"` makes it carry
    everything. A wait ends after `timeout` seconds, and then the group refuses further calls.

    Attributes:
        rank: This one's number.
        size: How many there are.
        hosts: How many hosts they are on.
        host_ranks: How many share this one's memory, itself included.
        cores: This rank's share of the cores that it may use.
    """

    rank: int
    size: int
    hosts: int
    host_ranks: int
    cores: int
    _number: int
    _process_group: Any = None  # torch's, which carries tensors between the GPUs of several hosts

    def __init__(self) -> None:
        raise TypeError("use Group.from_mpi, Group.from_torch or Group.from_name")

    @classmethod
    def from_mpi(
        cls, comm: Any, timeout: float = _core.DEFAULT_TIMEOUT, *, link: Link = "auto"
    ) -> Group:
        """From an mpi4py communicator."""
        settings = _seconds(timeout), _is_forced(link)
        return cls._over(MpiEngine(comm, timeout), *settings)

    @classmethod
    def from_torch(
        cls,
        process_group: Any = None,
        timeout: float = _core.DEFAULT_TIMEOUT,
        *,
        link: Link = "auto",
    ) -> Group:
        """From a process group or a device mesh of one axis, by default the whole job.

        Its back end is "plait" or Gloo, which may have NCCL beside it.
        """
        settings = _seconds(timeout), _is_forced(link)
        process_group = process_group_of(process_group)
        group = cls._over(TorchEngine(process_group), *settings)
        group._process_group = process_group
        return group

    @classmethod
    def from_name(
        cls, name: str, rank: int, size: int, timeout: float = _core.DEFAULT_TIMEOUT
    ) -> Group:
        """For ranks on one host, with no engine. Give each job a name of its own."""
        if not isinstance(name, str) or "\0" in name:
            raise TypeError(f"name is {name!r}; expected text")
        place = whole_number("rank", rank), whole_number("size", size)
        return cls._adopt(_core.group_from_name(name, *place, _seconds(timeout)))

    @classmethod
    def _over(cls, engine: Any, seconds: float, is_forced: bool) -> Group:
        return cls._adopt(_core.group_from_engine(engine, seconds, is_forced))

    @classmethod
    def _adopt(cls, made: tuple[int, ...]) -> Group:
        group = object.__new__(cls)
        group._number, group.rank, group.size, group.hosts, group.host_ranks, group.cores = made
        weakref.finalize(group, _core.close_group, group._number).atexit = False
        OPEN_GROUPS[group._number] = group
        for follow in WHEN_JOINED:
            follow(group)
        return group

    def share(self, total: int, rank: int | None = None) -> slice:
        """A rank's part of `total` rows, by default this one's. The first few get one more."""
        each, extra = divmod(total, self.size)
        rank = self.rank if rank is None else whole_number("rank", rank, self.size - 1)
        return slice(rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra))

    def columns(self, total: int) -> slice:
        """This rank's part of the `total` columns of a `linear`, cut between its slices of K."""
        runs = -(-total // RUN)
        begin, end = (RUN * (rank * runs // self.size) for rank in (self.rank, self.rank + 1))
        return slice(begin, min(end, total))

    def check(self) -> None:
        """Raises if the group is broken, or if a rank of this host has died or failed."""
        _core.check_group(self._number)

    def close(self) -> None:
        """Leaves the group. It waits for nobody."""
        _core.close_group(self._number)

    def __enter__(self) -> Group:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __deepcopy__(self, memo: object) -> Group:
        return self  # a copy of a model stays in the same job

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Group cannot be pickled; save the model's state_dict")

    def __repr__(self) -> str:
        return f"Group(rank={self.rank}, size={self.size}, hosts={self.hosts})"


def place_of(group: Group, plan: Plan | None) -> tuple[int, tuple[int, ...]]:
    """As the extension takes them."""
    if not isinstance(group, Group):
        raise TypeError(f"group is {group!r}; expected a plait.Group")
    if plan is None:
        return group._number, AUTOMATIC_PLAN
    if not isinstance(plan, Plan):
        raise TypeError(f"plan is {plan!r}; expected a plait.Plan")
    knobs = zip(Plan._fields, plan, strict=True)
    return group._number, tuple(whole_number(f"plan.{name}", value) for name, value in knobs)


def agree(group: Group, name: str, *facts: object) -> None:
    """A call on the group, which raises on every rank unless all pass the same."""
    text = f"{name} on {', '.join(map(str, facts))}" if facts else name
    header = text.encode()
    if len(header) > _HEADER_BYTES:  # a checksum stands for what does not fit
        header = header[: _HEADER_BYTES - 20] + b"... (%08x)" % zlib.crc32(header)
    header = header.ljust(_HEADER_BYTES)
    own = np.frombuffer(header, np.float32)[None]
    headers = _gather_headers(own, group._number, AUTOMATIC_PLAN, -1)
    if headers.tobytes() == header * group.size:
        return
    texts = [row.tobytes().decode(errors="replace").strip() for row in headers]
    for rank, theirs in enumerate(texts):
        if theirs != texts[0]:
            raise ValueError(
                f"{name}: the ranks disagree: rank 0 calls {texts[0]}, "
                f"but rank {rank} calls {theirs}"
            )


def counted(function: Function, is_traced: Callable[[], bool] = bool) -> Function:
    """For a function that makes a call on the group among its arguments.

    If it raises before the library has counted that call, the call is skipped. Otherwise this
    rank's next call would pair up with the other ranks' present one.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        before = None if is_traced() else _core.calls_counted()
        try:
            return function(*args, **kwargs)
        except BaseException:
            if before is not None and _core.calls_counted() == before:
                _skip_call([*args, *kwargs.values()])
            raise

    return cast(Function, call)


def _skip_call(arguments: list[Any]) -> None:
    for argument in arguments:
        group = getattr(argument, "group", argument)  # a parallel layer holds its group
        if isinstance(group, Group):
            return _core.skip_call(group._number)
