"""The quick check of a JSON Schema, against jsonschema itself."""

from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft7Validator, Draft202012Validator

from outbox.schema_registry.json_checks import compiled

SCALARS = [None, True, 0, 1, 2, 1.5, "", "a", "ab"]
VALUES = [*SCALARS, [], *([each] for each in SCALARS), [1, "a"], [[1]], {}, {"a": {"a": 1}}, {"a": 1, "b": "a"}]
VALUES += [{name: each} for name in "ab" for each in SCALARS]
TYPES = st.sampled_from(["null", "boolean", "integer", "number", "string", "array", "object"])
SIZES = dict.fromkeys(("minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems"), st.integers(0, 2))


def schemas(inner):
    keywords = SIZES | {
        "type": TYPES | st.lists(TYPES, min_size=1, unique=True),
        "enum": st.lists(st.sampled_from(SCALARS), min_size=1),
        "required": st.sampled_from([["a"], ["a", "b"]]),
        "properties": st.fixed_dictionaries({"a": inner}),
        "anyOf": st.lists(inner, min_size=1, max_size=2),
        **dict.fromkeys(("items", "additionalProperties", "not"), inner),
    }
    return st.lists(st.one_of(st.tuples(st.just(name), it) for name, it in keywords.items()), max_size=3).map(dict)


PLAIN = schemas(schemas(st.booleans()))


@settings(max_examples=150)
@given(
    schemas(PLAIN | st.just({"$ref": "#/definitions/d"})),
    PLAIN,
    st.sampled_from([Draft7Validator, Draft202012Validator]),
)
def test_it_agrees_with_jsonschema(schema, definition, draft):
    validator = draft(schema | {"definitions": {"d": definition}})
    assert list(map(compiled(validator), VALUES)) == list(map(validator.is_valid, VALUES))


def test_a_schema_that_holds_itself_is_followed():
    node = {"type": "object", "properties": {"a": {"$ref": "#/definitions/node"}}}
    check = compiled(Draft7Validator({"$ref": "#/definitions/node", "definitions": {"node": node}}))
    assert (check({"a": {"a": {}}}), check({"a": {"a": 1}})) == (True, False)
