"""The manual names all that the code offers, and no rule or option that it lacks."""

import re

import pytest
import typer

import tensortap.sdk
from tensortap.core.config import parameters
from tensortap.sdk import cli
from tensortap.trials.rules import boosting
from tensortap.trials.rules.builtin import BUILT_IN_RULES
from tensortap.trials.rules.builtin.base import DiagnosisRule
from tensortap.trials.rules.sagemaker import RULES
from tests.docs.pages import Page

#: The page on running says once that most commands take these.
COMMON_OPTIONS = {"--attempt", "--json"}


def quoted(text):
    return set(re.findall(r"`([^`\n]+)`", text))


def test_the_diagnosis_lists_exactly_the_built_in_rules():
    for_trees = [value for value in vars(boosting).values() if isinstance(value, DiagnosisRule)]
    lists = re.findall(r"^- \*\*.*(?:\n  .*)*", Page("docs/rules.md", section="The diagnosis").text(), re.MULTILINE)
    assert quoted(" ".join(lists)) == {rule.name for rule in (*BUILT_IN_RULES, *for_trees)}


def test_the_table_of_commands_has_exactly_their_options():
    rows = re.findall(r"^\| `(\w+)` \|.*?\|(.*)\|$", Page("docs/running.md").text(), re.MULTILINE)
    commands = typer.main.get_command(cli._app).commands
    assert {name: quoted(cell) for name, cell in rows} == {
        name: {word for one in command.params for word in (*one.opts, *one.secondary_opts) if word.startswith("-")}
        - COMMON_OPTIONS
        for name, command in commands.items()
        if not command.hidden
    }


@pytest.mark.parametrize(
    ("pages", "names"),
    [
        (["rules"], {rule.__name__ for rule in RULES}),
        (["config", "trials"], {key for key in (*parameters.HOOK, *parameters.COLLECTION) if "." not in key}),
        (["sdk", "sagemaker", "rules", "running"], set(tensortap.sdk.__all__)),
    ],
    ids=["SageMaker's rules", "config keys", "the SDK"],
)
def test_every_name_is_in_the_manual(pages, names):
    text = " ".join(Page(f"docs/{page}.md").text() for page in pages)
    assert names <= set(re.findall(r"\w+", text))
