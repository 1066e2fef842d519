import os

import sagemaker
from launching import BUCKET, ENDLESS, IMAGE, OWN_RULE, ROLE, SOURCE, error_of, launch, note
from sagemaker.debugger import (
    CollectionConfig,
    DebuggerHookConfig,
    FrameworkProfile,
    ProfilerConfig,
    Rule,
    rule_configs,
)
from sagemaker.local import LocalSession
from sagemaker.pytorch import PyTorch
from sagemaker.session_settings import SessionSettings

import tensortap.sdk
from tensortap.sdk import add_debugger

local = LocalSession()
local.config = {"local": {"local_code": True, "container_root": os.getcwd()}}
HOOK = DebuggerHookConfig(collection_configs=[CollectionConfig("gradients", {"save_interval": "1"})])
RULES = [
    Rule.sagemaker(rule_configs.dead_relu()),
    Rule.custom("Own", "unused", "ml.m5.large", 1, source=OWN_RULE, rule_to_invoke="sees_steps"),
]
PROFILE = ProfilerConfig(framework_profile_params=FrameworkProfile(start_step=2, num_steps=3))
STOP = [Rule.sagemaker(rule_configs.exploding_tensor(), actions=rule_configs.ActionList(rule_configs.StopTraining()))]


def pytorch(instance_type="local", session=local, **arguments):
    settings = {"role": ROLE, "instance_count": 1, "instance_type": instance_type, "sagemaker_session": session}
    return PyTorch("train.py", source_dir=SOURCE, **settings, **{"image_uri": IMAGE, **arguments})


estimator = pytorch(
    output_path=f"file://{os.getcwd()}/out", debugger_hook_config=HOOK, rules=RULES, profiler_config=PROFILE
)
launch(
    "completed",
    lambda: estimator.fit(f"file://{SOURCE}"),
    add_debugger(estimator),
    own_path=estimator.latest_job_debugger_artifacts_path,
    own_rules=lambda: [one["RuleEvaluationStatus"] for one in estimator.latest_training_job.rule_job_summary()],
)

estimator = pytorch(hyperparameters=ENDLESS)
launch("stopped", lambda: estimator.fit(), add_debugger(estimator, tensortap.sdk.DebuggerHookConfig(BUCKET), STOP))

estimator = pytorch(hyperparameters={"mishap": "raise"})
launch("failed", lambda: estimator.fit(), add_debugger(estimator))

# By default it asks for KMS, which this S3 server lacks.
session = sagemaker.Session(settings=SessionSettings(encrypt_repacked_artifacts=False))
on_aws = {"image_uri": None, "framework_version": "2.6", "py_version": "py312", "output_path": BUCKET}
estimator = pytorch("ml.m5.large", session, hyperparameters=ENDLESS, rules=STOP, **on_aws)
debugger = add_debugger(estimator)
launch("on SageMaker", lambda: (estimator.fit(wait=False), debugger.wait(300)), debugger)

estimator = pytorch("ml.m5.large", session, **{**on_aws, "framework_version": "1.13", "py_version": "py39"})
add_debugger(estimator)
note("old Python", error_of(estimator.fit))

estimator = pytorch("ml.m5.large", session, distribution={"mpi": {"enabled": True}}, **on_aws)
estimator.instance_count = 2
add_debugger(estimator)
note("MPI", error_of(estimator.fit))
