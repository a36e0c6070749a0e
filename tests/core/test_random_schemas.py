"""Schemas drawn from the whole grammar, with recursion under any keyword, against deep and wide values."""

import json
import random

import jsonschema
import pytest

from tests.core.test_arguments import SLOW_PATTERNS, outcome, steps, taking

NODE = {"$ref": "#/$defs/node"}
OF_THE_VALUE = ("not", "if", "then", "else")
OF_ITS_MEMBERS = (
    *("items", "contains", "unevaluatedItems"),
    *("additionalProperties", "propertyNames", "unevaluatedProperties"),
)


def random_schema(rng, depth, may_recur=False):
    if not depth:
        simple = [
            True,
            {"type": rng.choice(["integer", "string", "array", "object"])},
            {"minimum": 0},
            {"pattern": rng.choice([*SLOW_PATTERNS, "^k"])},
            {"enum": list(range(300))},
            {"required": ["a"]},
            {"uniqueItems": True},
        ]
        return NODE if may_recur and rng.random() < 0.6 else rng.choice(simple)

    def same():
        return random_schema(rng, rng.randrange(depth), may_recur)

    def member():
        return random_schema(rng, rng.randrange(depth), may_recur=True)

    many = range(rng.choice([2, 2, 3, 4, 40]) if depth < 3 else 2)
    rules = {
        **dict.fromkeys(("anyOf", "oneOf", "allOf"), lambda: [same() for _ in many]),
        **dict.fromkeys(OF_THE_VALUE, same),
        **dict.fromkeys(OF_ITS_MEMBERS, member),
        "prefixItems": lambda: [member(), member()],
        "properties": lambda: {name: member() for name in "abc"},
        "patternProperties": lambda: {f"^[ak]|{n}$": member() for n in many},
        "dependentSchemas": lambda: {name: same() for name in "abc"},
    }
    return {name: rules[name]() for name in rng.sample(list(rules), rng.randint(1, 4))}


def random_case(rng, widest, deepest):
    leaf = rng.choice([1, "7", "a" * min(widest, 30) + "!", {"a": 1}, [1], None])
    width = rng.choice([1, min(widest, 10), rng.randint(1, widest)])
    value = rng.choice([[leaf] * width, {f"k{n}": leaf for n in range(width)}])
    for _ in range(rng.choice([0, 1, rng.randint(0, deepest)])):
        value = rng.choice([[value], {"a": value}])
    return taking("t", NODE, **{"$defs": {"node": random_schema(rng, 3)}}), {"items": value}


@pytest.mark.slow
def test_the_verdict_is_that_of_another_validator():
    rng, verdicts = random.Random(0), set()
    for _ in range(60):
        target, sent = random_case(rng, widest=3, deepest=2)
        is_valid = jsonschema.Draft202012Validator(target.input_schema).is_valid
        said = outcome(target, json.dumps(sent))
        verdicts.add(is_valid(sent))
        if is_valid(sent):
            assert said == sent, target.input_schema
        else:  # refused, or forgiven into something valid
            assert isinstance(said, str) or is_valid(said), (target.input_schema, sent)
    assert verdicts == {True, False}


@pytest.mark.slow
def test_work_is_linear_whatever_the_schema():
    rng = random.Random(2)
    for _ in range(100):
        target, sent = random_case(rng, widest=3000, deepest=90)
        text = json.dumps(sent)
        assert steps(target, text) < 1_000_000 + 100 * len(text), target.input_schema
