"""Downloads an image from a host that the operator has allowed."""

import ssl
from collections.abc import Collection

import httpx
import trio

from bulkhead.messages.images import MAX_IMAGE_BYTES, BadImage

DEADLINE_S = 10.0
MAX_REDIRECTS = 5


class Fetcher:
    def __init__(self, allowed_domains: Collection[str]) -> None:
        self.deadline_s = DEADLINE_S
        self._allowed = allowed_domains
        self._tls: ssl.SSLContext | bool = httpx.create_ssl_context() if allowed_domains else True

    async def fetch(self, address: str) -> bytes:
        """Raises `BadImage`. The deadline covers the redirects and the whole body."""
        if not self._allowed:
            raise BadImage(
                "this server fetches no URL; send a data: URL, or see --allowed-media-domains"
            )
        with trio.move_on_after(self.deadline_s):
            try:
                # A client of its own, so that no cookie passes from one request to another.
                async with httpx.AsyncClient(verify=self._tls, timeout=None) as client:
                    return await self._follow(client, httpx.URL(address))
            except BadImage:
                raise
            except Exception as error:  # httpx has other errors for a bad port or proxy
                reason = str(error) or type(error).__name__
                raise BadImage(f"it cannot be fetched: {reason}") from None
        raise BadImage(f"it was not fetched within {self.deadline_s:g} s")

    async def _follow(self, client: httpx.AsyncClient, url: httpx.URL) -> bytes:
        for _ in range(1 + MAX_REDIRECTS):
            if url.scheme not in ("http", "https"):
                raise BadImage(f"only http and https are fetched, and it leads to {url.scheme}:")
            if (host := url.raw_host.decode()) not in self._allowed:
                raise BadImage(f"{url.scheme}://{host} is not among the --allowed-media-domains")
            async with client.stream("GET", url, headers={"Accept-Encoding": "identity"}) as reply:
                if reply.next_request is None:
                    return await _read(reply)
                url = reply.next_request.url
        raise BadImage(f"its URL redirects more than {MAX_REDIRECTS} times")


async def _read(reply: httpx.Response) -> bytes:
    if reply.status_code != httpx.codes.OK:
        raise BadImage(f"its server answered with the status {reply.status_code}")
    announced, data = int(reply.headers.get("Content-Length", 0)), bytearray()
    async for chunk in reply.aiter_raw():  # not decompressed, so the limit is on the real size
        data += chunk
        if max(announced, len(data)) > MAX_IMAGE_BYTES:
            raise BadImage(f"it has more than {MAX_IMAGE_BYTES} bytes")
    return bytes(data)
