"""JSON over HTTP, with a time-out and bounded retries."""

import json
import os
import re
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import urllib3

from crt_lightning.base.errors import CRTError, require
from crt_lightning.base.routes import UNIX, pool_for
from crt_lightning.base.text import encodable

# Among the 500s are some servers' own codes, such as 529 for an overload and Cloudflare's 52x.
_WORTH_RETRYING = {408, 409, 425, 429, *range(500, 600)} - {501, 505}
# The server refuses this one request, most often as too long.
REFUSED = (400, 413, 422)
_LONGEST_PAUSE = 30
# Quotas are counted by the minute. With pauses this many times as long, four retries outlast one.
_SLOWDOWN_OVER_QUOTA = 8
_CONNECT_TIMEOUT = 10.0
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


class RequestFailed(CRTError):
    """`status` is None if no answer came."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def may_be_its_own_fault(self) -> bool:
        """One request can cause a timeout or a server's error, but not a wrong key or a spent quota."""
        return self.status is None or self.status == 408 or self.status >= 500


class _Retry(urllib3.Retry):
    def parse_retry_after(self, retry_after: str) -> float:
        """urllib3 takes whole seconds or a date, and raises on anything else."""
        if re.fullmatch(r"\s*\d*\.\d+\s*", retry_after):
            return min(float(retry_after), _LONGEST_PAUSE)
        try:
            return super().parse_retry_after(retry_after)
        except (urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
            return 0  # it then backs off as usual

    def get_backoff_time(self) -> float:
        is_over_quota = self.history and self.history[-1].status == 429
        return min(super().get_backoff_time() * (_SLOWDOWN_OVER_QUOTA if is_over_quota else 1), _LONGEST_PAUSE)


class _RetryUnlessSlow(_Retry):
    def increment(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(error := kwargs.get("error"), urllib3.exceptions.ReadTimeoutError):
            raise error
        return super().increment(*args, **kwargs)


class JsonClient:
    """Any thread may use it. Every call must be safe to repeat."""

    def __init__(
        self, url: str, key: str | None, timeout: float, retries: int, connections: int, retries_timeouts: bool = True
    ) -> None:
        require(url.startswith(("http://", "https://", UNIX)), f"the url {url!r} must begin with http:// or https://")
        require(
            url.startswith(UNIX) or not re.search(r"[?#]|^\w+://[^/]*@", url),
            "the url cannot hold a login or a query, since it is stored and shown. Give a key through --key_env",
        )
        require(timeout > 0, "timeout must be above 0")
        require(retries >= 0, "retries must be 0 or more")
        require(not key or (key.isascii() and key.isprintable()), "the API key holds a line break or is not ASCII")
        self.url, self.retries = url.rstrip("/"), retries
        self._key = re.compile("".join(map(_spellings, key))) if key else None
        self._pool = pool_for(
            self.url,
            maxsize=connections,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=urllib3.Timeout(connect=min(timeout, _CONNECT_TIMEOUT), read=timeout),
            retries=(_Retry if retries_timeouts else _RetryUnlessSlow)(
                retries,
                allowed_methods=None,
                status_forcelist=_WORTH_RETRYING,
                backoff_factor=1,
                retry_after_max=_LONGEST_PAUSE,
                raise_on_status=False,
            ),
        )

    def get(self, path: str) -> Any:
        return self._request("GET", path, None)[0]

    def text(self, path: str) -> str:
        """A GET whose reply need not be JSON."""
        return self._answer("GET", path, None).data.decode(errors="replace")

    def post(self, path: str, body: dict[str, Any] | None = None) -> Any:
        return self._request("POST", path, body)[0]

    def command(self, path: str, body: dict[str, Any]) -> None:
        """A POST whose reply need not be JSON."""
        self._answer("POST", path, body)

    def timed_post(self, path: str, body: dict[str, Any]) -> tuple[Any, float | None]:
        """With the seconds that it took, unless it needed several tries, whose pauses are our own."""
        began = time.perf_counter()
        reply, was_retried = self._request("POST", path, body)
        return reply, None if was_retried else time.perf_counter() - began

    def without_key(self, text: str) -> str:
        """Some servers quote the key in their errors."""
        return self._key.sub("[key]", text) if self._key else text

    def _request(self, method: str, path: str, body: dict[str, Any] | None) -> tuple[Any, bool]:
        response = self._answer(method, path, body)
        try:
            return _parsed(response.data), bool(response.retries and response.retries.history)
        except (ValueError, RecursionError) as error:
            problem = f"{self.url}{path} did not answer in JSON: {self._quoted(response)}"
            raise RequestFailed(problem, response.status) from error

    def _answer(self, method: str, path: str, body: dict[str, Any] | None) -> urllib3.BaseHTTPResponse:
        url = self.url + path
        data = None if body is None else encodable(json.dumps(body, ensure_ascii=False)).encode()
        headers = {**self._pool.headers, **({} if body is None else {"Content-Type": "application/json"})}
        try:
            response = self._pool.request(method, url, body=data, headers=headers, redirect=False)
        except urllib3.exceptions.HTTPError as error:
            cause = self.without_key(str(getattr(error, "reason", error))).rpartition("): ")[2]
            tries = f" in {self.retries + 1} tries" if isinstance(error, urllib3.exceptions.MaxRetryError) else ""
            raise RequestFailed(f"no answer from {url}{tries}: {cause}") from error
        if response.status != 200:
            raise RequestFailed(f"{url} answered {response.status}: {self._quoted(response)}", response.status)
        return response

    def _quoted(self, response: urllib3.BaseHTTPResponse) -> str:
        return self.without_key(response.data.decode(errors="replace"))[:300]


def key_from(variable: str) -> str:
    return os.environ.get(variable, "").strip()


@contextmanager
def request_threads(count: int) -> Iterator[ThreadPoolExecutor]:
    """However the block ends, requests that are under way may finish, since they are paid for. The rest are dropped."""
    threads = ThreadPoolExecutor(count)
    try:
        yield threads
    except KeyboardInterrupt:
        print("Waiting for the replies that are on their way. Ctrl-C again gives them up.", file=sys.stderr)
        raise
    finally:
        threads.shutdown(cancel_futures=True)


def _parsed(data: bytes) -> Any:
    """A reply that was cut in the middle of a character gets the replacement character there."""
    reply = json.loads(text := data.decode(errors="replace") or "null")
    return json.loads(encodable(json.dumps(reply, ensure_ascii=False))) if _ESCAPED_SURROGATE.search(text) else reply


def _spellings(character: str) -> str:
    """A pattern for it as it stands, or escaped for JSON, even several times over, a URL or HTML."""
    code = ord(character)
    escapes = rf"\\{{1,8}}u00{code:02x}|%{code:02x}|&#x0*{code:x};|&#0*{code};"
    return rf"(?:(?i:{escapes})|\\{{0,7}}{re.escape(character)})"
