"""Trains a classifier of 8x8 digits in two Ray workers, and records both."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tensortap.sdk.ray import TorchTrainer, TrainingOperator
from tensortap.trials import create_trial


class Digits(TrainingOperator):
    def setup(self, config):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
        optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"], momentum=0.9)
        self.model, self.optimizer, self.criterion = self.register(
            models=model, optimizers=optimizer, criterion=nn.CrossEntropyLoss()
        )
        digits = load_digits()
        images, labels = torch.tensor(digits["data"] / 16, dtype=torch.float32), torch.tensor(digits["target"])
        self.register_data(
            train_loader=DataLoader(TensorDataset(images[:1500], labels[:1500]), batch_size=25, shuffle=True),
            validation_loader=DataLoader(TensorDataset(images[1500:], labels[1500:]), batch_size=100),
        )


def main():
    with TorchTrainer(training_operator_cls=Digits, num_workers=2, config={"lr": 0.1}) as trainer:
        for epoch in range(3):
            trained, validated = trainer.train(), trainer.validate()
            print(f"epoch {epoch}: loss {trained['train_loss']:.4f}, accuracy {validated['val_accuracy']:.1%}")

    trial = create_trial(trainer.latest_job_debugger_artifacts_path())
    print(f"{trial.status}: {len(trial.tensor_names())} tensors from {' and '.join(trial.workers())}")


if __name__ == "__main__":
    main()
