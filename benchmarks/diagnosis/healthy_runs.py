"""Runs with no bug, many of which look odd. The rules were developed against these."""

import copy
import math

import torch
import torch.nn.functional as F
from cases import healthy
from parts import (
    Cnn,
    Gpt,
    Net,
    Recurrent,
    adam,
    batches,
    digits,
    fit,
    mlp,
    on_two_ranks,
    regression,
    sgd,
    split,
    text,
    token_loss,
    validator,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset


def least_squares(x, y):
    """A linear model that is at its optimum before any step, as one from a checkpoint may be."""
    model = nn.Linear(x.shape[1], y.shape[1], bias=False)
    model.weight.data = torch.linalg.lstsq(x, y).solution.T.contiguous()
    return model


@healthy(quick=True)
def classifier_with_validation():
    model, (train, held_out) = Net(), split(digits(), 1400)
    fit(model, adam(model), batches(train), after=validator(model, held_out))


@healthy()
def validation_gap_with_summed_loss():
    model, (train, held_out) = Net(width=128), split(digits(), 400)
    validate = validator(model, held_out, nn.CrossEntropyLoss(reduction="sum"))
    fit(model, adam(model, 5e-3), batches(train, 64), after=validate)


@healthy(quick=True)
def cnn_with_a_loader_and_a_short_last_batch():
    model, (train, held_out) = Cnn(), split(digits(), 962)
    loader = DataLoader(TensorDataset(*train), 32, shuffle=True)
    fit(model, sgd(model), (batch for _ in range(10) for batch in loader), after=validator(model, held_out, every=31))


@healthy(quick=True)
def causal_transformer_with_warm_up():
    model = Gpt()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = lr_scheduler.LambdaLR(optimizer, lambda n: min(n / 60, (1 + math.cos(math.pi * n / 300)) / 2))
    fit(model, optimizer, batches(text(), 8), token_loss, lambda _: schedule.step())


@healthy(quick=True)
def run_that_ends_inside_its_warm_up():
    model = Net()
    optimizer = adam(model, 1e-4)
    schedule = lr_scheduler.LambdaLR(optimizer, lambda n: n / 10_000)
    fit(model, optimizer, batches(digits(), steps=100), after=lambda _: schedule.step())


@healthy()
def cosine_restarts():
    model = Net()
    optimizer = sgd(model, 0.15)
    schedule = lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 60)
    fit(model, optimizer, batches(digits()), after=lambda _: schedule.step())


@healthy()
def one_cycle():
    model = Cnn()
    optimizer = adam(model)
    schedule = lr_scheduler.OneCycleLR(optimizer, 0.03, total_steps=300)
    fit(model, optimizer, batches(digits(), 16), after=lambda _: schedule.step())


