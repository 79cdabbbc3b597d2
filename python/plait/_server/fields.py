"""The fields of a request. One that is not here is refused, as it might have changed the answer."""

from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from plait._server.errors import ApiError

MOST_CHOICES = 128  # of one request: `n` times its prompts
MOST_ALTERNATIVES = 20

# These say who is asking or how to bill them.
_WITHOUT_EFFECT = (
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
)
# What we lack, with the values that ask for nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "suffix": ("",),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "functions": ([],),
    "function_call": ("none",),
}
_SAMPLING = {
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "speculate",
}
_SAMPLING |= {"presence_penalty", "frequency_penalty", "repetition_penalty"}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: bool = False


class CommonFields(_Strict):
    model: str | None = None
    max_tokens: int | None = Field(None, ge=0)
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: dict[str, float] = Field({}, max_length=4096)
    stop: Any = None
    # vLLM's additions, and ours.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    stop_token_ids: list[int] | None = Field(None, max_length=4096, fail_fast=True)
    ignore_eos: bool | None = None
    speculate: bool | None = None

    def settings(self, choice: int) -> dict[str, Any]:
        """As `Model.generate` takes them. The first choice has the very seed that was given."""
        if bad := [key for key in self.logit_bias if not (key.isdecimal() and len(key) < 10)]:
            raise ValueError(f"logit_bias has the key {bad[0]!r:.100}; expected token ids")
        return self.model_dump(include=_SAMPLING) | {
            "seed": None if self.seed is None else (self.seed + choice) % 2**64,
            "logit_bias": {int(token): value for token, value in self.logit_bias.items()},
        }


class CompletionFields(CommonFields):
    prompt: Any
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MOST_ALTERNATIVES)


class ChatFields(CommonFields):
    messages: list[Any] = Field(max_length=1 << 14)
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_ALTERNATIVES)
    tools: list[dict[str, Any]] = Field([], max_length=1024, fail_fast=True)
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}


Fields = TypeVar("Fields", bound=CommonFields)


def parse(kind: type[Fields], body: dict[str, Any]) -> Fields:
    given = {
        name: value
        for name, value in body.items()
        if value is not None and name not in _WITHOUT_EFFECT and value not in _NEUTRAL.get(name, ())
    }
    if lacked := next((name for name in given if name not in kind.model_fields), None):
        raise ApiError(
            400,
            f"{lacked:.100} is not supported by this server",
            lacked[:100],
            "unsupported_parameter",
        )
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors(include_url=False)[0]
    name = ".".join(map(str, first["loc"]))[:100]
    found = "missing" if first["type"] == "missing" else f"{first['input']!r:.200}: {first['msg']}"
    raise ApiError(400, f"{name} is {found}", name)
