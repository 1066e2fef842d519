"""Runs train.py, unedited, under an estimator, and reads back what was recorded.

With `--instance-type local --out s3://bucket/runs`, it trains in Docker and records to S3.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

from smdebug import modes
from tensortap.sdk import CollectionConfig, DebuggerHookConfig, PyTorch
from tensortap.trials import create_trial

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--instance-type", default="process", choices=["process", "local"])
parser.add_argument("--out", default="trials-out", help="a folder or an s3:// path")
args = parser.parse_args()

estimator = PyTorch(
    entry_point=Path(__file__).with_name("train.py"),
    instance_type=args.instance_type,
    hyperparameters={"epochs": 5},
    output_path=args.out,
    debugger_hook_config=DebuggerHookConfig(
        hook_parameters={"save_interval": 25},
        collection_configs=[CollectionConfig("weights"), CollectionConfig("gradients"), CollectionConfig("layers")],
    ),
)
with tempfile.TemporaryDirectory() as data:
    digits = load_digits()
    np.savez(Path(data, "digits.npz"), data=digits.data, target=digits.target)
    estimator.fit({"train": data})

trial = create_trial(estimator.latest_job_debugger_artifacts_path())
print(f"\nThe job {trial.status} and recorded {len(trial.tensor_names())} tensors. Read back from its trial:\n")
print("step    loss  |fc1 weight|  |fc1 gradient|  ReLU outputs at 0")
names = ("CrossEntropyLoss_output_0", "Net_fc1.weight", "gradient/Net_fc1.weight", "relu_output_0")
for step in trial.tensor("Net_fc1.weight").steps(mode=modes.TRAIN):
    loss, weight, gradient, relu = (trial.tensor(name).value(step, mode=modes.TRAIN) for name in names)
    print(
        f"{step:4d}  {loss.item():6.4f}  {np.linalg.norm(weight):12.4f}  {np.linalg.norm(gradient):14.4f}"
        f"  {np.mean(relu == 0):17.0%}"
    )
print(f"\nNext: {Path(sys.executable).with_name('tensortap')} ls {trial.path}")
