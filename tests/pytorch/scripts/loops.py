"""Ways to write a training loop."""

import threading

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from truth import LOSS, STEPS, Net, batch, main


def plain(truth):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for step in range(STEPS):
        x, y = batch()
        output = model(x)
        loss = nn.CrossEntropyLoss()(output, y)
        loss.backward()
        hidden = model.fc1.forward(x)
        for name, value in {"Net_input_0": x, "fc1_input_0": x, "fc1_output_0": hidden, "Net_output_0": output}.items():
            truth.put(name, step, value)
        truth.put("act_output_0", step, hidden.relu())
        truth.put(LOSS, step, loss)
        truth.put("scalar/learning_rate", step, 0.1 * 0.5**step)
        truth.parameters(step, model)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        scheduler.step()


def _train_and_evaluate(truth, criterion, name, evaluating, eval_mode=True):
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(STEPS):
        model.train()
        x, y = batch()
        optimizer.zero_grad()
        loss = criterion(model(x), y)
        loss.backward()
        truth.put(name, step, loss)
        truth.put("fc1_input_0", step, x)
        truth.parameters(step, model)
        optimizer.step()
        model.train(not eval_mode)
        with evaluating():
            for number in (2 * step, 2 * step + 1):
                x, y = batch(5)
                output = model(x)
                truth.put(name, number, criterion(output, y), "EVAL")
                truth.put("Net_output_0", number, output, "EVAL")


def evaluation_between_steps(truth):
    _train_and_evaluate(truth, nn.CrossEntropyLoss(), LOSS, torch.no_grad)


def functional_loss(truth):
    _train_and_evaluate(truth, F.cross_entropy, "cross_entropy_loss_output_0", torch.inference_mode)


def evaluation_with_gradients_on(truth):
    _train_and_evaluate(truth, F.cross_entropy, "cross_entropy_loss_output_0", torch.enable_grad)


def evaluation_in_train_mode(truth):
    _train_and_evaluate(truth, nn.CrossEntropyLoss(), LOSS, torch.no_grad, eval_mode=False)


def evaluation_only(truth):
    model = Net().eval()
    with torch.no_grad():
        for step in range(STEPS):
            x, _ = batch()
            truth.put("Net_output_0", step, model(x), "EVAL")
            truth.put("fc1_output_0", step, model.fc1.forward(x), "EVAL")
            truth.put("Net_fc1.weight", step, model.fc1.weight, "EVAL")


def loss_by_hand(truth):
    model = Net()
    optimizer = torch.optim.RMSprop(model.parameters())
    for step in range(STEPS):
        x, y = batch()
        output = model(x)
        term = nn.CrossEntropyLoss()(output, y)
        loss = term + 0.1 * output.square().mean()
        optimizer.zero_grad()
        loss.backward()
        truth.put("loss_output_0", step, loss)
        truth.put(LOSS, step, term)
        truth.parameters(step, model)
        optimizer.step()


def dry_run_first(truth):
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.zeros(2, 6))
    nn.CrossEntropyLoss()(model(torch.ones(2, 6)), torch.tensor([0, 1])).backward()
    x, y = batch()
    truth.put("fc1_input_0", 0, x)
    truth.train(model, optimizer, data=lambda: (x, y))


def accumulation_and_clipping(truth):
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters())
    for step, micro_batches in enumerate([3, 3, 1, 3]):
        total = 0.0
        for number in range(micro_batches):
            x, y = batch()
            loss = nn.CrossEntropyLoss()(model(x), y) / micro_batches
            loss.backward()
            total += loss.item()
            if number == 0:
                truth.put("fc1_input_0", step, x)
        truth.put(LOSS, step, torch.tensor(total))
        truth.parameters(step, model)
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        optimizer.zero_grad()


def bfloat16(truth):
    truth.train(Net().bfloat16(), data=lambda: (batch()[0].bfloat16(), batch()[1]))


def autocast(truth):
    model, steps = Net(), iter(range(STEPS))

    def call(x):
        with torch.autocast("cpu", torch.bfloat16):
            output = model(x)
            truth.put("fc1_output_0", next(steps), model.fc1.forward(x))
        return output.float()

    truth.train(model, call=call)


def _with_scaler(truth, fused, unscale_first):
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
    truth.facts["skipped"] = []
    for step in range(8):
        x, y = batch()
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = nn.CrossEntropyLoss()(model(x), y)
        scale = scaler.get_scale()
        scaler.scale(loss).backward()
        truth.put(LOSS, step, loss)
        truth.parameters(step, model, scale=scale)
        if unscale_first:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        scaler.step(optimizer)
        scaler.update()
        truth.facts["skipped"] += [step] if scaler.get_scale() < scale else []


def scaler(truth):
    _with_scaler(truth, fused=False, unscale_first=True)


def scaler_with_fused_adam(truth):
    _with_scaler(truth, fused=True, unscale_first=False)


def _checkpointed(truth, reentrant, whole):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(6, 6), nn.Linear(6, 3)
            self.block = nn.Sequential(nn.Linear(6, 6), nn.Dropout(0.3), nn.Tanh())

        def forward(self, x):
            return self.last(checkpoint(self.block, self.first(x), use_reentrant=reentrant))

    model, steps = Net(), iter(range(STEPS))

    def call(x):
        truth.put("block.0_output_0", next(steps), model.block[0].forward(model.first.forward(x)))
        if whole:
            return model.last(checkpoint(model.block, model.first(x), use_reentrant=reentrant))
        return model(x)

    truth.train(model, call=call)


