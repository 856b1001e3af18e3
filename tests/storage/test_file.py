import errno
import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from bulkhead.storage import StorageFull
from bulkhead.storage.file import backend as file_backend
from bulkhead.storage.file.folder import Folder
from tests.storage.stores import SIZE, bytes_in, chain, files, held, store

WRITER = """
import os, sys
from tests.storage.stores import chain, store
os.rename = lambda *_: (print(flush=True), sys.stdin.read())
store("file", sys.argv[1]).put(chain("unfinished", 1))
"""


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "pages"


def path_of(folder, key):
    return Path(Folder(str(folder)).page_path(key))


def test_pages_are_sharded_and_private_whatever_the_umask(folder):
    umask = os.umask(0)
    try:
        store("file", folder).put(chain("secret", 4))
    finally:
        os.umask(umask)
    assert len({path.parent for path in folder.glob("*/*.page")}) == 4
    assert {path.stat().st_mode & 0o777 for path in [folder, *folder.rglob("*")]} == {0o600, 0o700}


def test_the_cap_counts_a_page_that_is_being_written_and_a_killed_writers_is_swept(folder):
    command = [sys.executable, "-c", WRITER, str(folder)]
    root = Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as it:
        it.stdout.readline()
        assert store("file", folder).put(chain("mine", 8)) == 7
        assert len(list(folder.glob("*.partial"))) == 1
        it.kill()
    assert store("file", folder).put(chain("again", 8)) == 8
    assert not list(folder.glob("*.partial"))


def test_the_cap_holds_at_every_write_of_several_servers(folder, monkeypatch):
    sizes, rename = [], os.rename
    one_at_a_time = threading.Lock()

    def measured_rename(partial, path):
        with one_at_a_time:
            with file_backend.locked_ledger(Folder(str(folder))):
                sizes.append(bytes_in(folder))
            rename(partial, path)

    def serve(name):
        backend = store("file", folder)
        for number in range(10):
            backend.put(chain((name, number), 2))

    monkeypatch.setattr(os, "rename", measured_rename)
    threads = [threading.Thread(target=serve, args=[name]) for name in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert 8 * SIZE <= max(sizes) <= 8 * SIZE + 100


def test_a_file_size_limit_leaves_no_partial_file_and_costs_no_room(folder):
    backend, limits = store("file", folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (SIZE // 2, limits[1]))
    try:
        with pytest.raises(StorageFull):
            backend.put(chain("too large", 1))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [path.name for path in files(folder)] == ["bulkhead.ledger"]
    assert backend.put(chain("later", 8)) == 8


@pytest.mark.parametrize("call", ["pwrite", "ftruncate", "dup", "rename"])
def test_a_full_disk_at_any_step_leaves_no_partial_file(folder, monkeypatch, call):
    def no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    backend = store("file", folder)
    with monkeypatch.context() as patch, pytest.raises(StorageFull, match="No space"):
        patch.setattr(os, call, no_space)
        backend.put(chain("lost", 1))
    assert [path.name for path in files(folder)] == ["bulkhead.ledger"]
    assert backend.put(chain("later", 8)) == 8


def test_a_link_or_a_fifo_in_a_pages_place_is_an_empty_value(folder, tmp_path):
    backend, sealed = store("file", folder), chain("replaced", 3)
    backend.put(sealed)
    link, fifo, directory = (path_of(folder, key) for key in sealed)
    target = link.rename(tmp_path / "target")
    link.symlink_to(target)
    fifo.unlink()
    os.mkfifo(fifo)
    directory.unlink()
    directory.mkdir()
    before = target.stat()
    buffers = [memoryview(bytearray(SIZE)) for _ in sealed]
    assert backend.get(list(sealed), buffers) == [0, 0, None]
    backend.touch(list(sealed))
    backend.delete(list(sealed))
    assert backend.put(sealed) == 2
    assert target.stat() == before


@pytest.mark.parametrize("damage", ["deleted", "zeroed", "long", "fifo", "link"])
def test_a_damaged_ledger_is_counted_again(folder, tmp_path, damage):
    backend, ledger, target = store("file", folder), folder / "bulkhead.ledger", tmp_path / "target"
    backend.put(chain("before", 8))
    target.write_text("not ours")
    ledger.unlink()
    {
        "deleted": lambda: None,
        "zeroed": lambda: ledger.write_bytes(bytes(16)),
        "long": lambda: ledger.write_bytes(bytes(SIZE)),
        "fifo": lambda: os.mkfifo(ledger),
        "link": lambda: ledger.symlink_to(target),
    }[damage]()
    assert backend.put(chain("after", 4)) == 4
    assert 8 * SIZE <= bytes_in(folder) <= 8 * SIZE + 100
    assert target.read_text() == "not ours"


def test_other_files_are_left_alone(folder):
    strangers = [folder / name for name in ("notes.partial", "ab/notes.page", f"x/{'a' * 64}.page")]
    for path in strangers:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(20 * SIZE))
    backend = store("file", folder)
    assert [backend.put(chain(name, 8)) for name in "ab"] == [8, 8]
    backend.clear()
    assert set(files(folder)) == {*strangers, folder / "bulkhead.ledger"}


def delete_during(work, folder, moment):
    """Runs `work`, and deletes `folder` after that many system calls. Returns whether it did."""
    calls = itertools.count()

    def after_each_call(frame, event, function):
        returned = event in ("c_return", "c_exception")
        if returned and function.__module__ == "posix" and next(calls) == moment:
            shutil.rmtree(folder, ignore_errors=True)

    sys.setprofile(after_each_call)
    try:
        work()
    finally:
        sys.setprofile(None)
    return next(calls) > moment


@pytest.mark.parametrize("operation", ["put", "get", "clear"])
def test_the_folder_may_be_deleted_after_any_system_call(folder, operation):
    backend, old, new, last = store("file", folder), chain("old", 7), chain("new", 2), chain(0, 9)
    work = {
        "put": lambda: backend.put(new),
        "get": lambda: backend.get(list(old), [memoryview(bytearray(SIZE)) for _ in old]),
        "clear": backend.clear,
    }[operation]
    for moment in itertools.count():
        backend.clear()
        backend.put(old)
        if not delete_during(work, folder, moment):
            break
        backend.put(last)
        assert held(backend, last) == "########.", moment
        assert bytes_in(folder) <= 8 * SIZE + 100, moment
    assert moment > 10


def test_the_folder_may_be_deleted_under_load(folder):
    backend, done = store("file", folder), threading.Event()

    def delete_again_and_again():
        while not done.is_set():
            shutil.rmtree(folder, ignore_errors=True)

    thread = threading.Thread(target=delete_again_and_again)
    thread.start()
    try:
        for number in range(100):
            backend.put(sealed := chain(number, 3))
            buffers = [memoryview(bytearray(SIZE)) for _ in sealed]
            lengths = backend.get(list(sealed), buffers)
            assert all(
                n is None or b == sealed[k]
                for k, b, n in zip(sealed, buffers, lengths, strict=True)
            )
    finally:
        done.set()
        thread.join()
    backend.put(last := chain("last", 12))
    assert held(backend, last) == "########...."
    assert bytes_in(folder) <= 8 * SIZE + 100
