"""Asks a model at an OpenAI-compatible endpoint for its opinion."""

from dataclasses import dataclass
from typing import Any

from crt_lightning.base.http import REFUSED, JsonClient, RequestFailed


@dataclass
class ChatModel:
    client: JsonClient
    name: str
    takes_temperature: bool = True

    def reply(self, chat: list[dict[str, str]]) -> tuple[str, int]:
        """Its text, and the tokens that the server bills for the call."""
        completion = self._complete(chat)
        try:
            text = str(completion["choices"][0]["message"]["content"])
        except (LookupError, TypeError):
            return f"not a chat completion: {completion}", 0
        usage = completion.get("usage")
        tokens = usage.get("total_tokens") if isinstance(usage, dict) else 0
        return text, tokens if isinstance(tokens, int) else 0

    def _complete(self, chat: list[dict[str, str]]) -> Any:
        """Greedily, unless the model refuses to have its temperature set, as OpenAI's reasoning models do."""
        body = {"model": self.name, "messages": chat}
        if self.takes_temperature:
            try:
                return self.client.post("/chat/completions", body | {"temperature": 0})
            except RequestFailed as error:
                if error.status not in REFUSED or "temperature" not in str(error).lower():
                    raise
                self.takes_temperature = False
        return self.client.post("/chat/completions", body)
