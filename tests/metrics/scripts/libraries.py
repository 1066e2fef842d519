"""Logs through each trainer and tracker, and writes to seen.json what those received.

With `watch`, each case but the last is recorded to a folder of its name. The last is left to injection.
"""

import json
import random
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np

np.random.seed(11)  # before any framework is imported

import lightning  # noqa: E402
import mlflow  # noqa: E402
import tensorboardX  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
import wandb  # noqa: E402
from lightning.pytorch.loggers import MLFlowLogger, TensorBoardLogger, WandbLogger  # noqa: E402
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator  # noqa: E402
from torch import nn  # noqa: E402
from torch.utils.data import DataLoader, TensorDataset  # noqa: E402
from torch.utils.tensorboard import SummaryWriter  # noqa: E402

from tensortap.sdk import record  # noqa: E402

SECRET = "hunter2-Zq81x"
seen = {}
mlflow.set_tracking_uri(Path("mlruns").absolute().as_uri())


def data(rows):
    x = torch.randn(rows, 8)
    return x, x[:, :4].argmax(1)


def board(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {tag: [[one.step, one.value] for one in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def by_hand():
    torch.manual_seed(1)
    x, y = data(64)
    model = nn.Linear(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    writer, other = SummaryWriter("by_hand_board"), tensorboardX.SummaryWriter("by_hand_x")
    run = wandb.init(config={"width": 8, "db_password": SECRET})
    run_id = mlflow.start_run().info.run_id
    mlflow.log_params({"depth": 1})
    losses = []
    for step in range(12):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        writer.add_scalar("before_update", loss, step)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        writer.add_scalar("everywhere", loss.item(), step)
        wandb.log({"everywhere": loss, "nested": {"value": np.float32(step)}, "text": "a", "row": [1, 2]})
        mlflow.log_metric("everywhere", loss.item(), step=step)
        if step % 4 == 3:
            writer.add_scalars("pair", {"a": step, "b": -step}, step // 4)
            other.add_scalar("x", step, step)
            mlflow.log_metrics({"batch": step * 2, "learning_rate": 7}, step=step // 4)
    for step in (2, 5):
        mlflow.log_metric("afterwards", step / 2, step=step)
    writer.close()
    history = mlflow.MlflowClient().get_metric_history(run_id, "everywhere")
    summary = run.summary["everywhere"]
    mlflow.end_run()
    run.finish()
    return {
        "losses": losses,
        "board": board("by_hand_board"),
        "mlflow": [one.value for one in history],
        "wandb": summary,
    }


class Lit(lightning.LightningModule):
    def __init__(self, width=16):
        super().__init__()
        self.save_hyperparameters()
        self.body, self.head = nn.Linear(8, width).requires_grad_(False), nn.Linear(width, 4)
        self.losses = []

    def forward(self, x):
        return self.head(self.body(x))

    def training_step(self, batch, number):
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss, on_epoch=True)
        if self.global_step % 4 == 0:
            self.log("seldom", float(self.global_step))
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch, number):
        self.log("val_acc", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.head.parameters(), lr=0.05)


def with_lightning():
    torch.manual_seed(2)
    loaders = [DataLoader(TensorDataset(*data(rows)), 8) for rows in (40, 24)]
    loggers = [TensorBoardLogger("lit"), WandbLogger(), MLFlowLogger(tracking_uri=mlflow.get_tracking_uri())]
    model = Lit()
    options = {"enable_progress_bar": False, "enable_checkpointing": False, "enable_model_summary": False}
    lightning.Trainer(max_epochs=3, logger=loggers, log_every_n_steps=2, **options).fit(model, *loaders)
    wandb.finish()
    return {"losses": model.losses, "board": board(loggers[0].log_dir)}


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 4)

    def forward(self, x, labels):
        logits = self.layer(x)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


class OwnCallback(transformers.TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        if wandb.run and "loss" in logs:
            wandb.log({"doubled_loss": 2 * logs["loss"]})


def with_trainer(name, ignored_from=None, **arguments):
    torch.manual_seed(3)
    x, y = data(120)
    if ignored_from:
        y[ignored_from : ignored_from + 8] = -100
    rows = [{"x": one, "labels": label} for one, label in zip(x, y, strict=True)]
    arguments = transformers.TrainingArguments(
        name,
        per_device_train_batch_size=8,
        num_train_epochs=1,
        learning_rate=0.05,
        logging_steps=4,
        save_strategy="no",
        disable_tqdm=True,
        seed=9,
        hub_token=SECRET,
        **arguments,
    )
    trainer = transformers.Trainer(
        Classifier(),
        arguments,
        train_dataset=rows[:96],
        eval_dataset=rows[96:],
        compute_metrics=lambda found: {"accuracy": (found.predictions.argmax(1) == found.label_ids).mean()},
        callbacks=[OwnCallback()],
    )
    trainer._get_train_sampler = lambda *_: range(96)
    trainer.train()
    trainer.evaluate()
    wandb.finish()
    times = ("runtime", "per_second")
    return [{key: one[key] for key in one if not key.endswith(times)} for one in trainer.state.log_history]


random.seed(12)
cases = {
    "by_hand": by_hand,
    "lightning": with_lightning,
    "hidden_nan": lambda: with_trainer("hf_nan", 40, report_to="none"),
    "hidden_in_evaluation": lambda: with_trainer("hf_eval", 96, report_to="none"),
}
for name, case in cases.items():
    with record(name) if "watch" in sys.argv else nullcontext():
        seen[name] = case()
trackers = ["tensorboard", "wandb", "mlflow"]
seen["trainer"] = with_trainer("hf", eval_strategy="steps", eval_steps=6, report_to=trackers)
Path("seen.json").write_text(json.dumps(seen))
