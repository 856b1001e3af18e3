import pytest

pytest.register_assert_rewrite("tests.server.harness", "tests.server.streams")
