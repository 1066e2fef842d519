"""Gives tensortap's estimator the debugger objects of whichever version is installed."""

from importlib.metadata import version

from launching import OWN_RULE, SOURCE, error_of, note

from tensortap import sdk

if version("sagemaker").startswith("2."):
    from sagemaker import debugger
else:
    from sagemaker.core import debugger
official, configs = debugger.Rule, debugger.rule_configs
ALIKE = {"other_trials_s3_input_paths": ["s3://bucket/a"]}


def planned(**arguments):
    estimator = sdk.Estimator(entry_point=f"{SOURCE}/train.py", **arguments)
    plan = estimator._plan(None, "job")
    return {"trial": plan.trial, "inside": plan.container_trial, **plan.debug}


def settings(module, rules, actions):
    gradients, weights = (module.CollectionConfig(name, {"save_interval": "5"}) for name in ("gradients", "weights"))
    own = {"source": OWN_RULE, "rule_to_invoke": "sees_steps", "collections_to_save": [weights]}
    return {
        "debugger_hook_config": module.DebuggerHookConfig("s3://bucket/runs", "/in", {"save_all": "True"}, [gradients]),
        "rules": [
            module.Rule.sagemaker(rules.similar_across_runs(), name="Alike", actions=actions.StopTraining(), **ALIKE),
            module.Rule.sagemaker(rules.all_zero(), rule_parameters={"threshold": "90"}),
            module.Rule.custom(
                "Own", "unused", "ml.m5.large", 1, actions=actions.ActionList(actions.StopTraining()), **own
            ),
        ],
    }


note("official", planned(**settings(debugger, configs, configs)))
note("ours", planned(**settings(sdk, sdk.rule_configs, sdk.rule_configs)))
note("mixed", planned(**settings(sdk, configs, configs)))

names = [name for name, value in vars(sdk.rule_configs).items() if getattr(value, "__name__", "") == "<lambda>"]
others = {"similar_across_runs": ALIKE}
rules = [official.sagemaker(getattr(configs, name)(), **others.get(name, {})) for name in names]
note("built in", [rule["RuleConfigurationName"] for rule in planned(rules=rules)["Rules"]])

profile = debugger.ProfilerConfig(framework_profile_params=debugger.FrameworkProfile(start_step=2, num_steps=3))
note("profiler", planned(profiler_config=profile, rules=[debugger.ProfilerRule.sagemaker(configs.ProfilerReport())]))

refused = {
    "email": official.sagemaker(configs.all_zero(), actions=configs.Email("someone@example.com")),
    "own image": official.custom("Mine", "image", "ml.m5.large", 1),
}
note("refusals", {name: error_of(lambda rule=rule: planned(rules=[rule])) for name, rule in refused.items()})
note("our estimator", error_of(lambda: sdk.add_debugger(sdk.Estimator(entry_point="train.py"))))
