"""The older style, a trial on S3, a rule that stops training, and trainers that cannot go on."""

import os
import signal
import time
import warnings
from pathlib import Path

import parts
import ray
import torch
from torch import nn

from tensortap.sdk import DebuggerHookConfig, Rule, rule_configs
from tensortap.sdk.ray import TorchTrainer, TrainingOperator


class Older(TrainingOperator):
    def setup(self, config):
        names = ("model", "models", "optimizer", "optimizers", "scheduler", "schedulers", "criterion")
        self.handed = {name: type(getattr(self, name)).__name__ for name in names}
        self.handed["batches"] = [len(self.train_loader), len(self.validation_loader)]

    def train_epoch(self, iterator, info):
        if info.get("poisoned"):
            self.model.module.fc1.weight.data[0, 0] = float("nan")
        return super().train_epoch(iterator, info)

    def train_batch(self, batch, batch_info):
        time.sleep(0.05 * batch_info.get("poisoned", False))
        return super().train_batch(batch, batch_info)


def make_data(config):
    """Two workers that were in here at once would find the file."""
    with Path("downloading").open("x"):
        time.sleep(0.3)
    Path("downloading").unlink()
    return parts.loaders(2)


def lengthen(operator):
    operator.register_data(train_loader=torch.utils.data.DataLoader(parts.data(20000), 4))


ray.init(num_cpus=2, include_dashboard=False)
seen = {"expected": parts.single_process(2)}
with warnings.catch_warnings(record=True) as warned:
    warnings.simplefilter("always")
    trainer = TorchTrainer(
        training_operator_cls=Older,
        model_creator=lambda config: parts.Net(),
        optimizer_creator=lambda model, config: parts.sgd(model),
        scheduler_creator=lambda optimizer, config: parts.halving(optimizer),
        data_creator=make_data,
        loss_creator=nn.CrossEntropyLoss,
        scheduler_step_freq="manual",
        num_workers=2,
        use_tqdm=True,
        apex_args={"opt_level": "O1"},
        debugger_hook_config=DebuggerHookConfig("s3://offline/runs"),
        rules=[Rule.diagnosis("non_finite", actions=rule_configs.StopTraining())],
    )
seen["warnings"] = [str(warning.message) for warning in warned]
with trainer:
    seen["handed"] = trainer.apply_all_operators(lambda operator: operator.handed)
    trainer.train()
    trainer.update_scheduler(trainer.validate()["val_loss"])
    seen["trained"] = {**trainer.train(), "weights": parts.weights(trainer.get_model())}
    seen["rules before"] = trainer.rule_job_summary()
    trainer.apply_all_operators(lengthen)
    seen["stopped"] = parts.refusal(trainer.train, info={"poisoned": True})
    seen["steps"] = trainer.apply_all_operators(lambda operator: operator.global_step)
    seen["stopped again"] = parts.refusal(trainer.train)
seen["rules"], seen["trial"] = trainer.rule_job_summary(), trainer.latest_job_debugger_artifacts_path()

plain = TrainingOperator.from_creators(
    lambda config: parts.Net(),
    lambda model, config: parts.sgd(model),
    lambda config: parts.loaders(1)[0],
    nn.CrossEntropyLoss,
)
seen["too many"] = parts.refusal(
    TorchTrainer, training_operator_cls=plain, num_cpus_per_worker=3, start_timeout_s=1, debugger_hook_config=False
)
alone = TorchTrainer(training_operator_cls=plain)
seen["alone"], seen["alone's trial"] = alone.train(), alone.latest_job_debugger_artifacts_path()
seen["no loader"] = parts.refusal(alone.validate)
os.kill(alone.apply_all_workers(os.getpid)[0], signal.SIGKILL)
seen["no retries"] = parts.refusal(alone.train, max_retries=0)
parts.report(seen)  # and the trainer is not shut down
