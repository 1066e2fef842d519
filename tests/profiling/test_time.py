"""Where a step's time goes. Each script waits for a known time, or times itself."""

import json
import re

import pytest

from tensortap.core.errors import TensortapError
from tensortap.trials.profile.summary import profile
from tests.profiling.support import marked, problems, write
from tests.support.cli import tensortap, tensortap_json

SLOW_DATA = """
    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return len(X)
        def __getitem__(self, index):
            return self.decode(index), Y[index]
        def decode(self, index):
            time.sleep(0.02)  # here
            return X[index]
    if __name__ == "__main__":
        train(24, batches=DataLoader(Rows(), 4, {}))
"""
SLOW_WRITER = """
import time
class SummaryWriter:
    def add_scalar(self, tag, scalar_value, global_step=None):
        time.sleep(0.08)
    add_scalars = add_scalar
"""


def test_phases_are_those_that_the_script_measures_and_the_command_shows_them(forked, tmp_path):
    script = write(
        tmp_path,
        """
        import collections, json
        spent = collections.Counter()
        def wait(phase, seconds):
            began = time.perf_counter()
            time.sleep(seconds)
            spent[phase] += (time.perf_counter() - began) * started
        class Rows(torch.utils.data.Dataset):
            def __init__(self, phase):
                self.phase = phase
            def __len__(self):
                return 21 if self.phase == "data" else 2
            def __getitem__(self, index):
                wait(self.phase, 0.03)
                return X[index], Y[index]
        class State:
            def __reduce__(self):
                wait("checkpoint", 0.15)
                return dict, ()
        def log():
            wait("script", 0.02)
        model.register_forward_hook(lambda *_: wait("forward" if model.training else "evaluation", 0.02))
        model[0].weight.register_hook(lambda _: wait("backward", 0.04))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        optimizer.register_step_pre_hook(lambda *_: wait("update", 0.01))
        started, validation = False, DataLoader(Rows("evaluation"))
        for step, (x, y) in enumerate(DataLoader(Rows("data"))):
            log()
            if step % 4 == 0:
                with torch.no_grad():
                    model.eval()
                    [model(x) for x, _ in validation]
                    model.train()
                torch.save(State(), "state.pt")
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            started = True
        print(json.dumps(spent))
        """,
    )
    run = forked(script, config={})
    (worker,) = tensortap_json("profile", run.folder / "trial", "--trace", tmp_path / "trace.json")["workers"]
    found = {phase: one["seconds"] for phase, one in worker["phases"].items()}
    for phase, seconds in json.loads(run.stdout).items():
        # PyTorch's own work comes on top, and samples divide the last two.
        assert 0.6 * seconds < found[phase] < 1.5 * seconds + 0.3, phase
        assert found[phase] >= seconds or phase in ("checkpoint", "script"), phase
    assert (worker["steps"], worker["clock"], worker["functions"][0]["function"]) == (21, "host", "wait")
    assert sum(one["share"] for one in worker["phases"].values()) == pytest.approx(1)

    slices = [one for one in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if one["ph"] == "X"]
    (step,) = (one for one in slices if one["name"] == "step 7")
    inside = [one for one in slices if one["tid"] == 1 and step["ts"] <= one["ts"] < step["ts"] + step["dur"]]
    assert {"data", "forward", "backward", "update"} <= {one["name"] for one in inside}
    assert all(one["ts"] + one["dur"] <= step["ts"] + step["dur"] for one in inside)
    text = tensortap("profile", run.folder / "trial").stdout
    assert re.search(r"^waiting for data +[\d.]+ ms \([\d.]+%\)", text, re.MULTILINE)
    assert "wait at job.py:" in text


@pytest.mark.parametrize("workers", ["", "num_workers=1", "num_workers=1, multiprocessing_context='spawn'"])
def test_a_slow_loader_is_named_in_whichever_process_it_runs(forked, tmp_path, workers):
    script = write(tmp_path, SLOW_DATA.format(workers))
    finding = problems(forked(script, config={}).trial)["slow_data_loading"]
    assert finding.where == f"decode at {marked(script)}"
    assert re.match(r"Waiting for data takes \d\d% of each step .* would save up to", finding.message)


@pytest.mark.parametrize("workers", [0, 1])
def test_python_is_blamed_and_not_the_call_after_it_that_lets_go_of_the_gil(forked, tmp_path, workers):
    code = f"""
        class Rows(torch.utils.data.Dataset):
            def __len__(self):
                return len(X)
            def encode(self):
                until = time.thread_time() + 0.002
                while time.thread_time() < until: pass  # here
            def __getitem__(self, index):
                self.encode()
                return torch.tensor(X[index].tolist()), Y[index]
        sys.setswitchinterval(0.007)
        train(40, batches=DataLoader(Rows(), 32, num_workers={workers}))
        print(min(sum(range(99_999)) and sys.getswitchinterval() for _ in range(99)))
    """
    script = write(tmp_path, code)
    run = forked(script, config={})
    assert problems(run.trial)["slow_data_loading"].where == f"encode at {marked(script)}"
    assert float(run.stdout) == pytest.approx(0.007)


@pytest.mark.parametrize("work", ["while time.thread_time() < until: pass", "sum(range(500_000))"])
def test_work_that_holds_the_gil_gets_its_share_beside_work_that_does_not(forked, tmp_path, work):
    code = f"""
        spent = 0
        def holding():
            until = time.thread_time() + 0.002
            {work}
        def extra(step):
            global spent
            began = time.perf_counter()
            holding()
            spent += time.perf_counter() - began
            time.sleep(0.004)
        train(1)
        began = time.perf_counter()
        train(300, extra)
        print(spent / (time.perf_counter() - began))
    """
    run = forked(write(tmp_path, code), config={})
    shares = (one["share"] for one in profile(run.trial).workers[0]["functions"] if one["function"] == "holding")
    assert 0.4 < sum(shares) / float(run.stdout) < 2


