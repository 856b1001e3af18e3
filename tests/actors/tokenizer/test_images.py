"""Fetching images, the decoders' processes, and the life of the files."""

import os
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest
import trio

from bulkhead.actors.tokenizer.images import decoders, fetch, store
from bulkhead.actors.tokenizer.work import Refusal
from bulkhead.messages.images import BadImage, Decode, DecodedImage, ImageSource
from bulkhead.testing import make_config
from tests.media_server import media_server


@pytest.fixture
def media():
    with media_server(cat=b"a cat") as server:
        yield server


def fetcher(*domains, deadline_s=120):
    made = fetch.Fetcher(domains)
    made.deadline_s = deadline_s
    return made


async def test_an_allowed_host_is_fetched_through_a_redirect(media):
    assert await fetcher("127.0.0.1").fetch(f"{media.url}/to//cat") == b"a cat"


@pytest.mark.parametrize(
    ("path", "problem", "requests"),
    [
        ("to/http://localhost:PORT/cat", "http://localhost is not among", 1),
        ("to/ftp://127.0.0.1:PORT/cat", "only http and https.*leads to ftp:", 1),
        ("loop", "redirects more than 5 times", 6),
        ("missing", "status 404", 1),
        ("endless", "more than 100000 bytes", 1),
    ],
)
async def test_a_fetch_is_bounded(media, monkeypatch, path, problem, requests):
    monkeypatch.setattr(fetch, "MAX_IMAGE_BYTES", 100_000)
    url = f"{media.url}/{path}".replace("PORT", str(media.server_port))
    with pytest.raises(BadImage, match=problem):
        await fetcher("127.0.0.1").fetch(url)
    assert len(media.asked) == requests


async def test_a_silent_host_meets_the_deadline(media):
    with pytest.raises(BadImage, match="not fetched within"):
        await fetcher("127.0.0.1", deadline_s=0.05).fetch(f"{media.url}/silent")


@pytest.mark.parametrize("allowed", [(), ("localhost",)])
async def test_no_other_host_is_asked(media, allowed):
    for url in f"{media.url}/cat", media.url.replace("//", "//localhost@"):
        with pytest.raises(BadImage, match="--allowed-media-domains"):
            await fetcher(*allowed).fetch(url)
    assert media.asked == []


async def test_a_proxy_that_httpx_cannot_use_fails_only_the_image(media, monkeypatch):
    monkeypatch.setenv("all_proxy", media.url.replace("http", "socks5"))
    monkeypatch.setitem(sys.modules, "socksio", None)
    with pytest.raises(BadImage, match="cannot be fetched: Using SOCKS"):
        await fetcher("127.0.0.1").fetch(f"{media.url}/cat")


FAKE_DECODER = """
import os, sys, time
print('""', flush=True)
sys.stdin.buffer.read(int.from_bytes(sys.stdin.buffer.read(8)))
while message := sys.stdin.buffer.read(int.from_bytes(sys.stdin.buffer.read(8))):
    if b"crash" in message:
        os._exit(1)
    if b"hang" in message:
        sys.stdin.read()
    print(f'["DecodedImage", "{os.getpid()}", "", "", "", 0, 1, 0]', flush=True)
"""


async def test_a_decoder_that_crashes_or_hangs_costs_one_image(nursery, monkeypatch):
    monkeypatch.setattr(decoders, "COMMAND", (sys.executable, "-S", "-c", FAKE_DECODER))
    pool = decoders.Decoders(make_config(), nursery)
    pids = [(await pool.decode(Decode("", b"fine"))).path for _ in range(2)]
    for data, problem, deadline_s in (b"crash", "crashed", 60), (b"hang", "did not finish", 0.05):
        with monkeypatch.context() as patch, pytest.raises(BadImage, match=problem):
            patch.setattr(decoders, "DECODE_DEADLINE_S", deadline_s)
            await pool.decode(Decode("", data))
        pids.append((await pool.decode(Decode("", b"fine"))).path)
    assert pids[0] == pids[1] and len(set(pids)) == 3
    assert not any(os.access(f"/proc/{pid}", os.F_OK) for pid in pids[:3])

    os.kill(idle := int(pids[-1]), signal.SIGKILL)
    await trio.to_thread.run_sync(os.waitid, os.P_PID, idle, os.WEXITED | os.WNOWAIT)
    assert (await pool.decode(Decode("", b"fine"))).path not in pids


