"""Healthy runs that were written after the rules, in other styles and at other magnitudes."""

import copy

import torch
import torch.nn.functional as F
from cases import healthy
from held_out_parts import (
    Classifier,
    Encoder,
    Forecaster,
    ResNet,
    blobs,
    cut,
    epochs,
    lenet,
    pictures,
    sentences,
    table,
    teacher_labels,
    train,
    waves,
)
from parts import on_two_ranks
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, Adadelta, Adagrad, Adam, AdamW, RMSprop, lr_scheduler


@healthy()
def resnet_with_nesterov_and_step_decay():
    model, (data, held_out) = ResNet(), cut(pictures(), 800)
    optimizer = SGD(model.parameters(), 0.1, 0.9, weight_decay=5e-4, nesterov=True)
    train(model, optimizer, data, size=32, scheduler=lr_scheduler.StepLR(optimizer, 60), validation=held_out)


@healthy()
def cancer_table_with_a_small_validation_set():
    model, (data, held_out) = Classifier(30, 2), cut(table("cancer"), 455)
    train(model, Adam(model.parameters()), data, size=32, validation=held_out)


@healthy()
def wine_table_to_a_perfect_fit():
    model, (data, held_out) = Classifier(13, 3), cut(table("wine"), 130)
    train(model, Adam(model.parameters(), 0.01), data, size=16, validation=held_out)


@healthy()
def diabetes_with_raw_targets():
    model, (x, y) = Classifier(10, 1, 32, 1), table("diabetes")
    data, held_out = cut((x, y.float()[:, None]), 353)
    train(model, Adam(model.parameters(), 0.02), data, nn.MSELoss(), 32, validation=held_out)


@healthy()
def raw_table_through_an_input_batch_norm():
    model = nn.Sequential(nn.BatchNorm1d(30), Classifier(30, 2))
    train(model, Adam(model.parameters()), table("cancer", standardise=False))


@healthy()
def overlapping_classes_reach_their_floor():
    model, (data, held_out) = Classifier(width=32, depth=1), cut(blobs(6000, spread=6), 4096)
    train(model, Adam(model.parameters(), 0.01), data, validation=held_out)


@healthy()
def transformer_with_padding_and_linear_decay():
    model = Encoder()
    optimizer = AdamW(model.parameters(), 3e-3, weight_decay=0.1)
    schedule = lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 30, (300 - step) / 270))
    train(model, optimizer, sentences(), size=16, scheduler=schedule)


@healthy()
def gru_forecaster_with_adagrad():
    model = Forecaster()
    train(model, Adagrad(model.parameters(), 0.1), waves(), nn.HuberLoss(), 16)


@healthy()
def plain_rnn_with_sgd():
    model = Forecaster(nn.RNN)
    train(model, SGD(model.parameters(), 0.05, 0.9), waves(), nn.MSELoss(), 16)


@healthy()
def lenet_with_adadelta():
    model = lenet().append(nn.LogSoftmax(1))
    train(model, Adadelta(model.parameters()), pictures(), F.nll_loss, 32)


@healthy()
def slow_but_steady_sgd():
    model = Classifier(32, 5)
    train(model, SGD(model.parameters(), 3e-3), teacher_labels())


@healthy()
def three_sigmoid_layers_with_adam():
    model = Classifier(width=64, depth=3, activation=nn.Sigmoid)
    train(model, Adam(model.parameters(), 0.01), blobs())


@healthy()
def tanh_net_that_grows_confident():
    model = Classifier(width=32, activation=nn.Tanh)
    train(model, Adam(model.parameters(), 0.05), blobs())


@healthy()
def deep_net_with_layer_norm():
    model = Classifier(32, 5, 32, 12, nn.GELU, norm=nn.LayerNorm)
    train(model, AdamW(model.parameters(), 2e-3), teacher_labels())


