"""Runs a script's programs under whichever smdebug is installed, and keeps what that smdebug's own reader then gives.

    python SCRIPT [PROGRAM...]

A program takes its `out_dir` and returns its hook. `PROGRAM.pickle` gets the trial as plain data.
"""

import os
import pickle
import sys

sys.path += os.environ.get("PEER_PACKAGES", "").split()  # what the real one needs besides a framework

PROGRAMS = {}
REDUCTIONS = ("min", "max", "mean", "std", "variance", "sum", "l1", "l2")


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def attempt(read):
    from smdebug.exceptions import SMDebugError

    try:
        return read()
    except SMDebugError:
        return None


def saved_at(tensor, step):
    value = attempt(lambda: tensor.value(step))
    if value is not None:
        return {"value": (str(value.dtype), value.shape, value.tolist())}
    reductions = {key: float(number) for key, number in tensor.reduction_values(step).items()}
    return {"reductions": reductions} if reductions else {"shape": tuple(tensor.shape(step))}


def as_data(out_dir):
    from smdebug.trials import create_trial

    trial = create_trial(out_dir)
    names = trial.tensor_names()
    return {
        "steps": {step: (trial.mode(step).name, trial.mode_step(step)) for step in trial.steps()},
        "modes": {mode.name: trial.steps(mode) for mode in trial.modes()},
        "workers": trial.workers(),
        "collections": {name: sorted(trial.tensor_names(collection=name)) for name in trial.collections()},
        "tensors": {
            name: {step: saved_at(trial.tensor(name), step) for step in trial.tensor(name).steps()} for name in names
        },
    }


def main():
    import smdebug

    for name in sys.argv[1:] or PROGRAMS:
        PROGRAMS[name](os.path.abspath(name)).close()
        with open(f"{name}.pickle", "wb") as file:
            pickle.dump({**as_data(os.path.abspath(name)), "version": smdebug.__version__}, file)