@healthy()
def lstm_with_rmsprop_and_clipping():
    model = Recurrent(num_layers=2, dropout=0.1)
    optimizer = torch.optim.RMSprop(model.parameters())
    for x, y in batches(text(), 8):
        loss = token_loss(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()


@healthy(quick=True)
def rmsprop_at_its_default_on_a_wide_net():
    model = Net(width=256)
    fit(model, torch.optim.RMSprop(model.parameters()), batches(digits(), 64))


@healthy(quick=True)
def cell_in_a_loop_from_a_zero_state():
    class Elman(nn.Module):
        def __init__(self):
            super().__init__()
            self.i2h, self.h2h, self.out = nn.Linear(8, 32), nn.Linear(32, 32), nn.Linear(32, 10)

        def forward(self, x):
            h = torch.zeros(len(x), 32)
            for row in x.view(-1, 8, 8).unbind(1):
                h = torch.tanh(self.i2h(row) + self.h2h(h))
            return self.out(h)

    model = Elman()
    fit(model, adam(model, 5e-3), batches(digits()))


@healthy(quick=True)
def frozen_embedding():
    model = Recurrent(nn.GRU)
    model.embed.requires_grad_(False)
    fit(model, adam(model), batches(text(), 8), token_loss)


@healthy(quick=True)
def frozen_backbone_in_eval_mode():
    backbone, head = Cnn().requires_grad_(False).eval(), nn.Linear(64, 10)
    backbone.fc = nn.Identity()
    fit(lambda x: head(backbone(x)), adam(head, 0.02), batches(digits()))


@healthy()
def backbone_under_no_grad():
    class Probe(Net):
        def forward(self, x):
            with torch.no_grad():
                features = self.fc2(self.fc1(x).relu())
            return self.head(features)

    model = Probe()
    fit(model, adam(model.head, 0.02), batches(digits()))


@healthy(quick=True)
def frozen_batch_norm_in_a_training_model():
    model = Cnn()
    model.bn1.eval()
    model.bn2.eval()
    fit(model, adam(model), batches(digits(), 16))


@healthy()
def eval_mode_with_nothing_that_depends_on_it():
    model = Cnn(norm=False, dropout=0.0).eval()
    fit(model, adam(model), batches(digits(), 16))


@healthy(quick=True)
def lora():
    class Lora(nn.Module):
        def __init__(self, base):
            super().__init__()
            self.base = base.requires_grad_(False)
            self.down, self.up = nn.Linear(base.in_features, 4, False), nn.Linear(4, base.out_features, False)
            nn.init.zeros_(self.up.weight)

        def forward(self, x):
            return self.base(x) + self.up(self.down(x))

    model = Net()
    model.fc1, model.fc2, model.head = Lora(model.fc1), Lora(model.fc2), Lora(model.head)
    fit(model, adam(model, 5e-3), batches(digits()))


@healthy(quick=True)
def zero_initialised_head_and_residual_branches():
    model = Gpt()
    for layer in (model.head, *(block.proj for block in model.blocks), *(block.mlp[2] for block in model.blocks)):
        nn.init.zeros_(layer.weight)
    fit(model, adam(model), batches(text(), 8), token_loss)


@healthy()
def residual_scales_near_zero():
    class Scaled(nn.Module):
        def __init__(self, scale):
            super().__init__()
            self.branch, self.scale = mlp(32, 32, 32), nn.Parameter(torch.full((32,), scale))

        def forward(self, x):
            return x + self.scale * self.branch(x)

    model = nn.Sequential(nn.Linear(64, 32), Scaled(0.0), Scaled(1e-6), Scaled(1e-6), nn.Linear(32, 10))
    fit(model, sgd(model), batches(digits()))


@healthy(quick=True)
def accumulation():
    model = Net()
    optimizer = adam(model)
    for number, (x, y) in enumerate(batches(digits(), 8, 1200), 1):
        (F.cross_entropy(model(x), y) / 12).backward()
        if number % 12 == 0:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)


@healthy(quick=True)
def updates_by_hand_that_clear_through_data():
    (x, y), weight, bias = digits(), torch.zeros(64, 10, requires_grad=True), torch.zeros(10, requires_grad=True)
    for images, labels in batches((x, y)):
        F.cross_entropy(images @ weight + bias, labels).backward()
        for parameter in (weight, bias):
            parameter.data -= 0.3 * parameter.grad.data
            parameter.grad.data.zero_()


@healthy(quick=True)
def optimizer_with_gradients_cleared_through_data():
    model = Net()
    optimizer = sgd(model)
    for x, y in batches(digits()):
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        for parameter in model.parameters():
            parameter.grad.data.zero_()


@healthy(quick=True)
def gan():
    generator, critic, bce = mlp(8, 48, 64).append(nn.Tanh()), mlp(64, 48, 1), nn.BCEWithLogitsLoss()
    for_generator, for_critic = adam(generator, 1e-3, betas=(0.5, 0.999)), adam(critic, 1e-3, betas=(0.5, 0.999))
    ones = torch.ones(32, 1)
    for real, _ in batches(digits()):
        fake = generator(torch.randn(32, 8))
        for_critic.zero_grad()
        bce(critic(2 * real - 1), ones).backward()
        bce(critic(fake.detach()), 0 * ones).backward()
        for_critic.step()
        for_generator.zero_grad()
        bce(critic(fake), ones).backward()
        for_generator.step()


@healthy()
def wasserstein_gan_with_five_critic_steps():
    generator, critic = mlp(4, 32, 2), mlp(2, 32, 32, 1)
    for_generator, for_critic = (torch.optim.RMSprop(model.parameters(), 5e-4) for model in (generator, critic))
    for step in range(300):
        for_critic.zero_grad()
        (critic(generator(torch.randn(64, 4))).mean() - critic(torch.randn(64, 2) + 2).mean()).backward()
        for_critic.step()
        for parameter in critic.parameters():
            parameter.data.clamp_(-0.05, 0.05)
        if step % 5 == 4:
            for_generator.zero_grad()
            (-critic(generator(torch.randn(64, 4))).mean()).backward()
            for_generator.step()


