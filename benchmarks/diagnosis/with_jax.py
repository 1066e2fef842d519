"""Diagnoses faulty and healthy runs in JAX. Run it with JAX's interpreter. It exits with 1 if a verdict is wrong.

The runs are model-written and model-labelled.
"""

import argparse
import functools
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax.training.train_state import TrainState
from sklearn.datasets import load_digits

from tensortap.sdk import record
from tensortap.trials import diagnose

DIGITS = load_digits()
BATCH = 32


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def log_of_softmax(logits, labels):
    return -(jax.nn.one_hot(labels, 10) * jnp.log(nn.softmax(200 * logits))).sum(1).mean()


def with_a_norm(logits, labels):
    return cross_entropy(logits, labels) + 0.01 * jnp.linalg.norm(logits - jax.lax.stop_gradient(logits))


def train(
    seed,
    optimizer=lambda: optax.adam(3e-3),
    loss=cross_entropy,
    activation=nn.relu,
    widths=(64,),
    steps=300,
    rows=1500,
    noisy_labels=0.0,
    bad_step=None,
    ragged=False,
    scanned=False,
):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            for width in widths:
                x = activation(nn.Dense(width)(x))
            return nn.Dense(10)(x)

    @jax.jit
    def loss_of(params, x, y):
        return loss(Net().apply(params, x), y)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, x, y):
        value, gradients = jax.value_and_grad(loss_of)(state.params, x, y)
        return state.apply_gradients(grads=gradients), value

    random = np.random.default_rng(seed)
    order = random.permutation(len(DIGITS.data))
    images = (DIGITS.data[order] / 16).astype("float32")
    labels = np.where(
        random.random(len(order)) < noisy_labels, random.integers(0, 10, len(order)), DIGITS.target[order]
    )
    state = TrainState.create(apply_fn=None, params=Net().init(jax.random.key(seed), images[:1]), tx=optimizer())
    if scanned:
        scan = jax.jit(lambda state, x, y: jax.lax.scan(lambda state, batch: step(state, *batch), state, (x, y)))
        for _ in range(steps // 25):
            batches = random.integers(0, rows, (25, BATCH))
            state, _ = scan(state, images[batches], labels[batches])
            loss_of(state.params, images[1500:], labels[1500:])
        return
    for number in range(steps):
        batch = random.integers(0, rows, BATCH + number * ragged)
        x = images[batch]
        x[0] = np.nan if number == bad_step else x[0]
        state, _ = step(state, x, labels[batch])
        if number % 25 == 24:
            loss_of(state.params, images[1500:], labels[1500:])


def warm_cosine():
    return optax.warmup_cosine_decay_schedule(0, 5e-3, 30, 300)


#: Each run's options, the rule that names its fault, and words that the finding must have.
RUNS = {
    "nan_in_a_batch": ({"bad_step": 40, "steps": 60}, "non_finite", "step 40, in the input batch"),
    "log_of_zero": ({"loss": log_of_softmax, "steps": 60}, "non_finite", "(log_of_softmax)"),
    "norm_of_zero": ({"loss": with_a_norm, "steps": 60}, "non_finite", "backward pass of with_jax.py"),
    "rate_too_high": ({"optimizer": lambda: optax.adam(3.0)}, "learning_rate_too_high", "adam"),
    "rate_too_low": ({"optimizer": lambda: optax.sgd(1e-6)}, "learning_rate_too_low", "sgd"),
    "no_slope": ({"activation": jnp.round}, "zero_gradients", "Dense_0.kernel"),
    "deep_sigmoids": (
        {"activation": nn.sigmoid, "widths": (32,) * 10, "optimizer": lambda: optax.sgd(0.1)},
        "vanishing_gradients",
        "Dense_0",
    ),
    "few_noisy_rows": ({"rows": 150, "noisy_labels": 0.3, "widths": (256,), "steps": 800}, "overfitting", ""),
    "ragged_batches": ({"ragged": True, "steps": 12}, "recompilation", "x was float32[42,64]"),
    "scanned_rate_too_low": ({"optimizer": lambda: optax.sgd(1e-6), "scanned": True}, "learning_rate_too_low", "sgd"),
    "adam": ({}, None, ""),
    "scanned": ({"scanned": True}, None, ""),
    "momentum": ({"optimizer": lambda: optax.sgd(0.05, 0.9), "activation": nn.tanh}, None, ""),
    "scheduled_and_clipped": (
        {"optimizer": lambda: optax.chain(optax.clip_by_global_norm(1), optax.adamw(warm_cosine()))},
        None,
        "",
    ),
    "injected_rate": ({"optimizer": lambda: optax.inject_hyperparams(optax.rmsprop)(1e-3)}, None, ""),
    "accumulating": ({"optimizer": lambda: optax.MultiSteps(optax.adam(5e-3), 4), "steps": 600}, None, ""),
    "deeper": ({"widths": (64,) * 4, "activation": nn.gelu}, None, ""),
}


def is_right(name, seed, folder, verbose):
    options, cause, words = RUNS[name]
    with record(folder) as recording:
        train(seed, **options)
    diagnosis = diagnose(recording.trial)
    problems = [finding for finding in diagnosis.findings if finding.is_problem]
    failures = [one.reason for one in (*diagnosis.skipped, *recording.trial.gaps) if "failed" in one.reason]
    right = [(one.rule, words in one.message) for one in problems[:1]] == [(cause, True)] * bool(cause) and not failures
    if verbose or not right:
        print(f"{'ok   ' if right else 'WRONG'} {name}, seed {seed}: {cause or 'healthy'}")
        for line in (*(f"{one.severity} {one.rule}: {one.message}" for one in diagnosis.findings), *failures):
            print(f"      {line}", flush=True)
    return right


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(RUNS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="show the findings of right diagnoses too")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rights = {name: is_right(name, options.seed, Path(folder, name), options.verbose) for name in options.names}
    for kind, is_faulty in (("faulty", True), ("healthy", False)):
        own = [right for name, right in rights.items() if bool(RUNS[name][1]) == is_faulty]
        print(f"{kind} runs with the right verdict: {sum(own)} of {len(own)}")
    sys.exit(0 if all(rights.values()) else 1)


if __name__ == "__main__":
    main()
