import re
from pathlib import Path

import pytest

import bulkhead.testing

MANUAL = (Path(__file__).parents[2] / "docs" / "testing.md").read_text()
EXAMPLES = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
async def test_the_examples_run(example):
    exec(example, names := {})
    [test] = [value for name, value in names.items() if name.startswith("test_")]
    await test()


def test_the_whole_public_surface_is_named():
    assert EXAMPLES
    assert [name for name in bulkhead.testing.__all__ if f"`{name}" not in MANUAL] == []
