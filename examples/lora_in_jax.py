"""Train a peft LoRA on distilgpt2 with optax, in one jitted step.

The weights (about 350 MB) are downloaded on the first run.
"""

import jax
import optax
import peft
import torch
import transformers

import gradbridge as gb

NAME, LEARNING_RATE = "distilbert/distilgpt2", 1e-3
TEXT = "A gradient that crosses a bridge comes back the way that its value went."


def pretrained():
    """The model, and the tokens of one sentence."""
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids
    return transformers.AutoModelForCausalLM.from_pretrained(NAME), tokens


def with_lora(base):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, fan_in_fan_out=True, task_type="CAUSAL_LM")
    return peft.get_peft_model(base, config).eval()


def train(model, tokens, steps):
    """Train the adapters, and write them back into `model`. Returns the losses."""
    apply, params, base = gb.wrap_module(model, trainable_only=True)  # weight decay spares the base
    optimizer = optax.adamw(LEARNING_RATE, weight_decay=0.1)

    @jax.jit
    def step(params, base, state, ids):
        loss, grads = jax.value_and_grad(lambda p: apply(p, base, ids, labels=ids)[0].loss)(params)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    ids, state, losses = gb.convert(tokens, "jax"), optimizer.init(params), []
    for _ in range(steps):
        params, state, loss = step(params, base, state, ids)
        losses.append(float(loss))
    model.load_state_dict(gb.convert(params, "torch"), strict=False)
    return losses


def main(steps=30):
    base, tokens = pretrained()
    losses = train(with_lora(base), tokens, steps)
    print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}.")


if __name__ == "__main__":
    main()
