"""Two workers in the newer style, which meet with one mishap after another."""

import os
import signal
from pathlib import Path

import parts
import ray
import torch
from torch import nn

from tensortap.sdk import CollectionConfig, DebuggerHookConfig
from tensortap.sdk.ray import TorchTrainer, TrainingOperator


class Operator(TrainingOperator):
    def setup(self, config):
        model = parts.Net()
        optimizer = parts.sgd(model)
        self.model, self.optimizer, self.criterion, self.scheduler = self.register(
            models=model, optimizers=optimizer, criterion=nn.CrossEntropyLoss(), schedulers=parts.halving(optimizer)
        )
        train, validation = parts.loaders(config["workers"])
        self.register_data(train_loader=train, validation_loader=validation)
        torch.manual_seed(self.world_rank)
        self.notes = []

    def train_batch(self, batch, batch_info):
        mishap = Path(batch_info.get("mishap", "none"))
        if self.world_rank == 1 and batch_info["batch_idx"] == 2 and mishap.exists():
            mishap.unlink()
            if mishap.name == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise ValueError("a bad batch")
        self.notes.append({**batch_info, "drawn": torch.rand(()).item()})
        with self.timers.record("mine"):
            return {**super().train_batch(batch, batch_info), "rank": self.world_rank}

    def state_dict(self):
        return {"notes": self.notes}

    def load_state_dict(self, state_dict):
        self.notes = state_dict["notes"]


def epoch(**arguments):
    trained = trainer.train(**arguments)
    return {"train": trained, "validate": trainer.validate(profile=True), "weights": parts.weights(trainer.get_model())}


def undisturbed_draws(rank, epochs):
    """A loader takes one seed from the generator for each pass."""
    torch.manual_seed(rank)
    drawn = []
    for _ in range(epochs):
        drawn += [torch.rand(()).item() for _ in parts.loaders(1)[0]]
        list(parts.loaders(1)[1])
    return drawn


ray.init(num_cpus=2, include_dashboard=False)
trainer = TorchTrainer(
    training_operator_cls=Operator,
    num_workers=2,
    config={"workers": 2},
    scheduler_step_freq="epoch",
    debugger_hook_config=DebuggerHookConfig(
        "runs", hook_parameters={"save_interval": 1}, collection_configs=[CollectionConfig("gradients")]
    ),
)
seen = {"expected": parts.single_process(4), "trial": trainer.latest_job_debugger_artifacts_path()}
seen["wrapped"] = trainer.apply_all_operators(lambda operator: type(operator.model).__name__)
seen["epochs"] = [epoch(profile=True, info={"num_epochs": 4})]
trainer.save("checkpoints/first.pt")
seen["epochs"].append(epoch())

Path("kill").touch()
seen["epochs"].append(epoch(info={"mishap": "kill"}))

Path("raise").touch()
seen["raised"] = parts.refusal(trainer.train, info={"mishap": "raise"})
seen["epochs"].append(epoch())
seen["notes"] = trainer.apply_all_operators(lambda operator: operator.notes)
seen["draws"] = [undisturbed_draws(rank, 4) for rank in range(2)]

trainer.load("checkpoints/first.pt")
seen["resumed"] = epoch()
seen["each"] = trainer.train(num_steps=3, reduce_results=False)
seen["foreign state"] = parts.refusal(trainer.load_state_dict, {**trainer.state_dict(), "models": []})
trainer.shutdown()
trainer.shutdown()
seen["after shutdown"] = parts.refusal(trainer.train)
seen["last epoch"] = trainer.state_dict()["epoch"]
parts.report(seen)
