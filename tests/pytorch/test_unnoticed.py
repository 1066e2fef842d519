"""What a script can see of the process is as without us: its stack, its profiler, its memory and its signals."""

import json
import re
from pathlib import Path

import pytest

from tensortap.injector import startup
from tests.pytorch.running import EVERYTHING, HEALTH, assert_statistics

CONFIGS = pytest.mark.parametrize("config", [HEALTH, EVERYTHING], ids=["health", "everything"])


@CONFIGS
def test_the_stack_is_no_deeper(forked, config):
    script = """
        import inspect
        class Tree(nn.Module):
            def __init__(self):
                super().__init__()
                self.cell = nn.Linear(6, 6)
            def forward(self, x, depth):
                if depth:
                    return self(self.cell(x).tanh(), depth - 1)
                print(len(inspect.stack(0)))
                return x
        model = Tree()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(4):
            model(batch()[0], 200).sum().backward()
            optimizer.step()
    """
    watched = forked.source(script, config=config)
    assert (watched.stdout, watched.said) == (forked.source(script).stdout, [])


def test_the_profiler_sees_none_of_our_work(forked):
    script = """
        import collections, json
        model = Net()
        optimizer = torch.optim.Adam(model.parameters())
        optimizer.zero_grad()  # it imports a module, which PyTorch's profiler may crash on
        with torch.profiler.profile(with_stack=True) as profile:
            for step in range(5):
                optimizer.zero_grad()
                model(batch()[0]).pow(2).mean().backward()
                optimizer.step()
        events = profile.profiler.kineto_results.events()
        training = next(event.start_thread_id() for event in events if event.name().startswith("aten::"))
        # The sampler's thread has a row of its own, if it happens to wake meanwhile.
        names = [event.name() for event in events if event.start_thread_id() == training]
        print(json.dumps([collections.Counter(name for name in names if name.startswith("aten::")), len(names)]))
    """
    watched = forked.source(script, config=HEALTH)
    operators, events = json.loads(watched.stdout)
    plain_operators, plain_events = json.loads(forked.source(script).stdout)
    assert (operators, watched.said) == (plain_operators, [])
    assert events < 1.5 * plain_events  # our wrappers themselves are on the stack
    assert watched.trial.tensor("fc1_output_0").steps()[:3] == [0, 1, 2]


@CONFIGS
@pytest.mark.parametrize("ending", ["pass", "model(batch()[0])", "model(batch()[0]).sum().backward()"])
def test_a_model_is_freed_when_the_script_drops_it(forked, config, ending):
    script = f"""
        import gc, time, weakref
        torch.optim.Adam([torch.zeros(1, requires_grad=True)])
        gc.disable()
        def fold():
            model = Net()
            Truth().train(model)
            {ending}
            return weakref.ref(model), weakref.ref(model.fc1.weight), weakref.ref(model.fc2.weight)
        def is_freed(kept):
            if kept() is not None:
                time.sleep(0.2)  # under a library's audit hook, the sampler may be in the middle of a stack
            return kept() is None
        print([[is_freed(kept) for kept in fold()] for _ in range(3)])
    """
    run = forked.source(script, config=config)
    assert (run.stdout, run.said) == (f"{[[True] * 3] * 3}\n", [])


@pytest.mark.parametrize(
    "handler",
    ["handler", "functools.partial(handler, 0)", "Handler()", "uninstalling"],
)
def test_what_a_signal_handler_raises_inside_our_code_reaches_the_script(forked, handler):
    script = f"""
        import functools, signal
        def handler(*_):
            raise TimeoutError
        class Handler:
            def __call__(self, number, frame):
                raise TimeoutError
        def uninstalling(number, frame):
            del number, frame
            signal.signal(signal.SIGUSR1, signal.SIG_DFL)
            raise TimeoutError
        signal.signal(signal.SIGUSR1, {handler})
        def interrupt(frame, event, argument):
            if frame.f_code.co_name == "read" and "tensortap" in frame.f_code.co_filename:
                signal.raise_signal(signal.SIGUSR1)
        truth, model = Truth(), Net()
        optimizer = truth.train(model, steps=[0])
        sys.settrace(interrupt)
        try:
            truth.train(model, optimizer)
        except TimeoutError:
            print("checkpointed")
    """
    run = forked.source(script, config=EVERYTHING)
    assert (run.stdout, run.said, run.trial.status) == ("checkpointed\n", [], "completed")


def test_private_names_of_pytorch_are_in_one_module():
    private = re.compile(r"torch(\.\w+)*\._[a-zA-Z]|[\w)\]]\._(version|modules|parameters|buffers|base|sequence_nr)\b")
    injector = Path(startup.__file__).parent
    files = [*injector.glob("torch/**/*.py"), *injector.glob("hooks/pytorch/*.py")]
    using = {file.name for file in files if private.search(re.sub(r"\b(self|entry)\._", "", file.read_text()))}
    assert using == {"private.py"}


@pytest.mark.parametrize(
    ("name", "feature"),
    [
        ("_C._autograd._get_sequence_nr", "Placing a NaN by the autograd graph"),
        ("_C._are_functorch_transforms_active", "Recording under PyTorch's modes and transforms"),
        ("_C._dynamo.eval_frame.set_eval_frame", "Recording beside torch.compile"),
    ],
)
def test_a_missing_private_name_costs_only_its_feature(forked, name, feature):
    owner, _, attribute = name.rpartition(".")
    script = f"""
        from tensortap.injector import startup
        found = torch.{name}
        delattr(torch.{owner}, {attribute!r})
        os.environ["TENSORTAP_CONFIG"] = "config.json"
        startup.start()
        setattr(torch.{owner}, {attribute!r}, found)
        sys.argv[1:] = ["train"]
        main({{"train": lambda truth: truth.train(Net())}})
    """
    run = forked.source(script, config=HEALTH, env={"TENSORTAP_CONFIG": ""})
    assert_statistics(run.trial, run.truth())
    assert [(gap.what, name in gap.reason) for gap in run.trial.gaps] == [(feature, True)]


def test_a_graph_that_no_backward_pass_uses_is_not_kept(forked):
    script = """
        import gc, weakref
        gc.disable()
        model, outputs = Net(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(30):
            prediction, unused = model(batch()[0]), model(batch()[0])
            outputs.append(weakref.ref(unused))
            (prediction - unused.detach()).pow(2).mean().backward()
            optimizer.step()
        print(sum(output() is not None for output in outputs))
    """
    assert forked.source(script, config=HEALTH).stdout == "1\n"
