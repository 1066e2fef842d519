"""Ways to use torch.compile. Each prints how often Dynamo compiled, and where it broke a graph."""

import torch
from torch import nn
from torch._dynamo.utils import counters
from truth import Net, batch, main

#: Enough to pass from steps that are sampled to steps that are not, and back.
STEPS = 34


def _count(truth):
    truth.facts.update(graphs=counters["stats"]["unique_graphs"], breaks=sum(counters["graph_break"].values()))
    truth.facts.update(frames=counters["frames"]["total"], operations=counters["stats"]["calls_captured"])


def whole_model(truth):
    model = Net()
    compiled, steps = torch.compile(model, fullgraph=True), iter(range(STEPS))

    def call(x):
        output, step = compiled(x), next(steps)
        truth.put("Net_output_0", step, output)
        return output

    truth.train(model, steps=range(STEPS), call=call)
    _count(truth)


def in_place_with_a_graph_break(truth):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc1, self.norm, self.fc2 = nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 3)
            self.fc1.register_forward_hook(lambda module, args, output: output * 1)

        def forward(self, x):
            x = nn.functional.dropout(self.fc1(x))
            torch._dynamo.graph_break()
            return self.fc2(self.norm(x))

    model = Net()
    model.compile(backend="aot_eager")
    truth.train(model, steps=range(STEPS))
    _count(truth)


def optimizer(truth):
    model = Net()
    adam = torch.optim.Adam(model.parameters(), lr=0.01)

    class Compiled:
        zero_grad = adam.zero_grad

        @staticmethod
        @torch.compile(backend="aot_eager")
        def step():
            adam.step()

    truth.train(model, Compiled, steps=range(STEPS))
    _count(truth)


def bound_optimizer_step(truth):
    model = Net()
    adam = torch.optim.Adam(model.parameters(), lr=0.01)
    adam.step = torch.compile(adam.step, backend="aot_eager")
    truth.train(model, adam, steps=range(STEPS))
    _count(truth)


def whole_step(truth):
    model = Net()
    sgd, criterion = torch.optim.SGD(model.parameters(), lr=0.1), nn.CrossEntropyLoss()

    @torch.compile(backend="aot_eager")
    def train_step(x, y):
        loss = criterion(model(x), y)
        loss.backward()
        sgd.step()
        return loss

    for step in range(STEPS):
        sgd.zero_grad()
        truth.parameters(step, model)
        truth.put("loss_output_0", step, train_step(*batch()))
        for name, parameter in model.named_parameters():
            truth.put(f"gradient/Net_{name}", step, parameter.grad)
    _count(truth)


def optimizer_traced_whole(truth):
    class Plain(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.sub_(0.1 * parameter.grad)

    model = Net()
    plain = Plain(model.parameters(), {})

    class Compiled:
        zero_grad = plain.zero_grad
        step = torch.compile(lambda: plain.step(), backend="aot_eager", fullgraph=True)

    truth.train(model, Compiled, steps=range(STEPS))
    _count(truth)


if __name__ == "__main__":
    main(globals())
