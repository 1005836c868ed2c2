"""Downloads a URL that a stranger chose, without letting it reach the server's own network."""

import contextlib
import functools
import ipaddress
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import httpx

from engine.errors import InvalidRequest, TooLarge
from engine.media import limits
from engine.media.lease import Lease

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

_GLOBAL_UNICAST = ipaddress.IPv6Network("2000::/3")
_NAT64 = ipaddress.IPv6Network("64:ff9b::/96")
# Some hosts, Wikimedia among them, refuse a library's default user agent.
_HEADERS = {"User-Agent": "gemma-server/0.1 (media fetch)", "Accept": "*/*", "Accept-Encoding": "identity"}


def is_public(address: Address) -> bool:
    if isinstance(address, ipaddress.IPv6Address):
        inner = address.ipv4_mapped or address.sixtofour
        if address in _NAT64:
            inner = ipaddress.IPv4Address(address.packed[-4:])
        return is_public(inner) if inner else address in _GLOBAL_UNICAST and address.is_global
    return address.is_global and not address.is_multicast


def resolve(host: str) -> list[str]:
    return list(dict.fromkeys(str(entry[4][0]) for entry in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)))


@dataclass
class Fetcher:
    """Messages name a URL's host and no more of it, because the rest may hold a signature or a password."""

    allowed: Callable[[Address], bool] = is_public
    resolver: Callable[[str], Sequence[str]] = resolve
    seconds: float = limits.FETCH_SECONDS
    most_bytes: int = limits.FILE_BYTES

    @functools.cached_property
    def tls(self) -> ssl.SSLContext:
        return httpx.create_ssl_context()

    def fetch(self, location: str, into: IO[bytes], lease: Lease) -> str | None:
        """Returns the charset that the host stated. `seconds` is for all of a request's downloads together."""
        started = time.monotonic()
        try:
            charset = self._follow(location, into, lease, started + self.seconds - lease.fetch_seconds)
        finally:
            lease.fetch_seconds += time.monotonic() - started
        lease.check()
        return charset

    def _follow(self, location: str, into: IO[bytes], lease: Lease, deadline: float) -> str | None:
        try:
            url = httpx.URL(location)
            for _ in range(limits.REDIRECTS + 1):
                with self._get(url, lease, deadline) as response:
                    if not response.has_redirect_location:
                        self._save(response, url.host, into)
                        self._check_time(deadline)  # A body that we cut off can look as if it had ended.
                        return response.charset_encoding
                    url = url.join(response.headers["location"])
        except (httpx.InvalidURL, ValueError) as error:
            raise InvalidRequest("the URL, or one that it redirects to, is malformed. Check it.") from error
        except httpx.HTTPError as error:
            self._check_time(deadline)
            why = "it did not answer in time" if isinstance(error, httpx.TimeoutException) else str(error)[:160]
            raise InvalidRequest(f"cannot fetch from {url.host}: {why}. Check the URL, or send the data.") from error
        raise InvalidRequest(f"the URL redirects more than {limits.REDIRECTS} times. Give its final address.")

    def _check_time(self, deadline: float) -> None:
        if time.monotonic() >= deadline:
            raise InvalidRequest(f"the request's downloads took over {self.seconds:g} seconds. Send the data itself.")

    def _addresses(self, url: httpx.URL) -> Sequence[str]:
        if url.scheme not in ("http", "https") or not url.host or not 0 < (url.port or 80) < 65536:
            raise InvalidRequest("the URL, and each one that it redirects to, must be http or https and name a host.")
        try:
            addresses = self.resolver(url.raw_host.decode("ascii"))
        except OSError as error:
            raise InvalidRequest(f"cannot find the host {url.host[:255]}. Check the URL.") from error
        if not all(self.allowed(ipaddress.ip_address(address)) for address in addresses):
            raise InvalidRequest(
                f"{url.host} is not a public address. Send the data itself, or set Options.allow_private_urls to true."
            )
        return addresses

    @contextlib.contextmanager
    def _get(self, url: httpx.URL, lease: Lease, deadline: float) -> Iterator[httpx.Response]:
        """Connects to an address that was checked, so a second DNS answer cannot change where the request goes."""
        headers = _HEADERS | {"Host": url.netloc.decode("ascii")}
        failure: httpx.HTTPError = httpx.ConnectError("the host has no address")
        for address in self._addresses(url):
            self._check_time(deadline)
            lease.check()
            timeout = min(limits.FETCH_IDLE_SECONDS, max(deadline - time.monotonic(), 0.01))
            # A client of its own: a pool would share one host's TLS session with another host at that address.
            # No proxy from the environment: it would resolve the name again.
            with (
                httpx.Client(verify=self.tls, trust_env=False, timeout=timeout) as client,
                _cut_off(lease, deadline) as trace,
                contextlib.ExitStack() as stack,
            ):
                extensions = {"sni_hostname": url.raw_host.decode("ascii"), "trace": trace}
                try:
                    stream = client.stream("GET", url.copy_with(host=address), headers=headers, extensions=extensions)
                    response = stack.enter_context(stream)
                except (httpx.ConnectError, httpx.ConnectTimeout) as error:
                    failure = error
                    continue
                yield response
                return
        raise failure

    def _save(self, response: httpx.Response, host: str, into: IO[bytes]) -> None:
        if response.status_code != 200:
            raise InvalidRequest(f"{host} answered with status {response.status_code}. Check the URL.")
        # One layer of gzip grows a chunk a thousandfold at most. Other encodings have no such bound.
        if response.headers.get("content-encoding", "").lower() not in ("", "identity", "gzip"):
            raise InvalidRequest(f"{host} used a content encoding other than gzip. Send the data itself.")
        too_large = TooLarge(f"the download is over the limit of {self.most_bytes:,} bytes. Send a smaller file.")
        if int(response.headers.get("content-length", 0)) > self.most_bytes:
            raise too_large
        for chunk in response.iter_bytes():
            if into.tell() + len(chunk) > self.most_bytes:
                raise too_large
            into.write(chunk)


@contextlib.contextmanager
def _cut_off(lease: Lease, deadline: float) -> Iterator[Callable[[str, dict[str, Any]], None]]:
    """A trace hook that shuts the connection at `deadline`, or when the caller leaves.

    httpx times each read, which a slow drip never trips.
    """

    def shut(connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)

    def trace(event: str, info: dict[str, Any]) -> None:
        if event == "connection.connect_tcp.complete":
            # A duplicate, because TLS takes the original over.
            connection = stack.enter_context(info["return_value"].get_extra_info("socket").dup())
            timer = threading.Timer(deadline - time.monotonic(), shut, [connection])
            timer.daemon = True
            timer.start()
            stack.callback(timer.cancel)
            lease.on_release(functools.partial(shut, connection))

    with contextlib.ExitStack() as stack:
        yield trace