async def test_images_are_refused_as_the_servers_fault_if_no_decoder_starts(nursery, monkeypatch):
    monkeypatch.setattr(decoders, "COMMAND", (sys.executable, "-S", "-c", ""))
    with pytest.raises(BadImage, match="no decoder could be started") as refusal:
        await decoders.Decoders(make_config(), nursery).decode(Decode("", b"fine"))
    assert refusal.value.transient


class Writer:
    """Stands for the decoders. Each image takes ten tokens."""

    def __init__(self):
        self.decoded = []

    async def decode(self, request):
        await trio.lowlevel.checkpoint()
        if request.url == "bad":
            raise BadImage("it is bad")
        self.decoded.append(request.url)
        os.close(os.open(request.path, os.O_CREAT))
        return DecodedImage(request.path, b"", "", "", 0, 10, 0)


def sources(*names):
    return [ImageSource(name, name) for name in names]


def stored(folder):
    return "".join(sorted(path.name for path in Path(folder).iterdir()))


async def test_files_outlive_their_requests_as_a_cache(
    tmp_path, nursery, autojump_clock, monkeypatch
):
    monkeypatch.setattr(store, "CACHE_BYTES", store.LEAST_CHARGED_BYTES)
    (tmp_path / "z").touch()  # an earlier tokenizer's
    images = store.ImageStore(tmp_path, writer := Writer(), None)
    nursery.start_soon(images.keep_evicting)
    await images.load(sources(*"abc"), None)
    await trio.sleep(100)
    assert stored(tmp_path) == "abcz", "nothing is known to be unused"

    images.keep("acz")
    images.keep("az")
    images.reserve(sources("d"))
    await images.load(sources("d"), None)
    await trio.sleep(store.GRACE_S - 1)
    assert stored(tmp_path) == "abcdz", "steps of the ended requests may be in flight"
    await trio.sleep(100)
    assert stored(tmp_path) == "acdz"

    await images.load(sources(*"abc"), None)
    assert sorted(writer.decoded) == list("abbcd")


async def test_decoding_stops_at_a_bad_image_and_at_the_contexts_end(tmp_path):
    images, many = store.ImageStore(tmp_path, writer := Writer(), None), list("abcdefghijklmnop")
    with pytest.raises(Refusal, match="Could not process image 2: it is bad"):
        await images.load(sources("a", "bad", *many), None)
    with pytest.raises(Refusal) as refusal:
        await images.load(sources(*many), 25)
    assert refusal.value.answer(0).at_least_tokens > 25 and "p" not in writer.decoded


async def test_waiting_images_leave_half_of_the_disks_room(tmp_path, monkeypatch):
    def usage(folder):
        return mock.Mock(free=(6 - len(stored(folder))) * store.LEAST_CHARGED_BYTES)

    monkeypatch.setattr(store, "CACHE_BYTES", 0)
    monkeypatch.setattr(store.shutil, "disk_usage", usage)
    images = store.ImageStore(tmp_path, Writer(), None)
    for name in "abcda":
        await images.load(sources(name), None)
    with pytest.raises(Refusal, match="too many images") as refusal:
        await images.load(sources("e"), None)
    assert refusal.value.answer(0).transient


async def test_a_batch_of_images_lets_another_calls_pass(tmp_path, nursery, autojump_clock):
    class Slow(Writer):
        only_decoder = trio.StrictFIFOLock()

        async def decode(self, request):
            async with self.only_decoder:
                await trio.sleep(1)
                return await super().decode(request)

    images = store.ImageStore(tmp_path, writer := Slow(), None)
    for number in range(50):
        nursery.start_soon(images.load, sources(str(number)), None, 1)
    await trio.sleep(0.5)
    await images.load(sources("other"), None, 2)
    assert writer.decoded.index("other") == store.PARALLEL_IMAGES
