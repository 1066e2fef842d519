"""Rules as they are written down, in the SDK and in a config."""

import jsonschema
import pytest

from tensortap.core.config import parse_config
from tensortap.core.config.schema import json_schema
from tensortap.core.errors import ConfigError
from tensortap.sdk import CollectionConfig, ProfilerRule, PyTorch, Rule, rule_configs
from tensortap.sdk.debugger.rules import rule_entries
from tensortap.trials.rules.sagemaker import PROFILER_RULES, RULES
from tests.support.cli import write_script


def dead_relu(**options):
    return Rule.sagemaker(rule_configs.dead_relu(), **options)


def test_each_rule_has_a_factory():
    assert (len(RULES), len(PROFILER_RULES)) == (33, 12)
    for kind in set(RULES) - set(PROFILER_RULES):
        assert getattr(rule_configs, kind.name)()["DebugRuleConfiguration"]["RuleConfigurationName"] == kind.__name__
    for kind in PROFILER_RULES:
        assert ProfilerRule.sagemaker(getattr(rule_configs, kind.__name__)()).spec.rule == kind.__name__


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dead_relu(rule_parameters={"threshold_layers": 1}), "Did you mean 'threshold_layer'"),
        (lambda: dead_relu(rule_parameters={"threshold_layer": "150"}), "percentage"),
        (lambda: dead_relu(rule_parameters={"tensor_regex": "*relu"}), "not a regular expression"),
        (lambda: dead_relu(actions="stop"), "not an action"),
        (lambda: dead_relu(collections_to_save=["weights"]), "collections_to_save must be a list"),
        (lambda: Rule.sagemaker(rule_configs.dead_relu), r"rule_configs.dead_relu\(\)"),
        (lambda: Rule.sagemaker(rule_configs.similar_across_runs()), "other_trials_s3_input_paths"),
        (lambda: Rule.diagnosis("non_finit"), "Did you mean 'non_finite'"),
        (lambda: rule_configs.LowGPUUtilization(threshold_p95=170), "a percentage"),
        (lambda: ProfilerRule.sagemaker(None), r"rule_configs.ProfilerReport\(\)"),
        (lambda: rule_configs.Email("a@example.com"), "Webhook"),
        (lambda: rule_configs.SMS("+1"), "Webhook"),
        (lambda: Rule.custom("mine"), "no source"),
        (lambda: Rule.custom("mine", source="absent.py"), "Cannot read"),
        (lambda: Rule.custom("mine", source="rules.py", rule_to_invoke="too_hi"), "Did you mean 'too_high'"),
        (lambda: PyTorch("train.py", rules=dead_relu()), "rules must be a list"),
        (lambda: PyTorch("train.py", rules=[dead_relu(), dead_relu()]), "Two rules are named"),
        (lambda: PyTorch("train.py", rules=[dead_relu()], debugger_hook_config=False), "Rules need a trial"),
        (
            lambda: PyTorch("train.py", rules=[dead_relu(collections_to_save=[CollectionConfig("wieghts")])]),
            "Did you mean 'weights'",
        ),
        (
            lambda: PyTorch(
                "train.py",
                rules=[Rule.sagemaker(rule_configs.all_zero(), rule_parameters={"collection_names": "bias"})],
            ),
            "Did you mean 'biases'",
        ),
    ],
)
def test_a_wrong_rule_is_refused_at_once(workspace, make, message):
    write_script("rules.py", "def too_high(trial): ...")
    with pytest.raises(ConfigError, match=message):
        make()


def test_a_wrong_factory_gets_a_hint():
    with pytest.raises(AttributeError, match="Did you mean 'dead_relu'"):
        rule_configs.dead_relus()


@pytest.mark.parametrize("action", [{"webhook": "htp://host/hunter2"}, "https://host/hunter2", {"url": "hunter2"}])
def test_an_error_does_not_show_a_webhook(action):
    with pytest.raises(ConfigError, match=r"Rules\[0\].Actions\[0\]") as raised:
        parse_config({"Rules": [{"RuleConfigurationName": "DeadRelu", "Actions": [action]}]})
    assert "hunter2" not in str(raised.value)


def test_the_schema_takes_what_the_sdk_writes():
    actions = rule_configs.ActionList(rule_configs.StopTraining(), rule_configs.Webhook("https://host/hunter2"))
    rule = dead_relu(actions=actions, collections_to_save=[CollectionConfig("weights", {"save_interval": 3})])
    document = {"Rules": [*rule_entries([rule]), "overfit"]}
    jsonschema.validate(document, json_schema())
    assert parse_config(document).rules[0] == rule.spec
    assert "hunter2" not in repr(rule)


@pytest.mark.parametrize(
    "document",
    [
        {},
        {"HookParameters": {"save_interval": 7, "reductions": "max"}},
        {"HookParameters": {"save_interval": 7}, "CollectionConfigurations": [{"CollectionName": "gradients"}]},
    ],
)
def test_needs_only_add_to_a_config(document):
    need = {"CollectionName": "gradients", "CollectionParameters": {"save_interval": 2, "reductions": "l2"}}
    plain, with_rule = parse_config(document), parse_config({**document, "RuleCollections": [need]})
    *rest, added = with_rule.collections
    assert (tuple(rest), with_rule.health, with_rule.options) == (plain.collections, plain.health, plain.options)
    assert (added.statistics, added.full) == (("l2",), False)
    assert {schedule.interval for schedule in added.schedules.values()} == {2}
