"""How a request reaches its server: directly, through the user's proxy, or through a Unix socket."""

import socket
from ipaddress import ip_address
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3.connection import HTTPConnection

from crt_lightning.base.errors import CRTError

UNIX = "unix://"  # followed by a socket's path


def pool_for(url: str, **settings: Any) -> urllib3.PoolManager:
    """Only https:// goes through a proxy. An http:// server is on the user's own network, out of a proxy's reach."""
    if url.startswith(UNIX):
        return _UnixSocketPool(url, **settings)
    address, proxy = urlsplit(url), getproxies().get("https")
    if not proxy or address.scheme != "https" or is_loopback(url) or proxy_bypass(address.netloc):
        return urllib3.PoolManager(**settings)
    try:
        parts = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
        login = urllib3.make_headers(proxy_basic_auth=parts.auth and unquote(parts.auth))
        return urllib3.ProxyManager(parts._replace(auth=None).url, proxy_headers=login, **settings)
    except ValueError:  # its text may hold the proxy's password
        raise CRTError(
            f"HTTPS_PROXY must be like http://HOST:PORT. To reach {address.hostname} directly, add it to NO_PROXY"
        ) from None


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class _UnixSocketPool(urllib3.PoolManager):
    """A request's url is the socket's, followed by the path to ask for."""

    def __init__(self, url: str, **settings: Any) -> None:
        super().__init__(**settings)
        self._url = url

        class Connection(HTTPConnection):
            def connect(self) -> None:
                self.sock = socket.socket(socket.AF_UNIX)
                self.sock.settimeout(self.timeout)
                self.sock.connect(url.removeprefix(UNIX))

        class Pool(urllib3.HTTPConnectionPool):
            ConnectionCls = Connection

        self.pool_classes_by_scheme = {"http": Pool}

    def urlopen(self, method: str, url: str, *args: Any, **kwargs: Any) -> urllib3.BaseHTTPResponse:
        return super().urlopen(method, f"http://localhost{url.removeprefix(self._url)}", *args, **kwargs)
