"""The fields of a request to a chat endpoint: their several names, and those that a server accepts and ignores."""

from collections.abc import Mapping
from typing import Any

from crt_lightning.base.console import warn
from crt_lightning.base.http import JsonClient, RequestFailed

# OpenAI's API lacks these, and most servers say nothing about a field that they do not know.
_EXTENSIONS = ("top_k", "min_p", "repetition_penalty", "chat_template_kwargs")
_CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict", "num_predict")
# Servers' own names for what changes the decoding, beside the usual ones.
_OTHER_NAMES = {"repeat_penalty": "repetition_penalty"}
_DECODING = (
    "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "typical_p", "mirostat",
    "logit_bias", "stop", "stop_token_ids", "min_tokens", "ignore_eos",
)  # fmt: skip
_SWITCHES = ("enable_thinking", "thinking")
# By the `owned_by` in a server's list of models: its name, the fields that it ignores, and what to do instead.
_SERVERS: dict[str, tuple[str, tuple[str, ...], str]] = {
    "vllm": ("vLLM", (), ""),
    "sglang": ("SGLang", (), ""),
    "llamacpp": ("llama.cpp", ("repetition_penalty",), "Give its own repeat_penalty in --extra_body instead"),
    "library": ("Ollama", _EXTENSIONS, "Set decoding in its Modelfile, and thinking with --effort"),
}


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


def warn_of_ignored_fields(client: JsonClient, body: Mapping[str, Any]) -> None:
    """`body` is a request, in which a field that is None is not sent."""
    sent = [name for name in _EXTENSIONS if body.get(name) is not None]
    if not sent:
        return
    recorded = "The results record the settings that were sent"
    if (owner := _owner(client, body["model"])) not in _SERVERS:
        warn(f"OpenAI's API has no {' or '.join(sent)}, and a server may ignore such fields. {recorded}")
        return
    server, ignored, advice = _SERVERS[owner]
    if lost := [name for name in sent if name in ignored]:
        warn(f"{server} ignores {' and '.join(lost)}. {recorded}. {advice}")


def warn_of_ignored_switch(body: Mapping[str, Any], has_reasoned: bool) -> None:
    """The server's template cannot be seen, so only a reply to `body` shows that something overrides the switch."""
    arguments = (body.get("chat_template_kwargs") or {}).items()
    if has_reasoned and (off := [name for name, value in arguments if name in _SWITCHES and value is False]):
        warn(
            f"the model reasons although {off[0]} is false. A system prompt can cause that, as the default does by "
            "naming </think>: try another --system_prompt"
        )


def _owner(client: JsonClient, model: str) -> str:
    try:
        owners = {each["id"]: str(each["owned_by"]) for each in client.get("/models")["data"]}
    except (RequestFailed, LookupError, TypeError):
        return ""
    # A server may list the model under another name, as with a tag or as its file's path.
    return owners.get(model) or next(iter(owners.values()), "")
