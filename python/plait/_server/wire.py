"""JSON and server-sent events, as bytes."""

import json
from typing import Any

from fastapi.responses import Response


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(body), status, headers, "application/json")


def event_of(body: Any) -> bytes:
    """JSON escapes every line break, so no text can end the event or start another."""
    return f"data: {json.dumps(body, separators=(',', ':'))}\n\n".encode()


LAST_EVENT = b"data: [DONE]\n\n"
