"""Operators, loaders and metrics, as rank 1 of 2, with no Ray actor."""

import parts
import torch
from torch import distributed, nn
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler

from tensortap.sdk.ray import NUM_SAMPLES, AverageMeterCollection, TorchTrainer, TrainingOperator
from tensortap.sdk.ray.loaders import set_epoch
from tensortap.sdk.ray.metrics import over_workers


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(5))


def kinds(value):
    return [kinds(one) for one in value] if isinstance(value, list | tuple) else type(value).__name__


def older(**arguments):
    model = parts.Net()
    optimizer = parts.sgd(model)
    schedulers = [parts.halving(optimizer)] if "scheduler_step_freq" in arguments else None
    return TrainingOperator(
        {}, [model], [optimizer], *parts.loaders(1), 0, nn.CrossEntropyLoss(), schedulers, **arguments
    )


def rate_after_an_epoch(frequency):
    operator = older(scheduler_step_freq=frequency)
    operator.train_epoch(iter(operator.train_loader), {})
    return operator.optimizer.param_groups[0]["lr"]


def shares(make, epoch=0, **arguments):
    """For each of two ranks, its training batches and its validation batches."""
    found = []
    for rank in range(2):
        distributed.init_process_group("fake", rank=rank, world_size=2, store=FakeStore())
        torch.manual_seed(rank)
        operator = TrainingOperator(**arguments)
        assert operator.register_data(train_loader=make(), validation_loader=make()) is None
        set_epoch(operator._train_loader, epoch)
        found.append([[b.tolist() for b in one] for one in (operator._train_loader, operator._validation_loader)])
        distributed.destroy_process_group()
    return found


seen = {}
operator, net, pair = TrainingOperator(), parts.Net(), [nn.Sequential(nn.Linear(1, 1)), parts.Net()]
seen["one"] = kinds(operator.register(models=pair[0], optimizers=parts.sgd(pair[0])))
seen["several"] = kinds(
    TrainingOperator(scheduler_step_freq="batch").register(
        models=pair,
        optimizers=(optimizers := [parts.sgd(model) for model in pair]),
        criterion=[nn.MSELoss(), nn.functional.l1_loss],
        schedulers=parts.halving(optimizers[0]),
    )
)
seen["rates"] = {frequency: rate_after_an_epoch(frequency) for frequency in ("batch", "epoch", "manual")}
operator = TrainingOperator({"a": 1}, world_rank=3, use_tqdm=True, scheduler_step_freq="manual")
names = ("config", "device", "device_ids", "world_rank", "use_gpu", "use_fp16", "use_tqdm", "scheduler_step_freq")
seen["properties"] = {name: getattr(operator, name) for name in names}

half, modes = older(use_fp16=True), []
half.model.fc1.register_forward_hook(
    lambda layer, inputs, output: modes.append([str(output.dtype), layer.training, output.requires_grad])
)
seen["fp16"] = {**half.train_epoch(half.train_loader, {}), **half.validate(half.validation_loader, {})}
seen["modes"], seen["expected"] = [modes[0], modes[-1]], parts.single_process(1)[0]

two = TrainingOperator(models=(model := nn.Bilinear(2, 3, 1)), optimizers=parts.sgd(model), criterion=nn.MSELoss())
batch = torch.ones(7, 2), torch.ones(7, 3), torch.ones(7, 1)
seen["two features"] = {**two.train_batch(batch, {}), **two.validate_batch(batch, {})}

seen["shares"] = {
    "plain": shares(lambda: DataLoader(range(5), 2)),
    "shuffled": shares(lambda: DataLoader(range(20), 10, shuffle=True)),
    "shuffled again": shares(lambda: DataLoader(range(20), 10, shuffle=True), epoch=1),
    "subset": shares(lambda: DataLoader(range(20), 9, sampler=SubsetRandomSampler([3, 5, 7, 9]))),
    "batch sampler": shares(lambda: DataLoader(range(9), batch_sampler=[[0, 1], [2], [3, 4, 5]])),
    "iterable": shares(lambda: DataLoader(Stream(), 5)),
    "own sampler": shares(
        lambda: DataLoader(range(4), 2, sampler=torch.utils.data.DistributedSampler(range(4), shuffle=False))
    ),
    "turned off": shares(lambda: DataLoader(range(3), 3), add_dist_sampler=False),
}

meters = AverageMeterCollection()
meters.update({"loss": torch.tensor(1.0, requires_grad=True), "name": "a"}, n=1)
meters.update({"loss": 3.0, "rare": 7, "name": "b"}, n=3)
seen["meters"] = meters.summary()
seen["over workers"] = over_workers(
    [
        {NUM_SAMPLES: 1, "loss": 1.0, "epoch": 2, "name": "a", "profile": {"s": 4.0}},
        {NUM_SAMPLES: 3, "loss": 3.0, "epoch": 2, "name": "b", "profile": {"s": 8.0}},
        {NUM_SAMPLES: 0, "loss": float("nan")},
    ]
)

unset = TrainingOperator()
unset.model, unset.optimizer = unset.register(models=net, optimizers=parts.sgd(net))
seen["refusals"] = {
    "no frequency": parts.refusal(
        unset.register, models=net, optimizers=unset.optimizer, schedulers=parts.halving(unset.optimizer)
    ),
    "no criterion": parts.refusal(unset.train_batch, batch, {}),
    "dict batch": parts.refusal(two.train_batch, {"x": 1}, {}),
    "no model": parts.refusal(unset.register, models=parts.Net, optimizers=[]),
    "bad frequency": parts.refusal(TorchTrainer, training_operator_cls=TrainingOperator, scheduler_step_freq="epochs"),
    "no workers": parts.refusal(TorchTrainer, training_operator_cls=TrainingOperator, num_workers=0),
    "an instance": parts.refusal(TorchTrainer, training_operator_cls=unset),
    "nothing": parts.refusal(TorchTrainer),
    "half the creators": parts.refusal(TorchTrainer, model_creator=parts.Net),
}
parts.report(seen)
