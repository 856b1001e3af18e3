"""Hypothesis strategies made from JSON schemas, aimed at one field at a time.

A body that is random throughout is refused for its first bad field, and so tests little. Here the
field under test is ordinary, on an edge or of the wrong type, and what surrounds it is ordinary.
"""

from hypothesis import strategies as st

from tests.server import tiny

LONGEST = 2048
"""A limit above this is not tried, since reaching it takes megabytes."""

WORDS = ["a", "Hello there", "7", "{}", "[a-c]+", 'root ::= "a"', "<think>", "\U0001f9a9"]
ODD_TEXTS = ["", " ", "\x00", "\x04", "\ud83d", "a\r\nb", "{{ 1 }}", "<|im_end|>", "(", "-1"]
ODD_INTEGERS = [-1, 0, tiny.VOCAB - 1, tiny.VOCAB, 2**31, 2**32, 2**63, -(2**63) - 1, 10**30]
ODD_NUMBERS = [-0.0, 5e-324, 1e-40, 1e-5, 1 - 1e-16, 1e39, 1e308, float("inf"), float("nan")]
DOCUMENTS = [{}, {"type": "object"}, {"type": "object", "properties": {"a": {"type": "integer"}}}]
ODD_DOCUMENTS = [{"$ref": "#"}, {"enum": []}, {"type": 1}, {"properties": []}, {"messages": 1}]
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")

ANYTHING = st.recursive(
    st.sampled_from([None, True, False, 1.5, -1, 2**64, "", "x"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=2)
    ),
    max_leaves=3,
)


def inlined(schema, components):
    """Without references."""
    if isinstance(schema, list):
        return [inlined(each, components) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return inlined(components[schema["$ref"].rpartition("/")[2]], components)
    return {key: inlined(each, components) for key, each in schema.items()}


def fields(schema):
    """For each field at any depth: its path, its schema, and `place`.

    `place` turns a strategy for the field into one for the whole value.
    """
    for shape in _shapes(schema):
        for step, inner, place in _members(shape):
            yield step, inner, place
            for path, leaf, deeper in fields(inner):
                yield step + path, leaf, lambda value, a=place, b=deeper: a(b(value))


def _members(shape):
    for name, inner in shape.get("properties", {}).items():

        def place(value, name=name):
            return st.builds(lambda rest, it: {**rest, name: it}, _ordinary(shape), value)

        yield f".{name}", inner, place
    if items := shape.get("items"):
        yield "[]", items, lambda value: value.map(lambda it: [it])
    if values := shape.get("additionalProperties"):
        yield "{}", values, lambda value: value.map(lambda it: {"7": it})


def ordinary(schema):
    return st.one_of(map(_ordinary, _shapes(schema)))


def edges(schema):
    """At each limit, and just past it."""
    return st.one_of(map(_edges, _shapes(schema)))


def _shapes(schema):
    if "anyOf" not in schema:
        return [schema]
    return [shape for each in schema["anyOf"] for shape in _shapes(each)]


def _ordinary(shape):
    """An object has only the fields that it needs."""
    match shape:
        case {"enum": choices}:
            return st.sampled_from(choices)
        case {"type": "null"}:
            return st.none()
        case {"type": "boolean"}:
            return st.booleans()
        case {"type": "integer"}:
            return st.integers(max(shape.get("minimum", 0), 0), 4)
        case {"type": "number"}:
            return st.floats(max(shape.get("minimum", 0), -2), min(shape.get("maximum", 1), 2))
        case {"type": "string"}:
            return st.sampled_from(WORDS)
        case {"type": "array"}:
            return st.lists(ordinary(shape.get("items", {})), min_size=1, max_size=2)
        case {"properties": members, "required": needed}:
            return st.fixed_dictionaries({name: ordinary(members[name]) for name in needed})
        case {"additionalProperties": values}:
            return st.dictionaries(st.sampled_from(["2", "187"]), ordinary(values))
        case _:
            return st.sampled_from(DOCUMENTS)


def _edges(shape):
    bounds = [shape[key] for key in BOUNDS if key in shape]
    limit = shape.get("maxLength", shape.get("maxItems", LONGEST + 1))
    sizes = [0, limit, limit + 1] if limit <= LONGEST else [0]
    match shape.get("type"):
        case "integer":
            near = [bound + step for bound in bounds for step in (0, -1, 1)]
            return _either(near, ODD_INTEGERS)
        case "number":
            return _either(
                [bound + step for bound in bounds for step in (0, -1e-9, 1e-9)], ODD_NUMBERS
            )
        case "string":
            return _either(["x" * size for size in sizes], ODD_TEXTS) | st.text(max_size=8)
        case "array":
            item = ordinary(shape.get("items", {}))
            return st.builds(lambda it, size: [it] * size, item, st.sampled_from(sizes))
        case "object" if "properties" not in shape:
            return _either(
                [{key: 1} for key in [*ODD_TEXTS, *map(str, ODD_INTEGERS)]], ODD_DOCUMENTS
            )
        case _:
            return st.sampled_from([None, {}, ""])


def _either(*lists):
    return st.one_of(st.sampled_from(each) for each in lists if each)
