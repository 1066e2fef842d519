"""The PyTorch hook of a script that is not injected. test_differential.py has what the real smdebug also does."""

import json

import pytest

from smdebug import modes
from tensortap.trials import create_trial, diagnose
from tests.hooks.running import check

IN_CODE = """
hook = smd.Hook(
    OUT,
    save_config=SaveConfig(save_steps=[0, 1, 2, 3]),
    reduction_config=ReductionConfig(reductions=["max", "mean", "variance"]),
    include_collections=["weights", "biases", "gradients", "default", "ReluActivation"],
)
hook.get_collection("ReluActivation").include(["relu*"])
hook.get_collection("ReluActivation").save_config = SaveConfig(save_steps=[4, 5, 6])
hook.get_collection("ReluActivation").reduction_config = ReductionConfig(reductions=["min"], abs_reductions=["max"])
"""
RELU = {"include_regex": "relu*", "save_steps": "4,5,6", "reductions": "min,abs_max"}
DOCUMENT = {
    "HookParameters": {"save_steps": "0,1,2,3", "reductions": "max, mean, variance"},
    "CollectionConfigurations": [
        {"CollectionName": "weights"},
        {"CollectionName": "ReluActivation", "CollectionParameters": RELU},
    ],
}
FROM_JSON = f"""
json.dump({{"LocalPath": OUT, **{DOCUMENT}}}, open("hook.json", "w"))
os.environ["SMDEBUG_CONFIG_FILE_PATH"] = "hook.json"
hook = smd.Hook.create_from_json_file()
"""
TEN_STEPS = """
hook.register_module(model := Net())
weights, inputs = [], []
model.register_forward_pre_hook(lambda *_: weights.append(model.conv1.weight.detach().clone()))
model.conv1.register_forward_hook(lambda _, __, output: inputs.append(output.detach().clone()))
train(model, 10, hook)
trial = create_trial(OUT)
assert trial.steps() == list(range(7)) and trial.status == "running"
same(trial.tensor("Net_conv1.weight").reduction_value(1, "max"), weights[1].max())
same(trial.tensor("Net_conv1.weight").reduction_value(1, "mean"), weights[1].mean())
same(trial.tensor("Net_conv1.weight").reduction_value(1, "variance"), weights[1].var(correction=0))
same(trial.tensor("relu0_input_0").reduction_value(4, "min"), inputs[4].min())  # before ReLU overwrote it
same(trial.tensor("relu0_input_0").reduction_value(4, "max", abs=True), inputs[4].abs().max())
"""


@pytest.mark.parametrize("made", [IN_CODE, FROM_JSON], ids=["in code", "from JSON"])
def test_the_same_process_reads_everything_without_close(forked, made):
    run = check(forked, f"OUT = 'trial'{made}{TEN_STEPS}")
    assert (run.trial.status, run.trial.step_count(), run.trial.gaps) == ("completed", 10, [])


def test_it_does_so_on_s3(forked, s3_bucket, s3_endpoint):
    check(forked, f"OUT = '{s3_bucket}/run'{IN_CODE}{TEN_STEPS}", env={"AWS_ENDPOINT_URL": s3_endpoint})
    assert create_trial(f"{s3_bucket}/run").status == "completed"


@pytest.mark.parametrize(
    "made",
    [
        "hook = smd.Hook('trial', save_all=True, reduction_config=ReductionConfig(save_shape=True))",
        "json.dump({'LocalPath': 'trial', 'HookParameters': {'save_all': True, 'save_shape': True}}, open('c', 'w'));"
        "hook = smd.get_hook('c', create_if_not_exists=True)",
    ],
    ids=["in code", "from JSON"],
)
def test_shapes_of_nested_modules(forked, made):
    check(
        forked,
        f"""
        {made}
        hook.register_module(model := Net())
        train(model, 1, hook)
        trial = create_trial("trial")
        assert trial.tensor("head.1.1_input_0").shape(0) == (5, 8)
        assert trial.tensor("gradient/Net_head.1.1.weight").shape(0) == (3, 8)
        whole = [name for name in trial.tensor_names() if trial.tensor(name).has_values]
        assert whole == ["cross_entropy_loss_output_0"]
        """,
    )