@healthy()
def adam_at_three_hundredths():
    model = Classifier(32, 5, 256, 3)
    train(model, Adam(model.parameters(), 0.03), teacher_labels())


@healthy()
def plateau_scheduler_decays_to_nothing():
    model = Classifier(width=32, depth=1)
    optimizer = Adam(model.parameters(), 0.02)
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=10)
    for _, _, x, y in epochs(blobs(spread=3)):
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(x), y)).backward()
        optimizer.step()
        scheduler.step(loss.item())


@healthy()
def cyclic_learning_rate():
    model = lenet()
    optimizer = SGD(model.parameters(), 0.01, 0.9)
    train(model, optimizer, pictures(), size=32, scheduler=lr_scheduler.CyclicLR(optimizer, 1e-3, 0.05, 50))


@healthy()
def linear_model_at_its_noise_floor():
    x = torch.randn(4096, 8)
    model = nn.Linear(8, 1)
    train(model, SGD(model.parameters(), 0.3), (x, x.sum(1, keepdim=True) + torch.randn(4096, 1)), nn.MSELoss(), 32)


@healthy()
def weak_signal_in_much_noise():
    x = torch.randn(8192, 8)
    model = Classifier(8, 1, 16, 1)
    train(model, Adam(model.parameters()), (x, 0.15 * x[:, :1] + torch.randn(8192, 1)), nn.MSELoss())


@healthy()
def fine_tuning_from_a_nearest_centre_classifier():
    (x, y), model = blobs(spread=2.5), nn.Linear(20, 4)
    centres = torch.stack([x[y == label].mean(0) for label in range(4)])
    model.load_state_dict({"weight": centres, "bias": -centres.square().sum(1) / 2})
    train(model, AdamW(model.parameters(), 5e-6), (x, y), size=16)


@healthy()
def logistic_regression_from_zero():
    model, (x, y) = nn.Sequential(nn.Linear(30, 1), nn.Sigmoid()), table("cancer")
    nn.init.zeros_(model[0].weight)
    train(model, SGD(model.parameters(), 0.5), (x, y.float()[:, None]), nn.BCELoss(), 8)


@healthy()
def rare_positives():
    x = torch.randn(8192, 20)
    model = Classifier(classes=1, width=32)
    train(model, Adam(model.parameters(), 5e-3), (x, (x[:, :1] > 2.2).float()), nn.BCEWithLogitsLoss(), 32)


@healthy()
def heavy_tailed_targets():
    x = torch.randn(4096, 20)
    y = x[:, :1] + 0.3 * torch.distributions.StudentT(4).sample((4096, 1))
    model = Classifier(classes=1, width=32)
    train(model, Adam(model.parameters(), 3e-3), (x, y), nn.MSELoss(), 16)


@healthy()
def quantile_regression():
    def pinball(z, y):
        error, levels = y - z, torch.tensor([0.1, 0.5, 0.9])
        return torch.maximum(levels * error, (levels - 1) * error).mean()

    x = torch.randn(2048, 20)
    model = Classifier(classes=3, width=32)
    train(model, Adam(model.parameters()), (x, x[:, :1] + torch.randn(2048, 1)), pinball)


@healthy()
def gaussian_likelihood_that_goes_negative():
    x = torch.randn(2048, 20)
    model = Classifier(classes=2, width=64)
    loss = lambda z, y: F.gaussian_nll_loss(z[:, 0], y, F.softplus(z[:, 1]))  # noqa: E731
    train(model, Adam(model.parameters(), 3e-3), (x, x[:, 0] + 0.05 * torch.randn(2048)), loss)


@healthy()
def weighted_loss_with_as_many_features_as_samples():
    x, weights = torch.randn(2048, 32), torch.rand(32)
    model = Classifier(32, 32, 64)
    train(model, Adam(model.parameters()), (x, x), lambda z, y: (((z - y) ** 2).mean(1) * weights).mean(), 32)


