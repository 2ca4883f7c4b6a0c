"""A chat endpoint that adds one, and the questions for it."""

from contextlib import contextmanager

import toys


def reply(text, tokens=10):
    choice = {"message": {"content": text}, "finish_reason": "stop"}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": tokens}}


def number(request):
    return int(request.body["messages"][-1]["content"])


def right(request):
    return reply(f"\\boxed{{{number(request) + 1}}}")


def questions(path, count=6):
    return toys.write_rows(path, [{"question": str(n), "answer": str(n + 1)} for n in range(count)])


@contextmanager
def endpoint(answer=right):
    """The arguments of `evaluate` that ask it."""
    with toys.http_server(answer) as url:
        yield {"url": f"{url}/v1", "samples": 1, "concurrency": 1, "user_prompt": "{question}", "retries": 0}
