"""One small network, trained in each of the ways that JAX scripts are written. NumPy works out what to expect."""

import functools
import itertools
import os

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"

import jax
import jax.numpy as jnp
import numpy as np
import optax
from cases import HEALTH, WATCHED, case, digest, expect, main

STEPS = 4
RATE = 0.1
NAMES = "one.kernel", "one.bias", "two.kernel", "two.bias"
random = np.random.default_rng(0)
X = random.normal(size=(32, 8, 6)).astype("float32")
Y = np.sin(X[..., :3])
KERNELS = [(random.normal(size=shape) / 3).astype("float32") for shape in ((6, 5), (5, 3))]


def initial(scale=1.0):
    layers = zip(("one", "two"), KERNELS, strict=True)
    return {name: {"kernel": jnp.array(x * scale), "bias": jnp.zeros(x.shape[1])} for name, x in layers}


def predict(params, x):
    hidden = jnp.tanh(x @ params["one"]["kernel"] + params["one"]["bias"])
    return hidden @ params["two"]["kernel"] + params["two"]["bias"]


def loss_fn(params, x, y):
    print("traced")  # so that the output shows if any of the script's Python runs again
    return jnp.mean((predict(params, x) - y) ** 2)


def by_numpy(weights, x, y):
    """The loss and its gradients."""
    hidden = np.tanh(x @ weights[0] + weights[1])
    error = hidden @ weights[2] + weights[3] - y
    outer = 2 * error / error.size
    inner = outer @ weights[2].T * (1 - hidden**2)
    return np.mean(error**2), [x.T @ inner, inner.sum(0), hidden.T @ outer, outer.sum(0)]


def expect_training(rate=None, gradients=True, evaluates=(), tensors_every=1, stored=np.asarray):
    """`evaluates` are the steps after which the script does."""
    weights = [KERNELS[0].astype(float), np.zeros(5), KERNELS[1].astype(float), np.zeros(3)]
    for step in range(STEPS):
        loss, slopes = by_numpy(weights, X[step], Y[step])
        expect("loss_output_0", step, loss)
        has_tensors = step % tensors_every == 0
        for name, weight, slope in zip(NAMES, weights, slopes, strict=True) if has_tensors else ():
            expect(name, step, stored(weight))
            if gradients:
                expect(f"gradient/{name}", step, slope)
        if gradients and has_tensors:
            expect("scalar/gradient_norm", step, np.sqrt(sum((slope**2).sum() for slope in slopes)))
        if rate:
            expect("scalar/learning_rate", step, rate(step))
        weights = [w - (rate(step) if rate else RATE) * slope for w, slope in zip(weights, slopes, strict=True)]
        if step in evaluates:
            expect("loss_output_0", evaluates.index(step), by_numpy(weights, X[-1], Y[-1])[0], "EVAL")


def report(tree):
    print(digest(jax.tree.leaves(tree)))


def make_step(optimizer, loss=loss_fn):
    def step(params, state, x, y):
        value, gradients = jax.value_and_grad(loss)(params, x, y)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    return step


def train(optimizer=None, loss=loss_fn, steps=STEPS, params=None, inputs=X, step=None):
    optimizer = optimizer or optax.sgd(RATE)
    params = params or initial()
    state = optimizer.init(params)
    step = step or jax.jit(make_step(optimizer, loss), donate_argnums=(0, 1))
    for number in range(steps):
        given = params["one"]["kernel"]
        params, state, value = step(params, state, inputs[number], Y[number])
        print(given.is_deleted(), float(value))
    report((params, state))
    return step


def with_optax():
    optimizer = optax.sgd(optax.exponential_decay(RATE, 1, 0.5))
    step = train(optimizer)
    arguments = initial(), optimizer.init(initial()), X[0], Y[0]
    print(step.lower(*arguments).as_text(), jax.make_jaxpr(step)(*arguments), type(step))
    expect_training(lambda step: RATE * 0.5**step)


def by_hand():
    """It returns no loss, and keeps a moving average that looks much like the weights."""

    @jax.jit
    def step(average, params, x, y):
        params = jax.tree.map(lambda p, g: p - RATE * g, params, jax.grad(loss_fn)(params, x, y))
        return jax.tree.map(lambda a, p: 0.9 * a + 0.1 * p, average, params), params

    @jax.jit
    def evaluate(params, x, y):
        return jnp.mean(jnp.argmax(predict(params, x), 1) == jnp.argmax(y, 1)), loss_fn(params, x, y)

    average = params = initial()
    for number in range(STEPS):
        average, params = step(average, params, X[number], Y[number])
        print(evaluate(params, X[-1], Y[-1]), jax.jit(predict)(params, X[-1]).sum())
    report(params)
    expect_training(evaluates=range(STEPS))