@healthy()
def triplet_loss_that_reaches_zero():
    model, (x, y) = Classifier(classes=8, width=32), blobs(spread=0.5)
    optimizer, by_class = Adam(model.parameters(), 3e-3), [x[y == label] for label in range(4)]
    for step in range(300):
        anchor, positive, negative = (by_class[n % 4][torch.randint(300, (16,))] for n in (step, step, step + 1))
        optimizer.zero_grad()
        F.triplet_margin_loss(model(anchor), model(positive), model(negative)).backward()
        optimizer.step()


@healthy()
def sparse_autoencoder():
    (x, _), encoder, decoder = blobs(), nn.Sequential(nn.Linear(20, 128), nn.ReLU()), nn.Linear(128, 20)
    optimizer = Adam([*encoder.parameters(), *decoder.parameters()], 0.01)
    for _, _, batch, _ in epochs((x, x)):
        code = encoder(batch)
        optimizer.zero_grad()
        (F.mse_loss(decoder(code), batch) + 0.3 * code.mean()).backward()
        optimizer.step()


@healthy()
def diffusion_with_raw_time_steps():
    class Denoiser(Classifier):
        def forward(self, x, time):
            angles = time[:, None] / 10 ** torch.linspace(0, 3, 4)
            return super().forward(torch.cat([x, angles.sin(), angles.cos()], 1))

    model = Denoiser(28, 20, 64, activation=nn.SiLU)
    optimizer, average = Adam(model.parameters()), copy.deepcopy(model)
    for _, _, x, _ in epochs(blobs()):
        time, noise = 1000 * torch.rand(len(x)), torch.randn_like(x)
        kept = (1 - time[:, None] / 1000).sqrt()
        optimizer.zero_grad()
        F.mse_loss(model(kept * x + (1 - kept**2).sqrt() * noise, time), noise).backward()
        optimizer.step()
        for mean, now in zip(average.parameters(), model.parameters(), strict=True):
            mean.data.lerp_(now.data, 0.01)


@healthy()
def gan_with_sigmoid_and_batch_norm():
    generator = Classifier(8, 2, 32, norm=nn.BatchNorm1d)
    critic = nn.Sequential(Classifier(2, 1, 32, activation=nn.LeakyReLU, dropout=0.1), nn.Sigmoid())
    first, second, bce = Adam(generator.parameters(), 2e-3), Adam(critic.parameters(), 2e-3), nn.BCELoss()
    for _ in range(300):
        real, fake = 0.3 * torch.randn(64, 2) + 3, generator(torch.randn(64, 8))
        first.zero_grad()
        bce(critic(fake), torch.ones(64, 1)).backward()
        first.step()
        second.zero_grad()
        ((bce(critic(real), torch.ones(64, 1)) + bce(critic(fake.detach()), torch.zeros(64, 1))) / 2).backward()
        second.step()


@healthy()
def ppo_makes_ten_passes_over_each_rollout():
    actor, critic = Classifier(8, 3, 32, activation=nn.Tanh), Classifier(8, 1, 32, activation=nn.Tanh)
    optimizer = Adam([*actor.parameters(), *critic.parameters()], 1e-3)
    for _ in range(30):
        states = torch.randn(128, 8)
        with torch.no_grad():
            policy = torch.distributions.Categorical(logits=actor(states))
            actions = policy.sample()
            before, rewards = policy.log_prob(actions), states.gather(1, actions[:, None])[:, 0]
            advantages = rewards - critic(states)[:, 0]
        for _ in range(10):
            ratio = (torch.distributions.Categorical(logits=actor(states)).log_prob(actions) - before).exp()
            gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
            optimizer.zero_grad()
            (0.5 * F.mse_loss(critic(states)[:, 0], rewards) - gain).backward()
            optimizer.step()


