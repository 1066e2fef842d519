"""Ways for training to go non-finite, most at a step that the automatic schedule does not sample."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from truth import batch, main

BAD = 37


class Trap(nn.Module):
    """Harmless until `armed`."""

    def __init__(self, spring):
        super().__init__()
        self.spring, self.armed = spring, False

    def forward(self, x):
        return self.spring(x) if self.armed else x.tanh()


def build(trap):
    block = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), trap, nn.Linear(6, 6))
    return nn.Sequential(nn.Linear(6, 6), block, nn.Linear(6, 3))


def _train(truth, model, spoil=lambda x, y: (x, y), loss=None, optimizer=None, call=None, micro_batches=1):
    optimizer = optimizer or torch.optim.Adam(model.parameters())
    truth.models.append(model)
    for step in range(BAD + 3):
        optimizer.zero_grad()
        for number in range(micro_batches):
            bad = step == BAD and number == micro_batches // 2
            for module in model.modules():
                if isinstance(module, Trap):
                    module.armed = bad
            x, y = spoil(*batch()) if bad else batch()
            if bad:
                truth.put("x", 0, x)
                truth.parameters(0, model, "before", gradients=False)
            output = (call or model)(x)
            if bad:
                truth.put("output", 0, output)
            (loss(output, y, bad) if loss else nn.CrossEntropyLoss()(output, y)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def _with_nan(x):
    x = x.clone()
    x[2, 1] = torch.nan
    return x


def _nan_gradient(x):
    a = x.abs() + 100
    return torch.where(a <= 0, a.exp(), 1 + a)


def in_the_batch(truth):
    _train(truth, build(nn.Tanh()), spoil=lambda x, y: (_with_nan(x), y))


def in_the_batch_of_a_micro_batch(truth):
    _train(truth, build(nn.Tanh()), spoil=lambda x, y: (_with_nan(x), y), micro_batches=3)


def in_the_labels(truth):
    def loss(output, y, bad):
        wanted = _with_nan(torch.ones(8, 3)) if bad else torch.ones(8, 3)
        return nn.MSELoss()(output, wanted)

    _train(truth, build(nn.Tanh()), loss=loss)


def in_a_layer(truth):
    _train(truth, build(Trap(torch.log)))


def in_a_micro_batch(truth):
    _train(truth, build(Trap(torch.log)), micro_batches=3)


def in_a_compiled_layer(truth):
    model = build(Trap(torch.log))
    _train(truth, model, call=torch.compile(model, backend="aot_eager"))


def in_a_layer_with_a_counter(truth):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.seen = 0, []

        def forward(self, x):
            self.calls += 1
            self.seen.append(random.random())
            print(self.calls, len(self.seen))
            return x * torch.inf if self.calls == BAD + 1 else x

    _train(truth, build(Counting()))


def between_layers(truth):
    class Block(Trap):
        def __init__(self):
            super().__init__(torch.sqrt)
            self.before, self.after = nn.Linear(6, 6), nn.Linear(6, 6)

        def forward(self, x):
            return self.after(super().forward(self.before(x)))

    _train(truth, build(Block()))


def after_a_mask(truth):
    class Mask(nn.Module):
        def forward(self, x):
            return x.masked_fill(torch.arange(6) > 3, -torch.inf)

    _train(truth, build(nn.Sequential(Mask(), nn.Softmax(1), Trap(lambda x: (x - 1).sqrt()))))


def in_a_layers_backward(truth):
    _train(truth, build(Trap(_nan_gradient)))


def in_a_micro_batchs_backward(truth):
    _train(truth, build(Trap(_nan_gradient)), micro_batches=3)


def in_the_loss(truth):
    _train(truth, build(nn.Tanh()), loss=lambda output, y, bad: (output.log() if bad else output).mean())


def in_the_losss_backward(truth):
    _train(truth, build(nn.Tanh()), loss=lambda output, y, bad: (output - output.detach() * bad).abs().sqrt().mean())


def _spoiling_optimizer(model):
    class Spoiling(torch.optim.SGD):
        steps = 0

        def step(self):
            self.steps += 1
            self.param_groups[0]["lr"] = torch.inf if self.steps == BAD + 1 else 0.01
            super().step()

    return Spoiling(model.parameters(), 0.01)


def in_the_update(truth):
    _train(truth, model := build(nn.Tanh()), optimizer=_spoiling_optimizer(model))


def in_a_large_models_update(truth):
    model = nn.Sequential(nn.Linear(6, 1200), nn.Linear(1200, 1200), nn.Linear(1200, 3))
    _train(truth, model, optimizer=_spoiling_optimizer(model))


def half_precision_adam(truth):
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 3)).half()
    truth.train(model, name="Sequential", data=lambda: (torch.randint(5, (8,)), batch()[1]))


def only_a_mask(truth):
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention, self.head = nn.MultiheadAttention(6, 2), nn.Linear(6, 3)
            self.forbidden = nn.Parameter(torch.tensor([0.0, 0.0, 0.0, -torch.inf]))

        def forward(self, x, mask):
            logits = self.head(self.attention(x, x, x, attn_mask=mask)[0])
            return F.pad(logits, (0, 1)) + self.forbidden

    model, mask = Attention(), nn.Transformer.generate_square_subsequent_mask(8)
    _train(truth, model, call=lambda x: model(x, mask))


if __name__ == "__main__":
    main(globals())
