"""How responses are drawn."""

from typing import Any

_FURTHER_DECODING = {
    "top_k": "top-k",
    "min_p": "min-p",
    "repetition_penalty": "repetition penalty",
    "presence_penalty": "presence penalty",
    "frequency_penalty": "frequency penalty",
}


def decoding_in_words(temperature: float | None, top_p: float | None, **others: Any) -> str:
    """An accuracy means little without it. None is left to a server, and `others` may hold further settings."""
    stated = {"temperature": temperature, "top-p": top_p} if temperature != 0 else {}
    for name, words in _FURTHER_DECODING.items():
        if name in others and (stated or "penalty" in name):
            stated[words] = others[name]
    parts = [f"the server's {name}" if value is None else f"{name} {value:g}" for name, value in stated.items()]
    *first, last = ["greedy decoding"] * (temperature == 0) + parts
    return f"{', '.join(first)} and {last}" if first else last