@healthy(quick=True)
def policy_gradient():
    def loss(logits, right):
        policy = torch.distributions.Categorical(logits=logits)
        actions = policy.sample()
        rewards = (actions == right).float() + torch.randn(len(right))
        return -(policy.log_prob(actions) * (rewards - rewards.mean())).mean()

    model = Net()
    fit(model, adam(model), batches(digits()), loss)


@healthy()
def q_learning_with_a_target_network():
    model = mlp(4, 32, 2)
    target, optimizer = copy.deepcopy(model), adam(model, 5e-3)
    for step in range(300):
        state, action = torch.randn(32, 4), torch.randint(2, (32, 1))
        wanted = 1 + 0.99 * target(state + 0.5 * torch.randn(32, 4)).max(1, keepdim=True).values * (
            torch.rand(32, 1) > 0.1
        )
        optimizer.zero_grad()
        F.mse_loss(model(state).gather(1, action), wanted).backward()
        optimizer.step()
        if step % 20 == 19:
            target.load_state_dict(model.state_dict())


@healthy(quick=True)
def mixed_precision_with_skipped_steps():
    model, scaler = Net(), torch.amp.GradScaler("cpu", init_scale=2.0**24, growth_interval=40)
    optimizer = adam(model)
    for x, y in batches(digits()):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


@healthy()
def bfloat16_weights_that_learn():
    (x, y), model = digits(), Net().bfloat16()
    fit(model, adam(model), batches((x.bfloat16(), y)))


@healthy(quick=True)
def sparse_embeddings():
    table, truth = nn.Embedding(400, 8, sparse=True), torch.randn(400, 3)
    pairs = torch.randint(400, (8000, 2))
    ratings = (truth[pairs[:, 0]] * truth[pairs[:, 1]]).sum(1)
    optimizer = torch.optim.SparseAdam(table.parameters(), 0.03)
    fit(lambda pair: table(pair).prod(1).sum(1), optimizer, batches((pairs, ratings), 128), F.mse_loss)


@healthy()
def regression_with_large_targets():
    (x, y), model = regression(), mlp(12, 64, 1)
    fit(model, adam(model, 0.05), batches((x, 300 * y + 1000)), nn.MSELoss())


@healthy(quick=True)
def converged_plateau():
    x, y = regression(noise=0.3)
    model = least_squares(x, y)
    fit(model, sgd(model, 1e-3, 0), batches((x, y)), nn.MSELoss())


@healthy(quick=True)
def fine_tuning_at_a_small_rate():
    model, data = Net(), digits()
    fit(model, adam(model, 5e-3), batches(data, steps=150))
    fit(model, adam(model, 2e-6), batches(data, steps=150))


@healthy()
def head_first_and_then_everything():
    model, data = Net(), digits()
    fit(model, adam(model.requires_grad_(False).head.requires_grad_(), 0.01), batches(data, steps=100))
    fit(model, adam(model.requires_grad_(), 1e-3), batches(data, steps=200))


@healthy(quick=True)
def full_batch_to_a_loss_near_zero():
    model, (x, y) = Net(), split(digits(), 200)[0]
    fit(model, adam(model, 0.02), [(x, y)] * 300)


@healthy()
def full_batch_on_a_view_of_the_data():
    model, (x, y) = mlp(12, 32, 1), regression(250)
    fit(model, adam(model, 0.01), ((x[:200], y[:200]) for _ in range(300)), nn.MSELoss())


@healthy(quick=True)
def lbfgs():
    model, (x, y) = mlp(12, 16, 1, activation=nn.Tanh), regression(200)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, history_size=5, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        return loss

    for _ in range(100):
        optimizer.step(closure)


@healthy(quick=True)
def batches_of_one():
    model = Net()
    fit(model, adam(model), batches(digits(), 1, 600))


@healthy()
def regression_in_batches_of_two():
    model = mlp(12, 32, 1)
    fit(model, sgd(model, 0.01, 0), batches(regression(noise=0.7), 2), nn.MSELoss())


@healthy()
def label_noise():
    (x, y), model = digits(), Net()
    fit(model, adam(model), batches((x, torch.where(torch.rand(len(y)) < 0.3, torch.randint(10, y.shape), y))))


