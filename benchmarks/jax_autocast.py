"""`gb.amp.autocast` on a Flax transformer in bfloat16: error, memory, and times."""

import functools
import statistics
import time

import flax.linen as nn
import harness
import jax
import jax.numpy as jnp
import optax

import gradbridge as gb

ON_GPU = jax.default_backend() == "gpu"
LAYERS, WIDTH, BATCH, LENGTH, WORDS = (12, 1024, 16, 1024, 8192) if ON_GPU else (4, 128, 8, 64, 256)
HALF, BALANCED = gb.amp.autocast("bfloat16"), gb.checkpointing("balanced")
# Left to itself, XLA skips roundings wherever it fuses ops, which would flatter the errors.
EXACT = {"xla_allow_excess_precision": False}


class Transformer(nn.Module):
    dtype: object = None

    @nn.compact
    def __call__(self, tokens):
        dense, norm = (functools.partial(x, dtype=self.dtype) for x in (nn.Dense, nn.LayerNorm))
        attention = functools.partial(nn.MultiHeadAttention, WIDTH // 32, dtype=self.dtype)
        x = nn.Embed(WORDS, WIDTH, dtype=self.dtype)(tokens)
        for _ in range(LAYERS):
            x += attention()(norm()(x), mask=nn.make_causal_mask(tokens))
            x += dense(WIDTH)(nn.gelu(dense(4 * WIDTH)(norm()(x))))
        return dense(WORDS)(norm()(x))


def loss(params, tokens, dtype=None):
    logits = Transformer(dtype).apply(params, tokens[:, :-1]).astype("float32")
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def whole_tree_cast(params, tokens):
    return loss(jax.tree.map(lambda x: x.astype("bfloat16"), params), tokens)


TOKENS = jax.random.randint(jax.random.key(1), (BATCH, LENGTH + 1), 0, WORDS)
PARAMS = jax.jit(Transformer().init)(jax.random.key(0), TOKENS[:, :-1])


def compiled(step, options=None):
    """A new function each time, so that JAX's caches are of no help."""
    return jax.jit(lambda *args: step(*args)).lower(PARAMS, TOKENS).compile(options)


def errors():
    def flat(step):
        return jnp.concatenate([x.ravel() for x in jax.tree.leaves(step(PARAMS, TOKENS))])

    with jax.default_matmul_precision("highest"):
        exact = flat(compiled(jax.grad(loss), EXACT))
    for label, step, target in (
        ("the whole tree cast", jax.grad(whole_tree_cast), None),
        ("autocast inside grad", jax.grad(HALF(loss)), 0.02),
        ("autocast around grad", HALF(jax.grad(loss)), 0.02),
    ):
        error = jnp.linalg.norm(flat(compiled(step, EXACT)) - exact) / jnp.linalg.norm(exact)
        harness.report(f"the gradient's error: {label}", float(error), at_most=target)


def bytes_kept(function):
    """What `jax.vjp` holds for backward, apart from the parameters themselves."""

    def residuals(params, tokens):
        given = set(map(id, jax.tree.leaves(params)))
        pullback = jax.vjp(lambda params: function(params, tokens), params)[1]
        return list({id(x): x for x in jax.tree.leaves(pullback) if id(x) not in given}.values())

    return sum(x.size * x.dtype.itemsize for x in jax.eval_shape(residuals, PARAMS, TOKENS))


def memory():
    plain = bytes_kept(loss)
    for label, function, target in (
        ("the whole tree cast", whole_tree_cast, None),
        ("autocast", HALF(loss), None),
        ('"balanced"', BALANCED(loss), None),
        ('autocast and "balanced"', HALF(BALANCED(loss)), 0.25),
    ):
        kept = bytes_kept(function) / plain
        harness.report(f"bytes kept, over float32: {label}", kept, at_most=target)


def steps():
    flax = compiled(jax.grad(functools.partial(loss, dtype=jnp.bfloat16)))
    programs = {
        "Flax": flax,
        "autocast": compiled(jax.grad(HALF(loss))),
        'with "balanced"': compiled(jax.grad(HALF(BALANCED(loss)))),
        "both around grad": compiled(HALF(BALANCED(jax.grad(loss)))),
    }
    runs = {x: lambda x=x: jax.block_until_ready(programs[x](PARAMS, TOKENS)) for x in programs}
    times = harness.interleaved(runs, rounds=7)
    peaks = {name: each.memory_analysis().temp_size_in_bytes for name, each in programs.items()}
    for name in list(programs)[1:]:
        harness.report(
            f"a jitted step, over Flax's dtype=bfloat16: {name}",
            times[name] / times["Flax"],
            at_most=1.05 if ON_GPU and name == "autocast" else None,
            note=f"XLA's peak {peaks[name] / peaks['Flax']:.2f}",
        )


def compile_times():
    def seconds(step):
        start = time.process_time()
        compiled(step)
        return time.process_time() - start

    routes = {
        "plain": jax.grad(loss),
        "Flax's dtype=bfloat16": jax.grad(functools.partial(loss, dtype=jnp.bfloat16)),
        "autocast inside grad": jax.grad(HALF(loss)),
        "autocast around grad": HALF(jax.grad(loss)),
        'with "balanced"': jax.grad(HALF(BALANCED(loss))),
    }
    rounds = [{name: seconds(step) for name, step in routes.items()} for _ in range(3)]
    for name in list(routes)[1:]:
        ratio = statistics.median(each[name] / each["plain"] for each in rounds)
        target = 1.5 if name.startswith("autocast") else None
        harness.report(f"tracing and compiling, over plain: {name}", ratio, at_most=target)


if __name__ == "__main__":
    errors()
    memory()
    steps()
    compile_times()
    harness.finish()