def apart(compiled):
    """The gradients and the update are separate calls."""
    optimizer = optax.sgd(RATE)
    params = initial()
    state = optimizer.init(params)
    differentiate = compiled(jax.value_and_grad(loss_fn))
    for number in range(STEPS):
        _, gradients = differentiate(params, X[number], Y[number])
        updates, state = compiled(optimizer.update)(gradients, state)
        params = compiled(optax.apply_updates)(params, updates)
    saliency = jax.grad(loss_fn, argnums=1)(params, X[0], Y[0])
    report((params, saliency))
    expect_training()


def in_halves():
    differentiate = jax.jit(jax.grad(loss_fn))
    params = initial()
    for number in range(STEPS):
        halves = [differentiate(params, X[number, rows], Y[number, rows]) for rows in (slice(4), slice(4, 8))]
        params = jax.tree.map(lambda p, a, b: p - RATE * (a + b) / 2, params, *halves)
    report(params)
    expect_training(gradients=False)


def linen():
    from flax import linen as nn
    from flax.training.train_state import TrainState

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(3, name="two")(jnp.tanh(nn.Dense(5, name="one")(x)))

    def objective(params, x, y):
        print("traced")
        output = Net().apply({"params": params}, x)
        return optax.squared_error(output, y).mean(), output

    @functools.partial(jax.jit, donate_argnames="state")
    def step(state, batch):
        (loss, output), gradients = jax.value_and_grad(objective, has_aux=True)(state.params, *batch)
        return state.apply_gradients(grads=gradients), {"largest": output.max(), "loss": loss}

    evaluate = jax.jit(lambda state, batch: {"loss": objective(state.params, *batch)[0]})
    state = TrainState.create(apply_fn=None, params=initial(), tx=optax.sgd(RATE))
    for number in range(STEPS):
        state, _ = step(state=state, batch=(X[number], Y[number]))
        evaluate(state, (X[-1], Y[-1]))
    report(state)
    expect_training(lambda _: RATE, evaluates=range(STEPS))


def with_nnx():
    """As in Flax's tutorial, the loss leaves the step only as a metric's running total."""
    from flax import nnx

    class Net(nnx.Module):
        def __init__(self):
            self.one = nnx.Linear(6, 5, kernel_init=lambda *_: jnp.array(KERNELS[0]), rngs=nnx.Rngs(0))
            self.two = nnx.Linear(5, 3, kernel_init=lambda *_: jnp.array(KERNELS[1]), rngs=nnx.Rngs(0))

    def objective(model, x, y):
        print("traced")
        loss = optax.squared_error(model.two(jnp.tanh(model.one(x))), y).mean()
        return loss, y

    @nnx.jit(donate_argnums=(0, 1, 2))
    def step(model, optimizer, metrics, x, y):
        (loss, _), gradients = nnx.value_and_grad(objective, has_aux=True)(model, x, y)
        metrics.update(loss=loss)
        optimizer.update(model, gradients)

    @nnx.jit
    def evaluate(model, metrics, x, y):
        metrics.update(loss=objective(model, x, y)[0])

    model = Net()
    optimizer = nnx.Optimizer(model, optax.sgd(RATE), wrt=nnx.Param)
    metrics = nnx.MultiMetric(loss=nnx.metrics.Average("loss"))
    for number in range(STEPS):
        step(model, optimizer, metrics, X[number], Y[number])
        evaluate(model, metrics, X[-1], Y[-1])
    report((nnx.state(model), metrics.compute()))
    expect_training(lambda _: RATE, evaluates=range(STEPS))


def sharded():
    mesh = jax.sharding.Mesh(jax.devices(), "data")
    rows = jax.NamedSharding(mesh, jax.P("data"))
    whole = jax.NamedSharding(mesh, jax.P())
    train(params=jax.device_put(initial(), whole), inputs=[jax.device_put(x, rows) for x in X])
    expect_training(lambda _: RATE)


def with_dropout():
    """The replay must draw the masks that the step drew, so the gradients are those that the step returns."""

    def noisy(params, key, x, y):
        return loss_fn(params, x * jax.random.bernoulli(key, 0.5, x.shape), y)

    @jax.jit
    def step(params, key, x, y):
        key, own = jax.random.split(key)
        loss, gradients = jax.value_and_grad(noisy)(params, own, x, y)
        jax.debug.print("loss {}", loss, ordered=True)
        return jax.tree.map(jnp.subtract, params, gradients), key, loss

    params = initial()
    key = jax.random.key(0)
    for number in range(STEPS):
        before = params
        params, key, loss = step(params, key, X[number], Y[number])
        expect("loss_output_0", number, loss)
        expect("gradient/one.kernel", number, before["one"]["kernel"] - params["one"]["kernel"])
    jax.effects_barrier()
    report(params)


