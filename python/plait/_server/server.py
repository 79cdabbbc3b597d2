"""Listens, and ends cleanly."""

import asyncio
import signal
import socket
import sys

import uvicorn

from plait._runtime import Model
from plait._server import guards
from plait._server.app import Service, make_app
from plait._server.errors import ApiError
from plait._server.stepper import Stepper

GRACE_SECONDS = 5  # for requests to finish, after SIGTERM or Ctrl-C


def bind(host: str, port: int, may_be_public: bool) -> socket.socket:
    """Comes before the model loads, so that a bad address fails at once."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
        if not (may_be_public or guards.is_loopback(str(address[0]))):
            raise ValueError(
                f"--host is {host!r}, which other machines can reach. Give --api-key, or set "
                "PLAIT_API_KEY, or let anyone in with --allow-no-key"
            )
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen on {host} port {port}: {error}") from None
    return listener


class Server(uvicorn.Server):
    def __init__(
        self,
        model: Model,
        name: str,
        listener: socket.socket,
        key: str | None,
        most_queued: int,
        checks_origin: bool,
    ) -> None:
        self._listener, self._name = listener, name
        self._stepper = Stepper(
            model._open_engine(), most_queued, lambda: setattr(self, "should_exit", True)
        )
        app = make_app(Service(model, name, self._stepper), key, checks_origin)
        super().__init__(
            uvicorn.Config(
                app,
                lifespan="off",
                log_level="warning",
                access_log=False,
                timeout_graceful_shutdown=GRACE_SECONDS + 2,
            )
        )

    def serve_until_told(self) -> None:
        # uvicorn raises the signal again once it has stopped, but the model is yet to be closed.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(self, "should_exit", True))
        asyncio.run(self._serve_while_stepping())
        if self._stepper.failure is not None:
            raise RuntimeError(f"the model has failed: {self._stepper.failure}")

    async def _serve_while_stepping(self) -> None:
        self._stepper.start()
        try:
            await self.serve([self._listener])
        finally:
            self._stepper.stop()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        host, port = self._listener.getsockname()[:2]
        address = f"[{host}]" if ":" in host else host
        print(f"Serving {self._name} at http://{address}:{port}/v1", file=sys.stderr, flush=True)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        ending = ApiError(503, "the server is shutting down")
        asyncio.get_running_loop().call_later(GRACE_SECONDS, self._stepper.refuse_all, ending)
        await super().shutdown(sockets)
