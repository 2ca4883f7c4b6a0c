"""Asks a model at an OpenAI-compatible endpoint for its opinion."""

import re
from dataclasses import dataclass
from typing import Any

from crt_lightning.base.http import REFUSED, JsonClient, RequestFailed

# Room for a model that reasons first. Without a cap, one that repeats itself goes on until the request times out.
MAX_REPLY_TOKENS = 8192
# A refusal of too high a cap may mention both names, and a server that ignores the newer would then have no cap.
_ASKS_FOR_NEWER_NAME = re.compile(r"(?i)\buse\W+max_completion_tokens")


def text_of(content: str | list[dict[str, Any]] | None) -> str:
    """A message's content may come in typed parts, of which only the text counts."""
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content or [] if part["type"] == "text")


@dataclass
class ChatModel:
    """A `temperature` of None is left to the server."""

    client: JsonClient
    name: str
    max_reply_tokens: int = MAX_REPLY_TOKENS
    temperature: float | None = 0
    _cap_name: str = "max_tokens"

    def reply(self, chat: list[dict[str, str]]) -> tuple[str, int]:
        """Its text, or what came in place of a whole one, and the tokens that the server bills for the call."""
        completion = self._complete(chat)
        try:
            choice = completion["choices"][0]
            text = text_of(choice["message"]["content"])
        except (LookupError, TypeError):
            return f"not a chat completion: {completion}", 0
        if choice.get("finish_reason") == "length":  # whatever it ends in is a draft or part of a loop
            text = f"cut off by max_reply_tokens ({self.max_reply_tokens}) or by the server's own limit"
        usage = completion.get("usage")
        tokens = usage.get("total_tokens") if isinstance(usage, dict) else 0
        return text, tokens if isinstance(tokens, int) else 0

    def _complete(self, chat: list[dict[str, str]]) -> Any:
        """OpenAI's reasoning models refuse a temperature, and know the cap only by its newer name."""
        temperature, cap_name = self.temperature, self._cap_name
        body = {"model": self.name, "messages": chat} | ({} if temperature is None else {"temperature": temperature})
        try:
            return self.client.post("/chat/completions", body | {cap_name: self.max_reply_tokens})
        except RequestFailed as error:
            if error.status not in REFUSED:
                raise
            if temperature is not None and "temperature" in str(error).lower():
                self.temperature = None
            elif cap_name == "max_tokens" and _ASKS_FOR_NEWER_NAME.search(str(error)):
                self._cap_name = "max_completion_tokens"
            else:  # a server refuses a cap that its context has no room for. That context then ends a loop sooner
                return self.client.post("/chat/completions", body)
        return self._complete(chat)