@healthy(quick=True)
def digits_from_0_to_16():
    model = Net()
    fit(model, adam(model), batches(digits(1)))


@healthy(quick=True)
def model_that_scales_its_own_pixels():
    class Scaling(Net):
        def forward(self, x):
            return super().forward(x / 255)

    model = Scaling()
    fit(model, adam(model), batches(digits(16)))


@healthy()
def one_hot_inputs():
    (x, y), model = text(length=1), mlp(24, 32, 24)
    fit(model, adam(model, 0.01), batches((F.one_hot(x[:, 0], 24).float(), y[:, 0]), 4))


@healthy()
def deep_narrow_relu_net():
    model = mlp(64, *[24] * 6, 10)
    fit(model, adam(model, 3e-3), batches(digits()))


@healthy()
def variational_autoencoder():
    encoder, decoder = mlp(64, 48, 12), mlp(6, 48, 64).append(nn.Sigmoid())
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 3e-3)
    for x, _ in batches(digits()):
        mean, log_variance = encoder(x).chunk(2, 1)
        image = decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        divergence = -0.5 * (1 + log_variance - mean**2 - log_variance.exp()).sum()
        optimizer.zero_grad()
        (F.binary_cross_entropy(image, x, reduction="sum") + divergence).backward()
        optimizer.step()


@healthy(quick=True)
def pairwise_ranking_loss():
    model = mlp(12, 32, 1)
    fit(model, adam(model), batches(regression()), lambda z, y: F.relu(1 - (y - y.T).sign() * (z - z.T)).mean())


@healthy()
def contrastive_loss():
    model = Net(outputs=32)

    def similarities(x):
        first, second = (F.normalize(model(x + 0.1 * torch.randn_like(x))) for _ in range(2))
        return first @ second.T / 0.1

    fit(similarities, adam(model), ((x, torch.arange(32)) for x, _ in batches(digits())))


@healthy(quick=True)
def log_softmax_before_cross_entropy():
    model = mlp(64, 64, 10).append(nn.LogSoftmax(1))
    fit(model, adam(model), batches(digits()))


@healthy()
def logarithm_of_softmax_to_nll_loss():
    model = mlp(64, 64, 10).append(nn.Softmax(1))
    fit(model, adam(model), batches(digits()), lambda p, y: F.nll_loss((p + 1e-9).log(), y))


@healthy()
def distillation_with_a_teacher_that_gets_gradients():
    teacher, student = Cnn().eval(), Net()
    optimizer = adam(student)
    for x, y in batches(digits()):
        logits = student(x)
        soft = F.kl_div((logits / 2).log_softmax(1), (teacher(x) / 2).softmax(1), reduction="batchmean")
        optimizer.zero_grad()
        (0.2 * soft + F.cross_entropy(logits, y)).backward()
        optimizer.step()


@healthy(quick=True)
def experts_that_are_idle_for_a_while():
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.branches, self.calls = nn.ModuleList(mlp(64, 16, 10) for _ in range(4)), 0

        def forward(self, x):
            self.calls += 1
            return self.branches[self.calls % 3 if self.calls < 270 else 3](x)

    model = Routed()
    fit(model, adam(model, 0.01), batches(digits()))


@healthy()
def adversarial_training_attacks_in_eval_mode():
    model = Cnn()
    optimizer = adam(model)
    for x, y in batches(digits(), 16, 150):
        model.eval()
        F.cross_entropy(model(x.requires_grad_()), y).backward()
        model.train()
        optimizer.zero_grad()
        F.cross_entropy(model(x.detach() + 0.02 * x.grad.sign()), y).backward()
        optimizer.step()


@healthy(quick=True)
def three_steps():
    model = Gpt()
    fit(model, adam(model), batches(text(), 8, 3), token_loss)


@healthy(quick=True)
def one_step():
    model = Cnn()
    fit(model, sgd(model), batches(digits(), steps=1))


@healthy()
def three_models_in_turn():
    for _ in range(3):
        model, (train, held_out) = Net(), split(digits(), 1400)
        fit(model, adam(model, 5e-3), batches(train, steps=100), after=validator(model, held_out, every=20))


@healthy(quick=True)
def data_parallel():
    def train(rank):
        model = DistributedDataParallel(Cnn())
        fit(model, adam(model), batches(digits(), 16, 150))

    on_two_ranks(train)
