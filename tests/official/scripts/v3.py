import json
import os
from pathlib import Path

from launching import BUCKET, ENDLESS, IMAGE, OWN_RULE, ROLE, SOURCE, error_of, launch, note
from sagemaker.core import image_uris
from sagemaker.core.debugger import CollectionConfig, DebuggerHookConfig, Rule, rule_configs
from sagemaker.core.helper import session_helper
from sagemaker.core.training.configs import Compute, InputData, OutputDataConfig, SourceCode
from sagemaker.train.model_trainer import Mode, ModelTrainer

import tensortap.sdk
from tensortap.sdk import add_debugger

HOOK = DebuggerHookConfig("out", collection_configs=[CollectionConfig("gradients", {"save_interval": "1"})])
RULES = [
    Rule.sagemaker(rule_configs.dead_relu()),
    Rule.custom("Own", "unused", "ml.m5.large", 1, source=OWN_RULE, rule_to_invoke="sees_steps"),
]
STOP = [Rule.sagemaker(rule_configs.exploding_tensor(), actions=rule_configs.StopTraining())]
CODE = SourceCode(source_dir=SOURCE, entry_script="train.py")


def local(name, **arguments):
    os.mkdir(name)
    return ModelTrainer(
        training_mode=Mode.LOCAL_CONTAINER,
        compute=Compute(instance_type="local_cpu", instance_count=1),
        base_job_name=name,
        local_container_root=os.path.abspath(name),
        **{"training_image": IMAGE, "source_code": CODE, **arguments},
    )


trainer = local("completed")
data = InputData(channel_name="data", data_source=SOURCE)
launch("completed", lambda: trainer.train([data]), add_debugger(trainer, HOOK, RULES))

trainer = local("stopped", hyperparameters=ENDLESS)
launch("stopped", lambda: trainer.train(), add_debugger(trainer, tensortap.sdk.DebuggerHookConfig(BUCKET), STOP))

for name, mishap in (("failed", "raise"), ("killed", "kill")):
    trainer = local(name, hyperparameters={"mishap": mishap})
    debugger = add_debugger(trainer)
    launch(name, trainer.train, debugger)

page = {**globals(), "ModelTrainer": lambda **given: local("documented", **given)}
exec(Path("page.py").read_text(), page)
note("the docs", page["trial"].status)

# With no help from the client at all.
Path("config").mkdir()
Path("config/debug.json").write_text(json.dumps({"S3OutputPath": f"{BUCKET}/alone"}))
variables = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
variables["AWS_ENDPOINT_URL"] = variables["AWS_ENDPOINT_URL_S3"] = os.environ["S3_FROM_CONTAINERS"]
variables["TENSORTAP_CONFIG"] = "/opt/ml/input/data/config/debug.json"
trainer = local("alone", hyperparameters={"mishap": "raise"}, environment=variables)
note(
    "alone", error_of(lambda: trainer.train([InputData(channel_name="config", data_source=os.path.abspath("config"))]))
)

session_helper.sts_regional_endpoint = lambda region: os.environ["AWS_ENDPOINT_URL"]  # it ignores that variable


def far(name, spot=None, **arguments):
    return ModelTrainer(
        training_image=image_uris.retrieve("pytorch", "us-east-1", "2.6", None, "ml.m5.large", image_scope="training"),
        source_code=CODE,
        role=ROLE,
        base_job_name=name,
        sagemaker_session=session_helper.Session(default_bucket="offline"),
        compute=Compute(instance_type="ml.m5.large", instance_count=1, enable_managed_spot_training=spot),
        output_data_config=OutputDataConfig(s3_output_path=BUCKET),
        **arguments,
    )


trainer = far("far", hyperparameters=ENDLESS)
launch("on SageMaker", lambda: trainer.train(logs=False), add_debugger(trainer, rules=STOP))

trainer = far("spot", spot=True, hyperparameters={"steps": 6})
launch("spot", lambda: trainer.train(logs=False), add_debugger(trainer))