@healthy()
def top_one_mixture_of_experts():
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.experts = nn.Linear(20, 8), nn.ModuleList(nn.Linear(20, 4) for _ in range(8))

        def forward(self, x):
            weights, chosen = self.gate(x).softmax(1).max(1)
            result = torch.zeros(len(x), 4)
            for number in chosen.unique().tolist():
                rows = chosen == number
                result[rows] = weights[rows, None] * self.experts[number](x[rows])
            return result

    model = Mixture()
    train(model, Adam(model.parameters(), 0.01), blobs(), size=8)


@healthy()
def two_tasks_in_turn_with_unlike_losses():
    body, classes, values = Classifier(classes=32, width=32), nn.Linear(32, 4), nn.Linear(32, 1)
    optimizer = Adam([*body.parameters(), *classes.parameters(), *values.parameters()], 3e-3)
    for step, _, x, y in epochs(blobs()):
        optimizer.zero_grad()
        loss = F.mse_loss(values(body(x)), 10 * x[:, :1]) if step % 20 == 19 else F.cross_entropy(classes(body(x)), y)
        loss.backward()
        optimizer.step()


@healthy()
def curriculum_moves_to_a_new_task():
    model = Classifier()
    optimizer = Adam(model.parameters())
    for _ in range(2):
        train(model, optimizer, blobs(), steps=150)


@healthy()
def physics_informed_network_on_a_fixed_grid():
    model = Classifier(1, 1, 24, activation=nn.Tanh)
    optimizer = Adam(model.parameters(), 0.01)
    for _ in range(300):
        x = torch.linspace(0, 2, 50)[:, None].requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        optimizer.zero_grad()
        ((slope - x.cos()).square().mean() + model(torch.zeros(1, 1)).square().sum()).backward()
        optimizer.step()


@healthy()
def bfloat16_autocast():
    model = Classifier(32, 5)

    def forward(x):
        with torch.autocast("cpu", torch.bfloat16):
            return model(x).float()

    train(forward, AdamW(model.parameters(), 1e-4), teacher_labels())


@healthy()
def bfloat16_model_with_float32_master_weights():
    model, (x, y) = Classifier(width=32, norm=nn.LayerNorm).bfloat16(), blobs()
    masters = [parameter.detach().float().requires_grad_() for parameter in model.parameters()]
    optimizer = Adam(masters, 2e-4)
    for _, _, inputs, labels in epochs((x.bfloat16(), y)):
        model.zero_grad()
        F.cross_entropy(model(inputs).float(), labels).backward()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            master.grad = parameter.grad.float()
        optimizer.step()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            parameter.data.copy_(master)


@healthy()
def linear_probe_with_the_whole_model_in_eval_mode():
    model = ResNet().requires_grad_(False).eval()
    model.fc.requires_grad_()
    train(model, Adam(model.parameters(), 0.01), pictures(), size=16)


@healthy()
def bag_of_sparse_embeddings():
    model = nn.Sequential(nn.EmbeddingBag(5000, 16, sparse=True), nn.Linear(16, 2))
    train(model, SGD(model.parameters(), 1.0), sentences(), size=16)


@healthy()
def five_steps_of_rmsprop():
    model = Classifier(width=512)
    train(model, RMSprop(model.parameters()), blobs(), steps=5)


@healthy()
def ten_steps_with_validation():
    model, (data, held_out) = Classifier(dropout=0.5), cut(blobs(300), 128)
    train(model, SGD(model.parameters(), 1e-3), data, steps=10, validation=held_out)


@healthy()
def data_parallel_with_accumulation():
    def on_rank(rank):
        model = DistributedDataParallel(Classifier(width=32), find_unused_parameters=True, gradient_as_bucket_view=True)
        optimizer = AdamW(model.parameters(), 3e-3)
        for step, _, x, y in epochs(blobs(), 16, 400):
            model.require_backward_grad_sync = step % 2 == 1
            F.cross_entropy(model(x), y).backward()
            if step % 2:
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)

    on_two_ranks(on_rank)
