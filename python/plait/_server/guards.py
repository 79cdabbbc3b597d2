"""Who may call the server, and how much they may send."""

import asyncio
import hmac
import ipaddress
import json
from typing import Any
from urllib.parse import urlsplit

from fastapi import Request
from starlette.requests import ClientDisconnect

from plait._server.errors import ApiError

MOST_BODY_BYTES = 16 << 20
MOST_DEPTH = 64
UPLOAD_SECONDS = 60


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _names_loopback(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        return False


def require_access(request: Request, key: str | None, is_local: bool) -> None:
    headers = request.headers
    if key is not None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(
            given.strip().encode("latin-1"), key.encode()
        ):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")
    elif is_local:
        # A page in the user's browser can reach loopback too, but these headers give it away.
        for name, prefix in (("host", "//"), ("origin", "")):
            if name in headers and not _names_loopback(prefix + headers[name]):
                raise ApiError(
                    403,
                    f"the {name} header is {headers[name]!r:.100}; "
                    "without --api-key, only localhost is served",
                )


async def read_object(request: Request) -> dict[str, Any]:
    try:
        body = await asyncio.wait_for(_read_bytes(request), UPLOAD_SECONDS)
    except (asyncio.TimeoutError, ClientDisconnect):
        raise ApiError(408, f"the body did not arrive within {UPLOAD_SECONDS} seconds") from None
    too_deep = ApiError(400, f"the body is nested more than {MOST_DEPTH} deep")
    try:
        value = json.loads(body)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(400, f"the body is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise ApiError(400, f"the body is a {type(value).__name__}; expected a JSON object")
    level: list[Any] = [value]
    for _ in range(MOST_DEPTH):
        items = (
            item for each in level for item in (each.values() if isinstance(each, dict) else each)
        )
        level = [item for item in items if isinstance(item, dict | list)]
    if level:
        raise too_deep
    return value


async def _read_bytes(request: Request) -> bytearray:
    too_large = ApiError(413, f"the body has more than {MOST_BODY_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MOST_BODY_BYTES:
            raise too_large
    return body