def test_a_reader_in_the_middle_of_a_step_loses_nothing_of_it(forked):
    check(
        forked,
        """
        hook = every_step()
        hook.register_module(model := Net())
        trial = create_trial("own")
        for step in range(3):
            output = model(torch.randn(5, 1, 4, 4))
            same(trial.tensor("Net_output_0").value(step), output)
            assert step not in (trial.tensor("gradient/Net_conv1.bias").steps() if step else [])
            output.sum().backward()
            same(trial.tensor("gradient/Net_conv1.bias").value(step), model.conv1.bias.grad)
        assert trial.steps() == [0, 1, 2] and (hook.step, hook.mode_steps[modes.GLOBAL]) == (2, 2)
        assert "Net_conv1.weight" in hook.get_collection("weights").tensor_names
        """,
    )


def test_a_hook_changes_nothing_and_is_not_part_of_the_model(forked):
    check(
        forked,
        """
        import io, pickle, warnings
        warnings.simplefilter("ignore")

        def final(hook):
            torch.manual_seed(1)
            model = Net()
            if hook:
                hook.register_module(model)
            losses = train(model, 3, hook)
            return model, (losses, [p.tolist() for p in model.parameters()], torch.rand(1).item())

        model, watched = final(hook := every_step())
        assert watched == final(None)[1]
        torch.save(model, saved := io.BytesIO())
        assert b"tensortap" not in saved.getvalue()
        x = torch.ones(1, 1, 4, 4)
        for other in (copy.deepcopy(model), torch.jit.script(model), torch.jit.trace(model, x, check_trace=False)):
            other(x)
        assert create_trial("own").step_count() == 3
        assert copy.deepcopy(hook) is hook and pickle.loads(pickle.dumps(hook)).dry_run and smd.get_hook() is hook
        """,
    )


def test_a_compiled_model_keeps_its_one_graph(forked):
    check(
        forked,
        """
        graphs = []
        hook = every_step()
        hook.register_module(model := Net())
        compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
        losses = train(compiled, 3, hook)
        trial = create_trial("own")
        assert len(graphs) == 1
        same(trial.tensor("cross_entropy_loss_output_0").series()[1], losses)
        same(trial.tensor("gradient/Net_conv1.weight").value(2), model.conv1.weight.grad)
        assert [gap.what for gap in trial.gaps] == ["Activations inside Net"]
        """,
    )


def test_gradients_are_unscaled_and_accumulated_and_checkpointing_adds_no_call(forked):
    check(
        forked,
        """
        from torch.utils.checkpoint import checkpoint
        hook = every_step()
        hook.register_module(model := Net())
        scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        for _ in range(2):
            scaler.scale(checkpoint(model, torch.randn(5, 1, 4, 4), use_reentrant=False).sum()).backward()
        trial = create_trial("own")
        same(trial.tensor("gradient/Net_conv1.weight").value(1), model.conv1.weight.grad / 1024)
        assert trial.steps() == [0, 1] and not trial.has_tensor("conv1_output_1")
        """,
    )


def test_tensors_that_crash_smdebug(forked):
    check(
        forked,
        """
        hook = every_step(reduction_config=ReductionConfig(["mean"], save_raw_tensor=True))
        hook.register_module(table := nn.Embedding(6, 2, sparse=True, dtype=torch.bfloat16))
        table(torch.tensor([1, 4])).sum().backward()
        table(torch.zeros(0, dtype=torch.long))
        trial = create_trial("own")
        same(trial.tensor("gradient/Embedding_weight").value(0), table.weight.grad.to_dense())
        assert trial.tensor("Embedding_input_0").reduction_value(0, "mean") == 2.5
        assert trial.tensor("Embedding_output_0").shape(1) == (0, 2) and not trial.gaps
        """,
    )