def test_a_prefetching_thread_is_blamed_and_not_the_wait_for_it(forked, tmp_path):
    script = write(
        tmp_path,
        """
        import queue, threading
        ready = queue.Queue(2)
        def produce():
            while True:
                time.sleep(0.08)  # here
                ready.put((X[:32], Y[:32]))
        threading.Thread(target=produce, daemon=True).start()
        train(24, batches=iter(ready.get, None))
        """,
    )
    assert [one.where for one in problems(forked(script, config={}).trial).values()] == [f"produce at {marked(script)}"]


@pytest.mark.parametrize(
    ("rule", "body"),
    [
        ("slow_code", "time.sleep(0.08)"),
        ("steps_get_slower", "time.sleep(0.006 * step)"),
        ("slow_checkpoints", "torch.save(Slow(), 'state.pt')"),
    ],
)
def test_slow_work_in_the_loop_is_named(forked, tmp_path, rule, body):
    script = write(
        tmp_path,
        f"""
        class Slow:
            def __reduce__(self):
                return time.sleep(0.08) or (dict, ())
        def extra(step):
            {body}  # here
        train(32, extra)
        """,
    )
    found = problems(forked(script, config={}).trial)
    assert list(found) == [rule]
    assert marked(script) in found[rule].message


def test_an_evaluation_after_every_step_is_named(forked, tmp_path):
    code = """
        def evaluate(step):
            model.eval()
            with torch.no_grad():
                for x in X[:64].split(32):
                    model(x)
                    time.sleep(0.05)  # here
            model.train()
        train(32, evaluate)
    """
    script = write(tmp_path, code)
    found = problems(forked(script, config={}).trial)
    assert [(rule, one.where) for rule, one in found.items()] == [("slow_evaluation", f"evaluate at {marked(script)}")]


def test_time_in_a_library_that_we_patch_is_the_scripts(forked, tmp_path):
    package = tmp_path / "site-packages" / "tensorboardX"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "writer.py").write_text(SLOW_WRITER)
    code = f"""
        sys.path.insert(0, {str(package.parent)!r})
        from tensorboardX.writer import SummaryWriter
        def log(step):
            SummaryWriter().add_scalar("step", step, step)  # here
        train(32, log)
    """
    script = write(tmp_path, code)
    trial = forked(script, config={}).trial
    assert len(trial.tensor("scalar/step").steps()) > 30
    assert [one.where for one in problems(trial).values()] == [f"log at {marked(script)}"]


def test_a_slow_start_is_named(forked, tmp_path):
    script = write(tmp_path, "def prepare():\n    time.sleep(12)  # here\nprepare()\ntrain(16)")
    found = problems(forked(script, config={}).trial)
    assert [(rule, one.where) for rule, one in found.items()] == [("slow_start", f"prepare at {marked(script)}")]


def test_a_loader_that_takes_most_of_a_tiny_step_is_no_problem(forked, tmp_path):
    script = write(tmp_path, "train(64, batches=DataLoader(torch.utils.data.TensorDataset(X, Y), 64, shuffle=True))")
    trial = forked(script, config={}).trial
    assert profile(trial).workers[0]["phases"]["data"]["share"] > 0
    assert problems(trial) == {}


def test_recompilation_is_counted_with_its_reason(forked, tmp_path):
    script = write(
        tmp_path,
        """
        compilations = []
        @torch.compile(backend=lambda graph, inputs: compilations.append(1) or graph.forward)  # here
        def scaled(x, name):
            return x * len(name)
        train(7, lambda step: scaled(X, "a" * (step + 1)))
        print(len(compilations))
        """,
    )
    run = forked(script, config={})
    (found,) = profile(run.trial).workers[0]["recompilations"]
    assert (found["function"], found["count"]) == (f"scaled at {marked(script)}", int(run.stdout))
    assert "name" in found["reason"]
    assert found["reason"] in problems(run.trial)["recompilation"].message


def test_a_range_of_steps_runs_pytorchs_profiler_until_the_scripts_own_starts(forked, tmp_path):
    script = write(
        tmp_path,
        """
        train(6)
        with torch.profiler.profile() as own:
            train(2)
        print(sum(event.name == "aten::relu" for event in own.events()))
        """,
    )
    for steps, profiled in ((2, 2), (50, 3)):
        run = forked(script, config={"HookParameters": {"profile_start_step": 3, "profile_steps": steps}})
        (trace,) = (run.folder / "trial/tensorboard/profile").iterdir()
        names = [event["name"] for event in json.loads(trace.read_text())["traceEvents"]]
        assert (names.count("aten::relu"), run.stdout, run.said) == (profiled, "2\n", [])


def test_with_the_profile_off_nothing_is_patched_or_sampled_and_the_reason_is_given(forked, tmp_path):
    script = write(tmp_path, "import faulthandler\ntrain(3)\nprint(type(faulthandler.enable).__name__)")
    run = forked(script, config={"HookParameters": {"profile": False}})
    assert (run.stdout, run.trial.events("stack_samples")) == ("builtin_function_or_method\n", [])
    with pytest.raises(TensortapError, match="Set profile to true"):
        profile(run.trial)
