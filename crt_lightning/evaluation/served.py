"""Gets one model's reply to one request, and tells a failure of that request from a failure of the server."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from crt_lightning.base.errors import CRTError
from crt_lightning.base.http import REFUSED, JsonClient, RequestFailed
from crt_lightning.evaluation.replies import failed, read_reply, refused
from crt_lightning.results.rows import Reply

Tags = tuple[str, str]
Body = dict[str, Any]

_GOES_ON = "The same command goes on from the replies so far."


@dataclass
class ServedModel:
    """Any thread may use it. `name` is what the server's replies call the model, once one has."""

    client: JsonClient
    name: str | None = None
    _cap_name: str = "max_tokens"

    def reply(self, body: Body, tags: Tags, controls: Callable[[], Sequence[Body]]) -> Reply:
        """A failure counts against this request only if it recurs just after the server has answered a control."""
        tries = self._tries(body, tags)
        if tries[-1].has_failed:
            self.first_answer(controls(), tags)
            tries.append(self._ask(body, tags))
        *lost, reply = tries
        if not lost:
            return reply
        return replace(reply, seconds=None, retried_tokens=sum(each.length for each in lost))

    def first_answer(self, bodies: Sequence[Body], tags: Tags) -> Reply:
        """To the first of these requests that gets one, or else a refusal. It raises if the last one fails."""
        for body in bodies:
            reply = self._tries(body, tags)[-1]
            if reply.is_answered or (reply.has_failed and reply.status is None):  # each silence takes a whole timeout
                break
        if reply.has_failed:
            raise CRTError(f"{reply.failure}\n{_GOES_ON}")
        return reply

    def _tries(self, body: Body, tags: Tags) -> list[Reply]:
        """The client has retried what failed by its status. This retries what failed with status 200."""
        tries = [self._ask(body, tags)]
        while tries[-1].status == 200 and len(tries) <= self.client.retries:
            tries.append(self._ask(body, tags))
        return tries

    def _ask(self, body: Body, tags: Tags) -> Reply:
        cap_name = self._cap_name
        sent = {cap_name if name == "max_tokens" else name: value for name, value in body.items() if value is not None}
        try:
            completion, seconds = self.client.timed_post("/chat/completions", sent)
        except RequestFailed as error:
            if error.status in REFUSED:
                # OpenAI's reasoning models know only the newer name, and many servers only the older.
                if cap_name == "max_tokens" and "max_completion_tokens" in str(error):
                    self._cap_name = "max_completion_tokens"
                    return self._ask(body, tags)
                return refused(str(error))
            if error.may_be_its_own_fault or error.status == 200:
                return failed(str(error), error.status)
            hint = ". The address usually ends in /v1, and MODEL is the server's name for it" * (error.status == 404)
            raise CRTError(f"{error}{hint}\n{_GOES_ON}") from error
        reply = read_reply(completion, tags)
        self.name = self.name or reply.served_by
        if reply.served_by not in (None, self.name):
            reply = failed(f"a reply from {reply.served_by}, where the others were from {self.name}")
        if reply.failure is not None:
            reply = replace(reply, failure=f"{self.client.url} gave {self.client.without_key(reply.failure):.300}")
        elif reply.refusal is not None:
            reply = replace(reply, refusal=f"{self.client.without_key(reply.refusal):.300}")
        return replace(reply, seconds=seconds)