def test_scalars_keep_their_own_steps_and_reach_the_metrics_file(forked):
    run = check(
        forked,
        """
        hook = smd.Hook("trial", save_config=SaveConfig(save_interval=3))
        hook.register_module(model := Net())
        hook.set_mode(modes.TRAIN)
        print(train(model, 4, hook, after=lambda step: hook.save_scalar("square", step**2, step == 2, timestamp=12.5)))
        hook.save_scalar("undefined", float("nan"), sm_metric=True)
        """,
        env={"SAGEMAKER_METRICS_DIRECTORY": "metrics"},
    )
    assert [value.tolist() for value in run.trial.tensor("scalar/square").values().values()] == [[0], [1], [4], [9]]
    (file,) = (run.folder / "metrics").iterdir()
    first, square, last = map(json.loads, file.read_text().splitlines())
    assert square == {"MetricName": "scalar/square_TRAIN", "Value": 4, "Timestamp": 12.5, "IterationNumber": 2}
    assert (first["MetricName"], last["IterationNumber"]) == ("cross_entropy_loss_output_0_TRAIN", 3)
    assert [first["Value"], last["Value"]] == json.loads(run.stdout)[::3]


def test_saved_tensors_are_copies_and_follow_their_collection(forked):
    run = check(
        forked,
        """
        hook = smd.Hook("trial", save_config=SaveConfig(save_interval=2), include_collections=["mine"])
        hook.register_module(model := Net())
        buffer = torch.zeros(2)
        for step in range(6):
            hook.save_tensor("buffer", buffer, ["mine", "default"])
            if step == 3:
                hook.save_tensor("once", [1, 2])
                hook.save_tensor("words", ["a", "b"])
            buffer += 1
            train(model, 1)
        hook.save_tensor("final", np.ones(1))
        """,
        said=["Not saved: words. A trial holds numbers"],
    )
    trial = run.trial
    assert {step: value[0] for step, value in trial.tensor("buffer").values().items()} == {0: 0, 2: 2, 4: 4}
    assert (trial.tensor("once").steps(), trial.tensor("final").steps()) == ([3], [5])
    assert trial.tensor_names(collection="mine") == ["buffer"]
    assert [gap.what for gap in trial.gaps] == ["words"]


def test_folders_that_are_reused_or_unwritable_and_hooks_that_are_dry_closed_or_idle(forked):
    run = check(
        forked,
        """
        model = Net()
        open("file", "w").close()
        for out_dir, steps, dry in (("dry", 1, True), ("trial", 3, False), ("trial", 2, False), ("file/in", 1, False)):
            hook = every_step(out_dir, dry_run=dry)
            hook.register_module(model)
            hook.save_scalar("one", 1)
            train(model, steps, hook)
            hook.close()
        every_step("idle").close()
        hook = every_step("closed")
        hook.register_module(model)
        train(model, 1, hook)
        hook.close()
        train(model, 2, hook)
        """,
        said=["Cannot write", "Nothing captured. No model was registered", "the hook was closed"],
    )
    assert (run.trial.attempts, run.trial.steps()) == (2, [0, 1])
    assert not (run.folder / "dry").exists()
    assert create_trial(run.folder / "closed").steps() == [0]


@pytest.mark.parametrize(
    ("ending", "code", "status"), [("1 / 0", 1, "failed"), ("os.kill(os.getpid(), 15)", -15, "stopped")]
)
def test_the_trial_has_the_last_step_and_says_how_the_script_ended(forked, ending, code, status):
    run = check(forked, f"every_step('trial').register_module(model := Net())\ntrain(model, 2)\n{ending}", code=code)
    assert (run.trial.status, run.trial.tensor("gradient/Net_conv1.bias").steps()) == (status, [0, 1])


@pytest.mark.parametrize(("include", "workers"), [("one", ["worker_0"]), ("all", ["worker_0", "worker_1"])])
def test_ranks_save_gradients_from_after_the_all_reduce(forked, include, workers):
    check(
        forked,
        f"""
        def rank(number):
            torch.distributed.init_process_group("gloo", f"file://{{os.getcwd()}}/store", rank=number, world_size=2)
            hook = every_step(include_workers={include!r})
            model = nn.parallel.DistributedDataParallel(inner := Net())
            hook.register_module(inner)
            torch.manual_seed(number)
            train(model, 2, hook)
            np.save(f"gradient{{number}}", inner.conv1.weight.grad)

        torch.multiprocessing.start_processes(rank, nprocs=2, start_method="fork")
        trial = create_trial("own")
        assert (trial.workers(), trial.status) == ({workers}, "completed")
        for worker in trial.workers():
            same(trial.tensor("gradient/Net_conv1.weight").value(1, worker=worker), np.load("gradient1.npy"))
        """,
    )