def calling_back():
    def scale(x):
        print("called back")
        return np.ones_like(x)

    def scaled(params, x, y):
        return loss_fn(params, x * jax.pure_callback(scale, jax.ShapeDtypeStruct(x.shape, x.dtype), x), y)

    train(loss=scaled)
    expect_training(gradients=False)


def two_models():
    step = jax.jit(make_step(optax.sgd(RATE)))
    models = [(params, optax.sgd(RATE).init(params)) for params in (initial(), initial(2))]
    for number in range(STEPS):
        models = [step(*model, X[number], Y[number])[:2] for model in models]
    report(models)


def sweep():
    step = train()
    train(params=initial(2), steps=3, step=step)


def scan_steps(params, x, y):
    def body(params, batch):
        params, _, loss = make_step(optax.sgd(RATE))(params, optax.sgd(RATE).init(params), *batch)
        return params, loss

    return jax.lax.scan(body, params, (x, y))


def in_a_scan():
    """Each call makes two steps."""
    two_steps = jax.jit(scan_steps, donate_argnums=0)
    params = initial()
    for start in range(0, STEPS, 2):
        params, _ = two_steps(params, X[start : start + 2], Y[start : start + 2])
    report(params)
    expect_training(tensors_every=2)


def nan_in_a_scan():
    inputs = X.copy()
    inputs[5, 2, 1] = np.nan
    report(scan_steps(initial(), inputs[:8], Y[:8]))


def scan_with_no_losses():
    report(jax.jit(lambda params: scan_steps(params, X, Y)[0])(initial()))


def halves_in_a_scan():
    def step(params, state, x, y):
        def body(totals, half):
            return jax.tree.map(jnp.add, totals, jax.value_and_grad(loss_fn)(params, *half)), None

        zeros = 0.0, jax.tree.map(jnp.zeros_like, params)
        (total, gradients), _ = jax.lax.scan(body, zeros, (x.reshape(2, 4, -1), y.reshape(2, 4, -1)))
        return jax.tree.map(lambda p, g: p - RATE * g / 2, params, gradients), state, total / 2

    train(step=jax.jit(step))
    expect_training(gradients=False)


def in_pmap():
    def step(params, x, y):
        loss, gradients = jax.lax.pmean(jax.value_and_grad(loss_fn)(params, x, y), "devices")
        return jax.tree.map(lambda p, g: p - RATE * g, params, gradients), loss

    step = jax.pmap(step, "devices")
    evaluate = jax.pmap(lambda *args: {"loss": jax.lax.pmean(loss_fn(*args), "devices")}, "devices")
    params = jax.tree.map(lambda x: np.stack([x, x]), initial())
    for number in range(STEPS):
        params, _ = step(params, X[number].reshape(2, 4, -1), Y[number].reshape(2, 4, -1))
        evaluate(params, X[-1].reshape(2, 4, -1), Y[-1].reshape(2, 4, -1))
    report(params)
    expect_training(gradients=False, evaluates=range(STEPS), stored=lambda weight: np.stack([weight, weight]))


def evaluated_with_gradients():
    """As in Flax's example for MNIST, one function trains and evaluates. Halfway, another line takes over training."""
    differentiate = jax.jit(jax.value_and_grad(loss_fn))
    params = initial()
    for number in range(STEPS):
        if number < 2:
            _, gradients = differentiate(params, X[number], Y[number])
        else:
            gradients = differentiate(params, X[number], Y[number])[1]
        params = jax.tree.map(lambda p, g: p - RATE * g, params, gradients)
        if number != 1:
            differentiate(params, X[-1], Y[-1])
    report(params)
    expect_training(evaluates=(0, 2, 3))


def in_place():
    """The parameters are NumPy's arrays, and the same ones at every step."""
    differentiate = jax.jit(jax.value_and_grad(loss_fn))
    params = jax.tree.map(np.array, initial())
    for number in range(STEPS):
        _, gradients = differentiate(params, X[number], Y[number])
        for weight, gradient in zip(jax.tree.leaves(params), jax.device_get(jax.tree.leaves(gradients)), strict=True):
            weight -= RATE * gradient
    report(params)
    expect_training()


