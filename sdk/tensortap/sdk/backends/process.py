"""instance_type="process": the job runs in this Python environment, with a temporary folder for /opt/ml."""

from __future__ import annotations

import shutil
from pathlib import Path

from tensortap.containers.contract.hosts import Hosts
from tensortap.containers.contract.layout import Layout
from tensortap.containers.supervisor.signals import Signals
from tensortap.containers.train import train
from tensortap.core.errors import ConfigError
from tensortap.sdk.backends import Backend, JobSettings, local, runner, staging, tensorboard
from tensortap.sdk.job import TrainingJob
from tensortap.sdk.plan import JobPlan


class ProcessBackend(Backend):
    uses_image = False

    def validate(self, settings: JobSettings) -> None:
        if settings.hosts > 1:
            raise ConfigError(
                f'instance_count is {settings.hosts}, but instance_type="process" is one host. Use "local", or '
                'several workers on this one: distribution={"torch_distributed": {"enabled": True, '
                '"processes_per_host": 2}}.'
            )

    def start(self, plan: JobPlan) -> TrainingJob:
        return local.start(plan, __name__, self.session)


def _execute(plan: JobPlan, layout: Layout, signals: Signals) -> int:
    trial = staging.trial_folder(plan, layout)
    checkpoints = staging.checkpoint_folder(plan, layout)
    staging.write_configs(plan, layout, Hosts(interface="lo"), trial, checkpoints)
    for inside, outside in staging.local_channels(plan, layout).items():
        if Path(outside).is_dir():
            shutil.rmtree(inside)
        inside.symlink_to(outside)
    with tensorboard.delivered(plan) as board:
        told = tensorboard.announce(plan, layout, board, layout) if board else {}
        return train(layout, signals, {**staging.variables(plan), **told}).exit_code


if __name__ == "__main__":
    runner.main(_execute)