def test_sharded_tensors_are_read_whole(forked):
    check(
        forked,
        """
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        def rank(number):
            torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=number, world_size=2)
            fully_shard(model := Net(), mesh=init_device_mesh("cpu", (2,)))
            every_step().register_module(model)
            train(model, 2)
            np.save(f"gradient{number}", model.conv1.weight.grad.full_tensor())

        torch.multiprocessing.start_processes(rank, nprocs=2, start_method="fork")
        same(create_trial("own").tensor("gradient/Net_conv1.weight").value(1), np.load("gradient0.npy"))
        """,
    )


def test_tensorboard_gets_scalars_and_the_histograms_that_are_wanted(forked):
    run = check(
        forked,
        """
        hook = every_step(tensorboard_dir="board", save_all=False, include_collections=["weights", "biases"])
        hook.get_collection("biases").save_histogram = False
        hook.register_module(model := Net())
        os.chdir("..")
        train(model, 2, hook, after=lambda step: hook.save_scalar("step", step))
        """,
    )
    (events,) = (path.read_bytes() for path in (run.folder / "board").rglob("events.*"))
    tags = (b"scalar/step", b"cross_entropy_loss_output_0", b"Net_conv1.weight", b"Net_conv1.bias")
    assert [tag in events for tag in tags] == [True, True, True, False]


def test_a_recorded_value_that_no_collection_holds_is_a_gap(forked):
    run = check(
        forked,
        """
        hook = smd.Hook("trial")
        hook.register_module(model := Net())
        train(model, 2, hook, after=lambda step: hook.record_tensor_value("accuracy", torch.ones(())))
        """,
    )
    assert [gap.what for gap in run.trial.gaps] == ["accuracy_output_0"]


def test_diagnose_finds_a_nan_in_a_hooks_trial(forked):
    run = check(
        forked,
        """
        hook = every_step("trial")
        hook.register_module(model := Net())
        hook.set_mode(modes.TRAIN)
        train(model, 6, hook, after=lambda step: step == 2 and model.conv1.weight.data.fill_(float("nan")))
        """,
    )
    finding = diagnose(run.trial).findings[0]
    assert (finding.severity, finding.step) == ("error", 3)
    assert run.trial.steps(modes.TRAIN) == list(range(6))


def test_misuse_is_an_error_that_says_what_to_do(forked):
    check(
        forked,
        """
        import pytest
        from smdebug.exceptions import SMDebugError
        assert smd.get_hook() is None and smd.get_hook(create_if_not_exists=True) is None
        with pytest.raises(FileNotFoundError, match="tensortap run"):
            smd.Hook.create_from_json_file()
        hook = smd.Hook("unused", dry_run=True)
        for misuse, message in {
            smd.Hook: "needs an out_dir",
            lambda: smd.Hook("gs://bucket"): "neither a folder",
            lambda: smd.Hook("x", include_workers="al"): "Did you mean 'all'",
            lambda: smd.Hook("x", save_config=10): "Use a SaveConfig",
            lambda: hook.register_module(functional.relu): "takes a torch.nn.Module",
            lambda: hook.register_loss(functional.mse_loss): "use record_tensor_value",
            lambda: hook.record_tensor_value("loss", 0.5): "Use save_scalar",
            lambda: hook.save_scalar("many", torch.ones(2)): "Use save_tensor",
            lambda: hook.set_mode("training"): "Use modes.TRAIN",
            lambda: hook.get_collection("weight", create=False): "Did you mean 'weights'",
            lambda: hook.get_collection("mine").include("*relu"): "not a regular expression",
        }.items():
            with pytest.raises(SMDebugError, match=message):
                misuse()
        """,
    )