def on_explicit_axes():
    """JAX refuses to flatten a tensor whose columns are split in this way."""

    def objective(params, x, y):
        return loss_fn(params, x, y) + 0 * params["table"].sum()

    with jax.set_mesh(jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Explicit,))):
        table = jax.device_put(np.ones((3, 4), "float32"), jax.P(None, "model"))
        train(loss=objective, params=initial() | {"table": table})
    expect_training()


def with_no_tracing():
    step = jax.jit(make_step(optax.sgd(RATE)))
    calls = itertools.count()

    def strict(*args):
        with jax.no_tracing(next(calls) > 0):
            return step(*args)

    train(step=strict)
    try:
        strict(initial(), optax.sgd(RATE).init(initial()), X[0, :2], Y[0, :2])
    except RuntimeError as error:
        print("no_tracing" in str(error))
    expect_training()


def ahead_of_time():
    optimizer = optax.sgd(RATE)
    train(step=jax.jit(make_step(optimizer)).lower(initial(), optimizer.init(initial()), X[0], Y[0]).compile())


def nan_in_batch():
    inputs = X.copy()
    inputs[5, 2, 1] = np.nan
    train(steps=9, inputs=inputs)


def nan_in(stage):
    """Only the batch of step 5 has a row of zeros."""

    def faulty(params, x, y):
        squares = jnp.sum((x @ params["one"]["kernel"]) ** 2, 1)
        if stage == "forward":
            return loss_fn(params, x, y) + 0.01 * jnp.log(squares).mean()  # makes -inf
        return loss_fn(params, x, y) + 0.01 * jnp.sqrt(squares).mean()  # has no slope

    inputs = X.copy()
    inputs[5, 2] = 0
    train(loss=faulty, steps=9, inputs=inputs)


def nan_in_update():
    train(optax.sgd(lambda count: jnp.where(count == 5, jnp.inf, RATE)), steps=9)


def large():
    """Too large for its donated weights to be copied at every step."""
    params = initial() | {"table": jnp.ones((600, 500))}
    inputs = X.copy()
    inputs[21] *= 1e30

    def with_table(params, x, y):
        return loss_fn(params, x, y) + jnp.mean((x.sum() * params["table"] / 100) ** 2)

    train(optax.adam(0.01), with_table, 24, params, inputs)


def recompiled():
    step = jax.jit(make_step(optax.sgd(RATE)))
    params = initial()
    state = optax.sgd(RATE).init(params)
    for rows in range(1, 9):
        params, state, _ = step(params, state, X[rows, :rows], Y[rows, :rows])
    report(params)


def with_errors():
    """The script's own errors reach it as they are."""
    step = train()
    spent = initial()
    state = optax.sgd(RATE).init(spent)
    step(spent, state, X[0], Y[0])
    for params, x in ((spent, X[0]), (initial(), X[0, :, :2])):
        try:
            step(params, state, x, Y[0])
        except (RuntimeError, TypeError, ValueError) as error:
            print(type(error), error)
    with jax.debug_nans(True):
        try:
            jax.jit(make_step(optax.sgd(RATE)))(initial(), state, X[0] * np.nan, Y[0])
        except FloatingPointError as error:
            print(error)


def on_a_device():
    """Statistics are computed by JAX, as they are for an accelerator."""
    from unittest import mock

    if WATCHED:
        with (
            mock.patch("tensortap.injector.jax.arrays._is_on_host", return_value=False),
            mock.patch("tensortap.injector.graph.summaries._LEAST_ELEMENTS", 1),
        ):
            train()
    else:
        train()
    expect_training()


for function in (with_optax, by_hand, in_halves, linen, with_nnx, sharded, with_dropout, calling_back, two_models):
    case(function.__name__, function)
for function in (halves_in_a_scan, in_pmap, evaluated_with_gradients, in_place, on_explicit_axes):
    case(function.__name__, function)
for function in (sweep, scan_with_no_losses, ahead_of_time, large, recompiled, with_errors, with_no_tracing):
    case(function.__name__, function, HEALTH)
for function in (in_a_scan, nan_in_batch, nan_in_update, nan_in_a_scan):
    case(function.__name__, function, HEALTH)
case("jitted_apart", apart, compiled=jax.jit)
case("eager", apart, compiled=lambda function: function)
case("nan_in_forward", nan_in, HEALTH, stage="forward")
case("nan_in_backward", nan_in, HEALTH, stage="backward")
case("health", by_hand, HEALTH)
case("health_apart", apart, HEALTH, compiled=jax.jit)
case("on_a_device", on_a_device, HEALTH)

if __name__ == "__main__":
    main()
