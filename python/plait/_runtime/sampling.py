"""A request's settings: the caller's, and the checkpoint's wherever the caller gives none."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from plait import _core
from plait._arguments import real_number, whole_number

USUAL_MAX_TOKENS = 1024
MOST_STOPS, MOST_STOP_LENGTH = 64, 1024

_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_FILTERS = ("top_k", "top_p", "min_p")
# transformers' settings that change what is generated and that we lack, with their neutral values.
_LACKED = {
    **dict.fromkeys(("num_beams", "typical_p", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "top_h", "dola_layers", "sequence_bias"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens"), 0),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "watermarking_config"), None),
    "exponential_decay_length_penalty": None,
}


@dataclass(frozen=True)
class Sampling:
    """As the library takes them. The defaults only read the prompt."""

    max_tokens: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    top_logprobs: int = 0
    prompt_logprobs: bool = False
    speculate: bool = False


class Defaults:
    """From generation_config.json, or else from config.json, as in transformers."""

    def __init__(self, stated: dict[str, Any], vocabulary: int, end_tokens: list[int]) -> None:
        self._stated = {name: value for name, value in stated.items() if value is not None}
        self._vocabulary, self._end_tokens = vocabulary, end_tokens

    def sampling(self, **settings: Any) -> Sampling:
        """A setting that is None counts as left out."""
        names = {each.name for each in fields(Sampling)} | {"ignore_eos"}
        if unknown := settings.keys() - names:
            raise TypeError(
                f"{min(unknown)} is no setting; expected any of {', '.join(sorted(names))}"
            )
        given = {name: value for name, value in settings.items() if value is not None}
        chosen = self._usual(samples=not given.keys().isdisjoint(_FILTERS)) | given
        numbers: dict[str, Any] = {
            name: real_number(name, chosen[name])
            for name in ("temperature", "top_p", "min_p", *_PENALTIES)
            if name in chosen
        }
        if numbers.get("repetition_penalty") == 0:
            raise ValueError("repetition_penalty is 0; expected more than 0, and 1 for none")
        top_k = max(whole_number("top_k", chosen.get("top_k", 0), 2**62, -1), 0)
        stops = _as_list("stop", chosen.get("stop", ()))
        stop_tokens = [each for each in stops if not isinstance(each, str)]
        stop_tokens += _as_list("stop_token_ids", chosen.get("stop_token_ids", ()))
        stop_tokens = [self._token("a stop token", each) for each in stop_tokens]
        return Sampling(
            max_tokens=whole_number("max_tokens", chosen["max_tokens"], 2**62),
            top_k=1 if numbers.get("top_p") == 0 else top_k,
            seed=whole_number("seed", chosen["seed"], 2**64 - 1, -(2**63)) % 2**64,
            logit_bias=self._biases(chosen.get("logit_bias", {})),
            stop=_stop_strings([each for each in stops if isinstance(each, str)]),
            stop_token_ids=(
                *stop_tokens,
                *(() if _flag(chosen, "ignore_eos") else self._end_tokens),
            ),
            top_logprobs=whole_number(
                "top_logprobs", chosen.get("top_logprobs", 0), _core.MAX_ALTERNATIVES
            ),
            prompt_logprobs=_flag(chosen, "prompt_logprobs"),
            speculate=_flag(chosen, "speculate"),
            **numbers,
        )

    def _usual(self, samples: bool) -> dict[str, Any]:
        stated = self._stated
        for name, neutral in _LACKED.items():
            if stated.get(name, neutral) not in (neutral, []):
                raise ValueError(
                    f"the checkpoint's generation settings have {name} = {stated[name]!r:.200}, "
                    "which the runtime lacks. Pass generation_config={} to plait.Model to do "
                    "without them, or use plait.torch"
                )
        samples = samples or bool(stated.get("do_sample"))
        return {name: stated[name] for name in (*_FILTERS, *_PENALTIES) if name in stated} | {
            "temperature": stated.get("temperature", 1.0) if samples else 0.0,
            "max_tokens": stated.get("max_new_tokens", USUAL_MAX_TOKENS),
            "stop": stated.get("stop_strings", ()),
            "seed": secrets.randbits(64),
            "speculate": True,
        }

    def _token(self, name: str, token: Any) -> int:
        return whole_number(name, token, self._vocabulary - 1)

    def _biases(self, biases: Any) -> dict[int, float]:
        if not isinstance(biases, Mapping):
            raise TypeError(
                f"logit_bias is {biases!r:.200}; expected a dict from tokens to numbers"
            )
        return {
            self._token("a token of logit_bias", token): real_number("a value of logit_bias", value)
            for token, value in biases.items()
        }


def _flag(settings: dict[str, Any], name: str) -> bool:
    if (value := settings.get(name, False)) not in (False, True):
        raise TypeError(f"{name} is {value!r:.200}; expected True or False")
    return bool(value)


def _as_list(name: str, value: Any) -> list[Any]:
    if isinstance(value, str) or hasattr(value, "__index__"):
        return [value]
    if not isinstance(value, list | tuple | set):
        raise TypeError(f"{name} is {value!r:.200}; expected a list")
    return list(value)


def _stop_strings(stops: list[str]) -> tuple[str, ...]:
    if len(stops) > MOST_STOPS:
        raise ValueError(f"stop has {len(stops)} strings; the limit is {MOST_STOPS}")
    for stop in stops:
        if not 0 < len(stop) <= MOST_STOP_LENGTH:
            raise ValueError(f"stop has {stop!r:.200}; expected 1 to {MOST_STOP_LENGTH} characters")
    return tuple(stops)
