"""Runs that go non-finite, in each of the five stages, at steps that the schedule does not sample."""

import torch
import torch.nn.functional as F
from cases import non_finite
from parts import Apply, Cnn, Gpt, Net, adam, batches, digits, fit, mlp, regression, sgd, text, token_loss
from torch import nn


def spoilt(stream, at, spoil):
    for step, (x, y) in enumerate(stream):
        yield spoil(x, y) if step == at else (x, y)


@non_finite(137, "input", quick=True)
def nan_in_a_pixel():
    model = Cnn()
    stream = spoilt(batches(digits(), 16), 137, lambda x, y: (x.index_fill(1, torch.tensor([5]), torch.nan), y))
    fit(model, adam(model), stream)


@non_finite(91, "input", says=("labels",))
def infinity_in_a_target():
    model = mlp(12, 32, 1)
    fit(model, sgd(model, 0.01), spoilt(batches(regression()), 91, lambda x, y: (x, y / 0)), nn.MSELoss())


@non_finite(203, "forward", "middle", quick=True)
def logarithm_of_a_negative_number():
    model = Net()
    model.middle = Apply(lambda x: (x - 0.1).log(), since=203)
    fit(model, adam(model), batches(digits()))


@non_finite(77, "forward", "blocks.1.mlp.1")
def overflow_deep_in_a_transformer():
    model = Gpt()
    model.blocks[1].mlp[1] = Apply(lambda x: (500 * x).exp(), since=77)
    fit(model, adam(model), batches(text(), 8), token_loss)


@non_finite(0, "forward", says=("between",), quick=True)
def square_root_between_two_models():
    encoder, decoder = mlp(12, 16, 4), mlp(4, 16, 1)
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()])
    for x, y in batches(regression(), steps=5):
        optimizer.zero_grad()
        F.mse_loss(decoder(encoder(x).sqrt()), y).backward()
        optimizer.step()


@non_finite(119, "loss", quick=True)
def all_labels_ignored():
    model = Net()
    fit(model, adam(model), spoilt(batches(digits()), 119, lambda x, y: (x, torch.full_like(y, -100))))


@non_finite(59, "loss")
def relative_error_of_a_zero_target():
    model, (x, y) = mlp(12, 32, 1), regression()
    stream = spoilt(batches((x, y.abs() + 1)), 59, lambda x, y: (x, 0 * y))
    fit(model, adam(model), stream, lambda z, y: ((z - y) / y).abs().mean())


@non_finite(45, "backward", "middle", says=("where",), quick=True)
def where_hides_an_overflow():
    model = Net()
    model.middle = Apply(lambda x: torch.where((a := x + 100) <= 0, a.exp(), 1 + a) - 101, since=45)
    fit(model, adam(model), batches(digits()))


@non_finite(0, "backward", "0", says=("where",), also="unscaled_inputs")
def where_at_inputs_of_100():
    class Elu(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(12))

        def forward(self, x):
            a = x * self.scale
            return torch.where(a <= 0, a.exp(), 1 + a)

    model, (x, y) = nn.Sequential(Elu(), nn.Linear(12, 1)), regression()
    fit(model, sgd(model, 1e-5), batches((x + 100, y), steps=20), nn.MSELoss())


@non_finite(167, "backward", "middle", says=("square root",))
def square_root_at_zero():
    model = Net(activation=torch.tanh)
    model.middle = Apply(lambda x: x + (x - x.detach()).square().sqrt(), since=167)
    fit(model, sgd(model), batches(digits()), F.cross_entropy)


@non_finite(0, "update", "0", says=("eps", "optimizer step"), quick=True)
def half_precision_adam_with_an_unused_row():
    model = nn.Sequential(nn.Embedding(30, 16), nn.Linear(16, 24)).half()
    fit(model, torch.optim.Adam(model.parameters()), batches(text(), 8, 20), token_loss)


@non_finite(151, "update", "fc1", says=("learning rate",), quick=True)
def schedule_gives_an_infinite_rate():
    model = Net()
    optimizer = sgd(model)
    fit(
        model,
        optimizer,
        batches(digits()),
        after=lambda step: step == 150 and optimizer.param_groups[0].update(lr=torch.inf),
    )
