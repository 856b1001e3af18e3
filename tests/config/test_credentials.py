import os

import pytest

from bulkhead.cli.serve import flags_for_other_nodes
from bulkhead.config.args import ServerArgs
from bulkhead.config.credentials import SECRET_VARIABLE, take_cluster_secret
from bulkhead.config.parse import from_command_line
from bulkhead.messages.config import StartError, key_digest
from bulkhead.testing import make_config

SECRET = b"what the nodes share"


def test_keys_come_from_flags_or_the_environment_and_only_digests_go_on(serve, monkeypatch):
    monkeypatch.setenv("BULKHEAD_API_KEY", "overridden")
    monkeypatch.setenv("BULKHEAD_ADMIN_API_KEY", "hunter3\n")
    config = serve("--api-key hunter2")
    digests = config.gateway.api_key_digests, config.gateway.admin_key_digest
    assert digests == ((key_digest(b"hunter2"),), key_digest(b"hunter3"))
    assert "hunter" not in repr(config)


@pytest.mark.parametrize(
    ("line", "environment"),
    [
        ("--api-key a b --api-key c a", {"BULKHEAD_API_KEYS": "overridden"}),
        ("", {"BULKHEAD_API_KEYS": " a b\nc\n"}),
        ("", {"BULKHEAD_API_KEY": "a", "BULKHEAD_API_KEYS": "b c"}),
    ],
)
def test_several_keys(serve, monkeypatch, line, environment):
    for variable, text in environment.items():
        monkeypatch.setenv(variable, text)
    assert serve(line).gateway.api_key_digests == tuple(map(key_digest, [b"a", b"b", b"c"]))


@pytest.mark.parametrize(
    ("variable", "text"), [("BULKHEAD_API_KEY", "a pass phrase"), ("BULKHEAD_API_KEYS", " ")]
)
def test_a_variable_that_would_leave_the_server_open_is_refused(serve, monkeypatch, variable, text):
    monkeypatch.setenv(variable, text)
    with pytest.raises(StartError, match=f"{variable} must be printable"):
        serve()


def test_a_key_that_only_vllm_would_read_gets_a_warning(serve, monkeypatch, caplog):
    monkeypatch.setenv("VLLM_API_KEY", "hunter2")
    serve("--api-key hunter3")
    assert "VLLM_API_KEY" not in caplog.text
    serve()
    assert "ignoring $VLLM_API_KEY" in caplog.text and "hunter" not in caplog.text


@pytest.mark.parametrize("variable", ["BULKHEAD_API_KEY", "BULKHEAD_ADMIN_API_KEY"])
def test_remote_admin_is_opt_in_and_only_for_a_server_without_keys(serve, monkeypatch, variable):
    assert not serve("--host 0.0.0.0").gateway.allow_remote_admin
    assert serve("--allow-remote-admin").gateway.allow_remote_admin
    monkeypatch.setenv(variable, "hunter2")
    with pytest.raises(StartError, match="--allow-remote-admin is for a server without keys"):
        serve("--allow-remote-admin")


def secret(file=None, backend="mp", nnodes=2):
    flags = ServerArgs(
        model_path="m",
        nnodes=nnodes,
        cluster_secret_file=file,
        distributed_executor_backend=backend,
    )
    return take_cluster_secret(flags)


@pytest.mark.parametrize("form", [b"%s", b"%s\n", b"%s\r\n", b"\xef\xbb\xbf %s\n\n"])
def test_a_secret_is_the_same_however_it_was_saved(form, tmp_path):
    (file := tmp_path / "secret").write_bytes(form % SECRET)
    assert secret(str(file)) == SECRET


@pytest.mark.parametrize(("nnodes", "taken"), [(2, SECRET), (1, b"")])
def test_a_secret_is_taken_out_of_the_environment(nnodes, taken, monkeypatch):
    monkeypatch.setenv(SECRET_VARIABLE, SECRET.decode())
    assert secret(nnodes=nnodes) == taken
    assert SECRET_VARIABLE not in os.environ


def test_a_secret_that_is_missing_or_weak_is_refused_without_being_shown(monkeypatch):
    with pytest.raises(StartError, match="needs a secret"):
        secret()
    with pytest.raises(StartError, match=r"^cannot read --cluster-secret-file: No such file or"):
        secret(SECRET.decode())
    with pytest.raises(StartError, match="16 to 4096 bytes"):
        secret("/dev/zero")
    for weak in ("", "hunter2" + " " * 20):
        monkeypatch.setenv(SECRET_VARIABLE, weak)
        with pytest.raises(StartError, match="16 to 4096 bytes") as refusal:
            secret()
        assert "hunter2" not in str(refusal.value)


def test_ray_is_told_no_secret_that_outlives_the_server(monkeypatch):
    monkeypatch.setenv(SECRET_VARIABLE, SECRET.decode())
    assert len({SECRET, secret(backend="ray"), secret(backend="ray")}) == 3
    own = "m --api-key hunter2 hunter5 --tp=2 --admin-api-key=hunter3 --api-k hunter4 --port 80"
    flags = flags_for_other_nodes(from_command_line(own.split()), make_config(), "fd00::1", 5)
    expected = ServerArgs(model_path="m", tp_size=2, port=0, dist_init_addr="[fd00::1]:5")
    assert from_command_line(flags) == expected
