"""Warns of fields that a chat endpoint accepts and ignores, since the results record them as applied."""

from collections.abc import Mapping
from typing import Any

from crt_lightning.base.console import warn
from crt_lightning.base.http import JsonClient, RequestFailed

# OpenAI's API lacks these, and most servers say nothing about a field that they do not know.
_EXTENSIONS = ("top_k", "min_p", "repetition_penalty", "chat_template_kwargs")
_SWITCHES = ("enable_thinking", "thinking")
# By the `owned_by` in a server's list of models: its name, the fields that it ignores, and what to do instead.
_SERVERS: dict[str, tuple[str, tuple[str, ...], str]] = {
    "vllm": ("vLLM", (), ""),
    "sglang": ("SGLang", (), ""),
    "llamacpp": ("llama.cpp", ("repetition_penalty",), "Give its own repeat_penalty in --extra_body instead"),
    "library": ("Ollama", _EXTENSIONS, "Set decoding in its Modelfile, and thinking with --effort"),
}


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
