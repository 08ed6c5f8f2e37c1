"""`gb.amp.autocast` around an `await`: each task's JAX code gets that task's own setting."""

import asyncio
import contextlib
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import gradbridge as gb

X = jnp.full((1, 1), 1 + 2**-8 + 2**-9 + 2**-12)  # each dtype rounds this in its own way
BLOCKS = {
    "bfloat16": lambda: gb.amp.autocast("bfloat16"),
    "float16": lambda: gb.amp.autocast("float16"),
    "suspended": lambda: gb.amp.autocast(None),
    "balanced": lambda: gb.checkpointing("balanced"),
    "no block": contextlib.nullcontext,
}


def product(w):
    return (X @ w)[0, 0]


jitted, with_a_block = jax.jit(product), jax.grad(gb.checkpointing("none")(product))


def results():
    one = jnp.ones((1, 1))
    return {run(one).item() for run in (product, jitted, with_a_block)}


def expected(name):
    return {X.astype(name if "float" in name else "float32").item()}


@pytest.mark.parametrize("names", list(itertools.permutations(BLOCKS, 2)), ids=", ".join)
def test_each_task_has_its_own_setting(names):
    async def task(name, turns):
        seen = set()
        with BLOCKS[name]():
            for _ in range(turns):
                await asyncio.sleep(0)
                seen |= results()
        return seen, results()

    async def main():
        return await asyncio.gather(*map(task, names, (2, 3)))

    assert asyncio.run(main()) == [(expected(x), expected("no block")) for x in names]


def test_a_child_task_keeps_the_setting_that_its_parent_suspends():
    async def child():
        return results()

    async def main():
        with BLOCKS["bfloat16"]():
            started = asyncio.create_task(child())
            with BLOCKS["suspended"]():
                return results(), await started

    assert asyncio.run(main()) == (expected("suspended"), expected("bfloat16"))


def test_a_trace_that_holds_a_setting_is_not_shared():
    guest = jax.jit(gb.wrap(lambda w: (torch.tensor(np.asarray(X)) @ w).float(), "torch"))

    async def waits():
        with BLOCKS["bfloat16"]():
            await asyncio.sleep(0)
            return {guest(jnp.ones((1, 1))).item()}

    async def other():
        with pytest.raises(gb.BridgeError, match="Move the await out"):
            guest(jnp.ones((1, 1)))

    async def main():
        return (await asyncio.gather(waits(), other(), waits()))[::2]

    assert asyncio.run(main()) == [expected("bfloat16")] * 2
