"""The names under which a request to a chat endpoint may give its cap and its decoding."""

from collections.abc import Mapping
from typing import Any

_CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict", "num_predict")
# Servers' own names for what changes the decoding, beside the usual ones.
_OTHER_NAMES = {"repeat_penalty": "repetition_penalty"}
_DECODING = (
    "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "typical_p", "mirostat",
    "logit_bias", "stop", "stop_token_ids", "min_tokens", "ignore_eos",
)  # fmt: skip


def as_sent(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A benchmark's stored settings, with the cap and the decoding that its further fields gave."""
    fields = {_OTHER_NAMES.get(name, name): value for name, value in settings.get("request", {}).items()}
    caps = (each.get(name) for each in (settings, fields) for name in _CAPS)
    cap = min((each for each in caps if isinstance(each, int) and each > 0), default=None)
    return {**settings, "max_tokens": cap} | {name: fields[name] for name in _DECODING if fields.get(name) is not None}


def with_cap_of_at_most(most: int, body: Mapping[str, Any]) -> dict[str, Any]:
    """Under the names that the request uses for its cap."""
    caps = {name: body[name] for name in _CAPS if isinstance(body.get(name), int)} or {"max_tokens": most}
    return {**body} | {name: min(cap, most) if cap > 0 else most for name, cap in caps.items()}
