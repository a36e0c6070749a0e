"""Paths and search."""

import ast
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trio_tools.codemode.discovery import Catalog
from trio_tools.results import ToolError
from trio_tools.tools import tool


def named(name, description=""):
    return BLANK.replace(name=name, description=description)


BLANK = tool(lambda: None, name="blank")
CATALOG = Catalog(
    [
        named("github.create_issue", "Open a new issue in a repository."),
        named("github.create_issue_comment", "Add a comment to an issue."),
        named("github.list_issues", "List the issues of a repository."),
        named("github.listPullRequests", "Changes that wait for review."),
        named("github.admin.delete_repository", "Remove it for good."),
        named("github-enterprise.audit", "Who did what, such as create an issue."),
        named("slack.post-message", "Send a message to a channel."),
        named("wetter", "Vorhersage für Städte. 天気予報を取得します"),
        tool(lambda latitude: None, name="locate"),
    ]
)


def found(query, **options):
    return [entry["name"].removeprefix("tools.") for entry in CATALOG.search(query, **options)["tools"]]


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("a.b", "a.b"),
        ("_private", "_private"),
        ("größe", "größe"),
        ("my-server.get item", "my_server.get_item"),
        ("class.import", "class_.import_"),
        ("2fa", "_2fa"),
        ("__class__", "class__"),
        ("\N{LATIN SMALL LIGATURE FI}le", "file"),
        ("a..b", "a.unnamed.b"),
    ],
)
def test_paths(name, path):
    assert list(Catalog([named(name)]).paths) == [path]


names = st.text("a-_. 1é\N{LATIN SMALL LIGATURE FI}²$", min_size=1, max_size=4).filter(str.strip)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(names | st.sampled_from(["if", "if_", "None", "fi"]), unique=True))
def test_every_tool_has_its_own_path_that_python_reads_as_written(names):
    tools = [named(name) for name in names]
    paths = Catalog(tools).paths
    assert sorted(each.name for each in paths.values()) == sorted(names)
    assert list(Catalog(reversed(tools)).paths.items()) == list(paths.items())
    for path in paths:
        assert ast.unparse(ast.parse(f"tools.{path}")) == f"tools.{path}"
        assert ".__" not in f".{path}"


def test_a_valid_name_wins_a_collision():
    assert Catalog([named("a-b"), named("a_b")]).paths["a_b"].name == "a_b"


@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("create issue", "github.create_issue"),
        ("how do I create a comment?", "github.create_issue_comment"),
        ("creating issues", "github.create_issue"),
        ("pull request", "github.listPullRequests"),
        ("list_pull_requests", "github.listPullRequests"),
        ("deleting repositories", "github.admin.delete_repository"),
        ("send to a CHANNEL", "slack.post_message"),
        ("slack.post-message", "slack.post_message"),
        ("tools.github.list_issues", "github.list_issues"),
        ("latitude", "locate"),
        ("STÄDTE", "wetter"),
        ("天気", "wetter"),
    ],
)
def test_ranking(query, best):
    assert found(query)[0] == best


def test_a_name_outranks_a_description_and_strangers_are_left_out():
    assert found("create") == [
        "github.create_issue",
        "github.create_issue_comment",
        "github_enterprise.audit",
    ]
    assert CATALOG.search("zebra") == {"total": 0, "tools": [], "next_offset": None}


@pytest.mark.parametrize(("query", "name"), [("running", "run"), ("tagged", "list_tags"), ("adding", "add")])
def test_an_ending_may_double_a_consonant(query, name):
    catalog = Catalog(map(named, ["run", "list_tags", "add", "admin"]))
    assert [entry["name"] for entry in catalog.search(query)["tools"]] == [f"tools.{name}"]


def test_an_exact_name_is_first():
    catalog = Catalog([named("b.a_x"), named("x.a_b")])
    assert catalog.search("x.a_b")["tools"][0]["name"] == "tools.x.a_b"


@pytest.mark.parametrize(
    ("namespace", "total"),
    [
        ("github", 5),
        ("tools.github", 5),
        ("github.admin", 1),
        ("github-enterprise", 1),
        ("tools", 9),
        ("", 9),
    ],
)
def test_namespaces(namespace, total):
    assert CATALOG.search("", namespace=namespace)["total"] == total


def test_a_namespace_narrows_a_query():
    assert found("issue", namespace="github_enterprise") == ["github_enterprise.audit"]


def test_pages_cover_every_match_once():
    catalog = Catalog(named(f"t{n:03}", "same") for n in range(120))
    seen, offset = [], 0
    while offset is not None:
        page = json.loads(json.dumps(catalog.search("same", limit=1000, offset=offset)))
        assert page["total"] == 120 and len(page["tools"]) <= 50
        seen += [entry["name"] for entry in page["tools"]]
        offset = page["next_offset"]
    assert seen == [f"tools.{path}" for path in catalog.paths]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"namespace": "githb"}, "Did you mean 'github'"),
        ({"limit": 0}, "limit must be"),
        ({"offset": -1}, "offset must be"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ToolError, match=message) as caught:
        CATALOG.search(**{"query": "", **arguments})
    assert caught.value.kind == "invalid_input"
