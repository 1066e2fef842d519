import numpy as np

from smdebug import modes
from tensortap.trials import create_trial, diagnose
from tests.pytorch.running import assert_values

RESUME = """
    truth, model = Truth(), Net()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    saved = torch.load({checkpoint!r}) if os.path.exists({checkpoint!r}) else None
    first = saved["step"] if saved else 0
    if saved:
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    truth.train(model, optimizer, range(first, first + 5))
    torch.save(dict(step=first + 5, model=model.state_dict(), optimizer=optimizer.state_dict()), {checkpoint!r})
    truth.train(model, optimizer, range(first + 5, first + 7))
    if first == 10:
        Truth().train(model, optimizer, range(1), data=lambda: (torch.full((8, 6), torch.nan), batch()[1]))
    pickle.dump(truth.values, open("truth0.pickle", "wb"))
"""


def test_a_job_that_resumes_into_the_same_path_goes_on_from_its_checkpoint(forked, tmp_path):
    script, path = RESUME.format(checkpoint=str(tmp_path / "checkpoint")), tmp_path / "trial"
    config = {"HookParameters": {"save_all": True, "save_interval": 1}}
    runs = [forked.source(script, config={**config, "LocalPath": str(path)}) for _ in range(3)]
    for attempt, run in enumerate(runs):
        trial = create_trial(path, attempt=attempt)
        assert trial.steps(modes.TRAIN)[:7] == list(range(5 * attempt, 5 * attempt + 7))
        assert_values(trial, run.truth())
    assert (trial.attempts, trial.incident().step, diagnose(trial).findings[0].step) == (3, 17, 17)
    assert np.isnan(trial.incident().args()[0]).all()
    assert forked.source(script, config=config).trial.steps(modes.TRAIN) == list(range(7))