def reentrant_checkpoint(truth):
    _checkpointed(truth, True, False)


def non_reentrant_checkpoint(truth):
    _checkpointed(truth, False, False)


def checkpoint_outside_the_model(truth):
    _checkpointed(truth, True, True)


def _gan(truth, critic_steps):
    generator = nn.Sequential(nn.Linear(2, 6), nn.Tanh())
    critic = nn.Sequential(nn.Linear(6, 4), nn.ReLU(), nn.Linear(4, 1))
    for_generator, for_critic = torch.optim.Adam(generator.parameters()), torch.optim.SGD(critic.parameters(), 0.1)
    criterion, ones = nn.BCEWithLogitsLoss(), torch.ones(8, 1)
    for step in range(STEPS):
        fake = generator(torch.randn(8, 2))
        truth.put("Sequential_output_0", step, fake)
        for_critic.zero_grad()
        on_real = criterion(critic(batch()[0]), ones)
        on_real.backward()
        on_fake = criterion(critic(fake.detach()), 0 * ones)
        on_fake.backward()
        truth.put("BCEWithLogitsLoss_output_0", step, on_real + on_fake)
        truth.parameters(step, critic, "Sequential2")
        for_critic.step()
        if step % critic_steps == critic_steps - 1:
            for_generator.zero_grad()
            loss = criterion(critic(fake), ones)
            loss.backward()
            truth.put("BCEWithLogitsLoss2_output_0", step, loss)
            truth.parameters(step, generator, "Sequential")
            for_generator.step()


def two_optimizers(truth):
    _gan(truth, 1)


def two_optimizers_at_different_rates(truth):
    _gan(truth, 2)


def one_loss_two_optimizers(truth):
    model = Net()
    optimizers = [torch.optim.SGD(model.fc1.parameters(), 0.1), torch.optim.Adam(model.fc2.parameters())]
    for step in range(STEPS):
        x, y = batch()
        model.zero_grad()
        loss = nn.CrossEntropyLoss()(model(x), y)
        loss.backward()
        truth.put(LOSS, step, loss)
        truth.parameters(step, model)
        for optimizer in optimizers:
            optimizer.step()


def lbfgs(truth):
    model = Net(dropout=0)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
    for step in range(STEPS):

        def closure(step=step, data=batch()):  # noqa: B008
            optimizer.zero_grad()
            loss = nn.CrossEntropyLoss()(model(data[0]), data[1])
            loss.backward()
            if (LOSS, "TRAIN", step) not in truth.values:
                truth.put(LOSS, step, loss)
                truth.parameters(step, model)
            return loss

        optimizer.step(closure)


def optimizer_subclass(truth):
    class Halving(torch.optim.SGD):
        def step(self, closure=None):
            super().step(closure)
            self.param_groups[0]["lr"] /= 2

    model = Net()
    torch.optim.SGD(model.parameters(), 0.1)
    truth.train(model, Halving(model.parameters(), 0.1))


def _by_hand(truth, update):
    class ByHand:
        def zero_grad(self):
            pass

        def step(self):
            for parameter in model.parameters():
                update(parameter)

    model = Net()
    truth.train(model, ByHand())


def updates_by_hand(truth):
    @torch.no_grad()
    def update(parameter):
        parameter -= 0.1 * parameter.grad
        parameter.grad = None

    _by_hand(truth, update)


def updates_through_data(truth):
    def update(parameter):
        parameter.data.sub_(0.1 * parameter.grad.data)
        parameter.grad.data.zero_()

    _by_hand(truth, update)


def bare_tensors(truth):
    weight = torch.randn(6, requires_grad=True)
    for step in range(STEPS):
        loss = (batch()[0] @ weight).square().mean()
        loss.backward()
        truth.put("loss_output_0", step, loss)
        truth.put("parameter_0", step, weight)
        truth.put("gradient/parameter_0", step, weight.grad)
        weight = (weight - 0.1 * weight.grad).detach().requires_grad_()


def gradients_set_by_hand(truth):
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(STEPS):
        x, y = batch()
        loss = nn.CrossEntropyLoss()(model(x), y)
        for parameter, gradient in zip(model.parameters(), torch.autograd.grad(loss, model.parameters()), strict=True):
            parameter.grad = gradient
        truth.put(LOSS, step, loss)
        truth.parameters(step, model)
        optimizer.step()


def teacher_and_student(truth):
    class Teacher(Net):
        pass

    student, teacher = Net(), Teacher().eval().requires_grad_(False)

    def data():
        x, _ = batch()
        with torch.no_grad():
            return x, teacher(x).softmax(1)

    truth.train(student, data=data)
    truth.parameters(STEPS - 1, teacher, "Teacher")


def rebuilt_and_trained_again(truth):
    model = Net()
    truth.train(model, steps=range(2))
    state, truth.models = model.state_dict(), []
    del model
    model = Net().eval()
    model.load_state_dict(state)
    x, y = batch()
    with torch.no_grad():
        truth.put(LOSS, 0, nn.CrossEntropyLoss()(model(x), y), "EVAL")
    truth.train(model.train(), steps=range(2, 5))


def in_a_thread(truth):
    thread = threading.Thread(target=truth.train, args=[Net()])
    thread.start()
    thread.join()


if __name__ == "__main__":
    main(globals())
