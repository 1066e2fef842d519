from tensortap.trials.rules import Finding, need, rule


@rule(need("weights", reductions=["l2"], save_interval=1))
def sees_steps(trial):
    if trial.has_tensor("Sequential_0.weight") and len(trial.tensor("Sequential_0.weight").series("l2")[0]) == 6:
        yield Finding("It saw six norms.")
