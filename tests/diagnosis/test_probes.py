"""The probes leave no mark on training, and see through the libraries that wrap it."""

import pytest

from tensortap.trials import diagnose

#: Every probe has something to do here: a loader beside one batch, eval mode, no zero_grad, and idle layers.
EVERY_FAULT = """
    import gc, hashlib, random, weakref
    from torch import nn

    def train():
        data = torch.utils.data.TensorDataset(torch.randn(256, 8), torch.randint(3, (256,)))
        loader = torch.utils.data.DataLoader(data, 16, shuffle=True)
        x, y = next(iter(loader))
        model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 3), nn.Softmax(1)).eval()
        model[1].unused = nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model[1:].parameters(), 0.01)
        for step in range(40):
            loss = nn.functional.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
        print(hashlib.sha1(repr([p.tolist() for p in model.parameters()]).encode()).hexdigest())
        print(torch.rand(1).item(), x.resize_(1000).shape)
        torch.utils.swap_tensors(model[0].weight, nn.Parameter(torch.ones(1)))
        remains = [weakref.ref(model), weakref.ref(model[2].weight), weakref.ref(loss), weakref.ref(loader)]
        del model, optimizer, loss, loader
        gc.collect()
        print([left() is None for left in remains[:1] + remains[2:]])

    train()
"""


def problems(run):
    return [finding.rule for finding in diagnose(run.trial).findings if finding.is_problem]


def test_probes_change_nothing_and_keep_nothing_alive(forked):
    watched, plain = forked.source(EVERY_FAULT, config={}), forked.source(EVERY_FAULT)
    assert watched.stdout == plain.stdout
    assert "[True, True, True]" in watched.stdout
    assert watched.said == []
    assert problems(watched)[:5] == [
        "missing_zero_grad",
        "parameters_not_in_optimizer",
        "softmax_before_loss",
        "training_in_eval_mode",
        "repeated_batch",
    ]


@pytest.mark.parametrize(("last", "expected"), [("Identity", []), ("Softmax", ["softmax_before_loss"])])
def test_under_lightning(forked, last, expected):
    run = forked.source(
        f"""
        import lightning

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(8, 3), torch.nn.{last}(1))

            def training_step(self, batch):
                return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

            validation_step = training_step

            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters(), 0.02)

        x = torch.randn(320, 8)
        loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, x[:, :3].argmax(1)), 16)
        options = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, accelerator="cpu")
        lightning.Trainer(max_epochs=4, accumulate_grad_batches=2, **options).fit(Module(), loader, loader)
        """,
        config={},
    )
    assert run.said == []
    assert problems(run) == expected


@pytest.mark.parametrize(
    ("optimised", "clear", "expected"),
    [("model", True, []), ("model", False, ["missing_zero_grad"]), ("model[2]", True, ["parameters_not_in_optimizer"])],
)
def test_under_fsdp(forked, optimised, clear, expected):
    run = forked.source(
        f"""
        import os
        from torch.distributed.fsdp import fully_shard

        torch.distributed.init_process_group("gloo", init_method=f"file://{{os.getcwd()}}/store", rank=0, world_size=1)
        model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3))
        fully_shard(model[0])
        fully_shard(model)
        optimizer = torch.optim.Adam({optimised}.parameters(), 0.01)
        for step in range(20):
            x = torch.randn(16, 8)
            torch.nn.functional.cross_entropy(model(x), x[:, :3].argmax(1)).backward()
            optimizer.step()
            if {clear}:
                optimizer.zero_grad()
        """,
        config={},
    )
    assert run.said == []
    assert problems(run) == expected
