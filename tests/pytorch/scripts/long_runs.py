"""Loops that repeat themselves for long enough to be followed the short way, with one surprise in the middle."""

import sys

import torch
from torch import nn
from truth import LOSS, batch, main

STEPS, ODD = 110, 77


class Net(nn.Module):
    """Too large for its weights to be copied at every step."""

    def __init__(self):
        super().__init__()
        self.fc1, self.drop, self.fc2 = nn.Linear(6, 20_000), nn.Dropout(0.1), nn.Linear(20_000, 3)
        self.spare, self.activation = nn.Linear(3, 3), torch.tanh

    def forward(self, x):
        return self.fc2(self.drop(self.activation(self.fc1(x)))) / 100


def _train(truth, before=None, between=None, spoil=None):
    model, criterion = Net(), nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    for step in range(STEPS):
        if step == ODD and before:
            before(model)
        optimizer.param_groups[0]["lr"] = 0.1 / (step + 1)
        x, y = batch(2)
        optimizer.zero_grad()
        loss = criterion(output := model(x), y)
        loss = spoil(loss, model) if step == ODD and spoil else loss
        loss.backward()
        if step == ODD and between:
            loss = loss + between(model)
        truth.put(LOSS, step, loss)
        truth.put("scalar/learning_rate", step, 0.1 / (step + 1))
        truth.put("gradient/Net_fc2.bias", step, model.fc2.bias.grad)
        truth.put("Net_fc2.bias", step, model.fc2.bias)
        if step % 4 == 1:
            truth.put("gradient/Net_fc1.bias", step, model.fc1.bias.grad)
            truth.put("Net_fc1.bias", step, model.fc1.bias)
            truth.put("Net_spare.weight", step, model.spare.weight)
            truth.put("fc1_input_0", step, x)
            truth.put("Net_output_0", step, output)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=False)
        optimizer.step()
    truth.models.append(model)


def _loss_of(model):
    x, y = batch(2)
    return nn.CrossEntropyLoss()(model(x), y)


def no_surprise(truth):
    _train(truth)


def a_second_backward(truth):
    def again(model):
        (loss := _loss_of(model)).backward()
        return loss

    _train(truth, between=again)


def evaluation_in_the_middle_of_a_step(truth):
    @torch.no_grad()
    def evaluate(model):
        truth.put(LOSS, 0, _loss_of(model.eval()), "EVAL")
        model.train()
        return 0

    _train(truth, between=evaluate)


def evaluation_that_looks_like_training(truth):
    def evaluate(model):
        x, y = batch(2)
        truth.facts["kept"] = output = model(x)
        truth.put(LOSS, 0, nn.CrossEntropyLoss()(output, y), "EVAL")

    _train(truth, before=evaluate)


def a_parameter_changes_type(truth):
    _train(truth, before=lambda model: model.spare.double())


def nan_in_forward(truth):
    _train(truth, before=lambda model: setattr(model, "activation", torch.log))


def nan_in_backward(truth):
    _train(truth, before=lambda model: setattr(model, "activation", lambda x: (x - x).abs().sqrt()))


def nan_in_a_parameter_that_had_no_gradient(truth):
    _train(truth, spoil=lambda loss, model: loss + (model.spare.bias * 0).abs().sqrt().sum())


def nan_in_the_update(truth):
    def poison(model):
        step = model.fc1.weight.add_
        sys.modules["torch.optim.sgd"].sgd = lambda *args, **kwargs: torch.no_grad()(step)(torch.nan)

    _train(truth, before=poison)


if __name__ == "__main__":
    main(globals())
