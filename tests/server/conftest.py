import pytest

from tests.server import tiny
from tests.server.agents import agent_server, calm, shared_agent_server  # noqa: F401
from tests.server.harness import AMPLE, ON_CPU, launch, serving  # noqa: F401
from tests.server.machines import machines  # noqa: F401
from tests.server.tiers import (  # noqa: F401
    cold,
    minuscule_model,
    pages_folder,
    shared_tiered,
    tiered,
)
from tests.storage.redis_server import redis_server  # noqa: F401


@pytest.fixture(scope="session")
def dummy(tmp_path_factory, smollm):
    """The flags of a cheap server."""
    folder = tiny.write_config(tmp_path_factory.mktemp("dummy"), smollm)
    return ("--model", folder, "--load-format", "dummy", *ON_CPU, *AMPLE)


@pytest.fixture
def checkpoint(tmp_path, smollm):
    """A tiny model's folder, for a test to write weights into and to spoil."""
    return tiny.write_config(tmp_path, smollm)


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory, dummy):
    with serving(tmp_path_factory.mktemp("server"), *dummy) as server:
        yield server


@pytest.fixture
def server(shared_server):
    """Idle and at full strength, though other tests have used it. A module may swap the former."""
    shared_server.wait_for_full_strength()
    shared_server.wait_for_idle()
    yield shared_server
    shared_server.show_log()
