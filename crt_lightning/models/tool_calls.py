"""Puts a chat's earlier tool calls, and their results, into a form that the model's template shows."""

import json
from dataclasses import dataclass, replace
from typing import Any

from crt_lightning.core.calls import CALL_TAGS
from crt_lightning.models.template import ANSWER, ASKED, Template

_Turn = dict[str, Any]

ARGUMENT = "zq-argument"
_ID = "zq0000000"  # Mistral's templates want nine letters or digits
CALL: dict[str, Any] = {"id": _ID, "type": "function", "function": {"name": "lookup", "arguments": {"of": ARGUMENT}}}
CALLED: list[_Turn] = [
    ASKED,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": _ID, "content": ANSWER},
]
_PARAMETERS = {"type": "object", "properties": {"of": {"type": "string", "description": "What."}}, "required": ["of"]}
# A model may keep a separate template for chats that have tools.
TOOLS = [{"type": "function", "function": {"name": "lookup", "description": "Looks up.", "parameters": _PARAMETERS}}]


@dataclass(frozen=True)
class ToolForm:
    """The default changes nothing. With `calls_between`, each call is written into its turn's text between these."""

    arguments_as_text: bool = False
    empty_content_as_null: bool = False
    calls_between: tuple[str, str] | None = None
    results_from_user: bool = False

    @classmethod
    def of(cls, template: Template) -> "ToolForm":
        """The first form whose call the template shows. One that refuses every form is left to refuse such rows."""
        forms = [cls(as_text, as_null) for as_null in (False, True) for as_text in (False, True)]
        prompts = [template.prompt(form.applied_to(CALLED), tools=TOOLS) for form in forms]
        if not any(prompts):
            return cls()
        # A template that expects text prints an object as Python does, which is not JSON.
        as_python = str({"of": ARGUMENT})
        shown = (form for form, text in zip(forms, prompts, strict=True) if ARGUMENT in text and as_python not in text)
        opening, closing = CALL_TAGS
        between = (f"{opening}\n", f"\n{closing}") if opening in template.text else ("", "")
        # One that reads `arguments` may print only those of the tools that it knows.
        form = next(shown, cls() if "arguments" in template.names else cls(calls_between=between))
        return replace(form, results_from_user=ANSWER not in template.prompt(form.applied_to(CALLED), tools=TOOLS))

    @property
    def rewrites_turns(self) -> bool:
        """Whether the prompt shows what the template alone, as a server runs it, would leave out."""
        return self.calls_between is not None or self.results_from_user

    def prelude(self) -> str:
        """Jinja that does what `rewrites_turns` says, to put before the template of a model that is to be served."""
        opening, closing = map(json.dumps, self.calls_between or ("", ""))
        calls = (
            "{% if turn.tool_calls %}{% set crt.parts = [turn.content] if turn.content else [] %}"
            "{% for call in turn.tool_calls %}"
            "{% set written = {'name': call.function.name, 'arguments': call.function.arguments} | tojson %}"
            f"{{% set crt.parts = crt.parts + [{opening} ~ written ~ {closing}] %}}{{% endfor %}}"
            "{% set crt.turn = dict(turn, content=crt.parts | join('\\n')) %}{% endif %}"
        )
        results = (
            "{% if turn.role == 'tool' %}{% set crt.turn = {'role': 'user', 'content': turn.content} %}{% endif %}"
        )
        return (
            "{% set crt = namespace(turns=[]) %}{% for turn in messages %}{% set crt.turn = turn %}"
            + calls * bool(self.calls_between)
            + results * self.results_from_user
            + "{% set crt.turns = crt.turns + [crt.turn] %}{% endfor %}{% set messages = crt.turns %}\n"
        )

    def applied_to(self, chat: list[_Turn]) -> list[_Turn]:
        return [self._turn(turn) for turn in chat]

    def _turn(self, turn: _Turn) -> _Turn:
        if turn["role"] == "tool" and self.results_from_user:
            return {"role": "user", "content": turn["content"]}
        if not (calls := turn.get("tool_calls")):
            return turn
        if self.calls_between:
            opening, closing = self.calls_between
            texts = (opening + json.dumps(call["function"], ensure_ascii=False) + closing for call in calls)
            rest = {name: value for name, value in turn.items() if name != "tool_calls"}
            return rest | {"content": "\n".join(filter(None, [turn["content"], *texts]))}
        if self.empty_content_as_null:
            turn = turn | {"content": turn["content"] or None}
        return with_arguments_as_text(turn) if self.arguments_as_text else turn


def uses_tools(chat: list[_Turn]) -> bool:
    return any(turn.get("tool_calls") or turn["role"] == "tool" for turn in chat)


def with_arguments_as_text(turn: _Turn) -> _Turn:
    """OpenAI's API takes a call's arguments as JSON text, and most chat templates take them as an object."""

    def call(each: dict[str, Any]) -> dict[str, Any]:
        arguments = each.get("function", {}).get("arguments", "")
        if isinstance(arguments, str):
            return each
        return each | {"function": each["function"] | {"arguments": json.dumps(arguments, ensure_ascii=False)}}

    return turn | ({"tool_calls": [*map(call, turn["tool_calls"])]} if turn.get("tool_calls") else {})
