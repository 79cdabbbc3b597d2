"""The routes."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable
from pathlib import PurePath
from typing import Any

import prometheus_client
from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import Response, StreamingResponse
from starlette.exceptions import HTTPException

from plait._runtime import Model
from plait._server import endpoints, guards, wire
from plait._server.choices import Choice
from plait._server.errors import ApiError
from plait._server.fields import ChatFields, CompletionFields, Fields, parse
from plait._server.fingerprint import fingerprint_of
from plait._server.metrics import Metrics
from plait._server.stepper import Job, Stepper

# For each kind of request, the prefix of its id, and its `object` when whole and when streamed.
_KINDS = {
    CompletionFields: ("cmpl", "text_completion", "text_completion"),
    ChatFields: ("chatcmpl", "chat.completion", "chat.completion.chunk"),
}
_HUNG_UP = 499  # no client ever sees it


class Service:
    def __init__(self, model: Model, name: str, stepper: Stepper) -> None:
        self._model, self._name, self._stepper = model, name, stepper
        self._fingerprint, self._created = fingerprint_of(model), int(time.time())
        self.metrics = Metrics(model.info)
        self._watchers: set[asyncio.Task[None]] = set()

    async def health(self) -> Response:
        self._stepper.require_room(0)
        return wire.json_response({"status": "ok"})

    async def report_metrics(self) -> Response:
        return Response(
            prometheus_client.generate_latest(self.metrics.registry),
            media_type=prometheus_client.CONTENT_TYPE_LATEST,
        )

    async def list_models(self) -> Response:
        return wire.json_response({"object": "list", "data": [self._describe(self._name)]})

    async def get_model(self, name: str) -> Response:
        return wire.json_response(self._describe(name))

    async def complete_text(self, request: Request) -> Response:
        return await self._complete(request, CompletionFields, endpoints.text_choices)

    async def complete_chat(self, request: Request) -> Response:
        return await self._complete(request, ChatFields, endpoints.chat_choices)

    def _describe(self, name: str) -> dict[str, Any]:
        if PurePath(name).name != PurePath(self._name).name:
            raise ApiError(
                404,
                f"model is {name!r:.200}, but this server has only {self._name!r}",
                "model",
                "model_not_found",
            )
        facts = {
            "created": self._created,
            "owned_by": "plait",
            "max_model_len": self._model.context,
        }
        return {"id": self._name, "object": "model", **facts}

    async def _complete(
        self,
        request: Request,
        kind: type[Fields],
        make_choices: Callable[[Model, Fields], list[Choice]],
    ) -> Response:
        start = time.monotonic()
        self._stepper.require_room(1)
        fields = parse(kind, await guards.read_object(request))
        self._describe(fields.model or self._name)
        try:
            choices = await asyncio.to_thread(make_choices, self._model, fields)
            job = self._stepper.submit([each.generation for each in choices])
        except (ValueError, TypeError) as error:
            code = "context_length_exceeded" if "the model's context is" in str(error) else None
            raise ApiError(400, str(error), code=code) from None
        except RuntimeError as error:  # a rank has gone, which the next step finds too
            raise ApiError(500, str(error)) from None
        watcher = asyncio.create_task(self._see_out(request, job, fields.n, start))
        self._watchers.add(watcher)  # the loop would not keep it alive
        watcher.add_done_callback(self._watchers.discard)

        prefix, whole, chunk = _KINDS[kind]
        head = {
            "id": f"{prefix}-{secrets.token_hex(12)}",
            "object": chunk if fields.stream else whole,
            "created": int(time.time()),
            "model": self._name,
            "system_fingerprint": self._fingerprint,
        }
        if fields.stream:
            events = self._events(job, choices, head, fields, start)
            return StreamingResponse(
                events, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream"
            )
        async for _ in self._updates(job, start):
            pass
        # A long echo takes a while to spell out.
        return await asyncio.to_thread(
            lambda: wire.json_response(
                head
                | {
                    "choices": [each.take(False) for each in choices],
                    "usage": _usage(job, fields.n),
                }
            )
        )

    async def _updates(self, job: Job, start: float) -> AsyncIterator[None]:
        has_token = False
        async for _ in job.updates():
            if not has_token and (has_token := any(each.tokens for each in job.generations)):
                self.metrics.first_token.observe(time.monotonic() - start)
            yield

    async def _events(
        self, job: Job, choices: list[Choice], head: dict[str, Any], fields: Fields, start: float
    ) -> AsyncIterator[bytes]:
        try:
            async for _ in self._updates(job, start):
                news = (each.take(True) for each in choices)
                if events := b"".join(
                    wire.event_of(head | {"choices": [new]}) for new in news if new
                ):
                    yield events
            if fields.stream_options.include_usage:
                yield wire.event_of(head | {"choices": [], "usage": _usage(job, fields.n)})
        except ApiError as error:
            yield wire.event_of(error.body())
        yield wire.LAST_EVENT

    async def _see_out(
        self, request: Request, job: Job, choices_for_each: int, start: float
    ) -> None:
        """The server reports a disconnection when the client hangs up, or the response is over."""
        try:
            while (await request.receive())["type"] != "http.disconnect":
                pass
        finally:
            is_finished = all(each.finish_reason for each in job.generations)
            job.close(ApiError(_HUNG_UP, "the client has hung up"))
            usage = _usage(job, choices_for_each)
            self.metrics.requests.labels("finished" if is_finished else "cancelled").inc()
            self.metrics.prompt_tokens.inc(usage["prompt_tokens"])
            self.metrics.cached_tokens.inc(usage["prompt_tokens_details"]["cached_tokens"])
            self.metrics.completion_tokens.inc(usage["completion_tokens"])
            self.metrics.duration.observe(time.monotonic() - start)


def _usage(job: Job, choices_for_each: int) -> dict[str, Any]:
    """A prompt counts once, however many choices it has."""
    firsts = job.generations[::choices_for_each]
    given, made = (
        sum(len(each.prompt) for each in firsts),
        sum(len(each.tokens) for each in job.generations),
    )
    return {
        "prompt_tokens": given,
        "completion_tokens": made,
        "total_tokens": given + made,
        "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in firsts)},
    }


def make_app(service: Service, key: str | None, is_local: bool) -> FastAPI:
    async def require_access(request: Request) -> None:
        guards.require_access(request, key, is_local)

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(
                error.status_code, f"{error.detail}: {request.method} {request.scope['path']:.200}"
            )
        assert isinstance(error, ApiError)
        if error.status != _HUNG_UP:
            service.metrics.requests.labels("refused").inc()
        return error.response()

    routes = APIRouter(dependencies=[Depends(require_access)])
    routes.add_api_route("/metrics", service.report_metrics)
    routes.add_api_route("/v1/models", service.list_models)
    routes.add_api_route("/v1/models/{name:path}", service.get_model)
    routes.add_api_route("/v1/completions", service.complete_text, methods=["POST"])
    routes.add_api_route("/v1/chat/completions", service.complete_chat, methods=["POST"])
    app = FastAPI(openapi_url=None, exception_handlers={ApiError: refuse, HTTPException: refuse})
    app.add_api_route("/health", service.health)
    app.include_router(routes)
    return app
