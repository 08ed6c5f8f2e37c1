"""`gb.memory_budget`: that steps fit, when it plans again, and how it lives with a model."""

import copy
import functools
import inspect
import io
import itertools
import sys

import pytest
import torch
import transformers
from budget_checks import Stack, X, assert_like_plain, least_of, on_x, peak_of, train
from replay_checks import Spy, assert_same_bits, balanced, bf16
from torch import nn

import gradbridge as gb
from gradbridge.adapters._saving.sizes import format_size, parse_size
from gradbridge.adapters._torch import private
from gradbridge.adapters._torch.budget import meters, plan, profiles

TOKENS = torch.arange(8 * 32).view(8, 32) % 61
SIZES = {"num_hidden_layers": 4, "hidden_size": 32, "num_attention_heads": 2, "vocab_size": 64}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(intermediate_size=128, **SIZES))


def gpt2():
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, n_positions=32, **SIZES)
    return transformers.GPT2LMHeadModel(config)


def resnet():
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[64, 64], depths=[3, 2])
    return transformers.ResNetForImageClassification(config)


def chain():
    layers = ((nn.Linear(16, 16), nn.GELU(), nn.ReLU(inplace=True)) for _ in range(8))
    return nn.Sequential(*itertools.chain(*layers))


def language(model):
    return model(TOKENS, labels=TOKENS).loss


def vision(model):
    return model(X.view(8, 1, 32, 32).expand(-1, 3, -1, -1), labels=TOKENS[:, 0] % 2).loss


def step(model, loss=on_x):
    model.zero_grad()
    return peak_of(lambda: loss(model).backward())


MODELS = {
    "Llama": (llama, language),
    "GPT-2 under autocast": (gpt2, bf16()(language)),
    "ResNet": (resnet, vision),
    "a flat chain": (chain, lambda model: model(X.repeat(4, 1)).sum()),
}


@pytest.mark.parametrize(("build", "loss"), MODELS.values(), ids=MODELS)
def test_every_step_fits_and_has_plain_torchs_bits(build, loss):
    model = build().train()
    least, plain = least_of(model, loss), step(model, loss)
    assert least < 0.7 * plain
    for budget in least, (least + plain) // 2:
        gb.memory_budget(model, budget)
        first, later = step(model, loss), step(model, loss)
        assert first <= budget
        assert budget - 0.2 * plain <= later <= budget
    model.zero_grad()
    assert_like_plain(model, loss, budget)


def test_a_hugging_face_cache_gets_each_token_once():
    model, lengths = llama().train(), []

    def loss(model):
        output = model(TOKENS, labels=TOKENS, output_hidden_states=True)
        lengths.append(output.past_key_values)
        return output.loss + sum(each.mean() for each in output.hidden_states)

    assert_like_plain(model, loss)
    assert {layer.keys.shape[2] for cache in lengths for layer in cache.layers} == {32}


def test_a_budget_that_cannot_be_met_names_what_takes_it():
    model = nn.Sequential(Stack().blocks[0], nn.Linear(16, 2000))
    budget = gb.memory_budget(model, "1MB")
    with pytest.raises(gb.BridgeError, match=r"least that it needs is .*\n.*float32\[512, 2000\]"):
        model(X).exp().sum().backward()
    model.zero_grad()
    with pytest.raises(gb.BridgeError, match=r"Raise the budget.*compress"):
        model(X)
    assert "cannot fit" in str(budget)
    model(X[:8]).sum().backward()


def test_running_out_of_memory_in_the_first_step_says_what_takes_it():
    @torch.library.custom_op("gradbridge_tests::too_large", mutates_args=())
    def too_large(x: torch.Tensor) -> torch.Tensor:
        raise torch.OutOfMemoryError("out of memory")

    model = nn.Sequential(nn.Linear(16, 2000), nn.Identity())
    model[1].forward = too_large
    gb.memory_budget(model, "1GB")
    with pytest.raises(torch.OutOfMemoryError, match=r"3.91 MiB for float32\[512, 2000\] from 0"):
        model(X)


@pytest.fixture
def measured(monkeypatch):
    """A list that grows by one with each measured step."""
    steps, run = [], plan.MeasuredForward.run
    monkeypatch.setattr(plan.MeasuredForward, "run", lambda *x: (steps.append(1), run(*x))[1])
    return steps


def test_a_longer_batch_fits_at_its_first_step_and_a_near_one_is_not_measured(measured):
    model = Stack(depth=8)
    budget = least_of(model, on_x)
    gb.memory_budget(model, budget)
    measured.clear()
    for rows, count in (64, 1), (16, 1), (256, 2), (512, 3), (500, 3), (256, 3), (400, 4):
        assert step(model, lambda model, rows=rows: model(X[:rows])) <= budget
        assert len(measured) == count


def test_an_integer_that_sets_no_size_is_soon_ignored(measured):
    class Counted(Stack):
        def forward(self, x, number):
            return super().forward(x)

    model = Counted()
    gb.memory_budget(model, "1GB")
    for number in range(1, 6):
        model.zero_grad()
        model(X, number).backward()
    assert len(measured) == 2


def test_accumulated_gradients_and_unfrozen_weights_fit():
    model = Stack(lambda: nn.Linear(64, 64))
    budget, plain = least_of(model, on_x), copy.deepcopy(model)
    gb.memory_budget(model, budget)
    for frozen in 3, 3, 0, 0, 0:
        for each in model, plain:
            each.requires_grad_().blocks[:frozen].requires_grad_(False)
            assert peak_of(lambda each=each: each(X).backward()) <= budget or each is plain
    assert_same_bits(*([x.grad for x in each.parameters()] for each in (model, plain)))


def test_a_settled_step_has_no_mode_and_evaluation_is_left_alone(measured):
    model, seen = Stack(), []
    budget = gb.memory_budget(model, least_of(model, on_x))
    last = model.blocks[-1]
    last.register_forward_hook(lambda *_: seen.append((private.modes(), "forward" in vars(last))))
    measured.clear()
    with torch.no_grad():
        model(X)
    assert (seen, measured) == ([([], False)], [])
    assert "no step has been measured" in str(budget)
    train(model, on_x)
    assert seen[-1][0] == []
    assert "run again: 3 x blocks.* (Residual)" in str(budget).replace("4 x", "3 x")


def test_a_roomy_budget_redoes_nothing():
    model = Stack()
    assert_like_plain(model, on_x, "1GiB", redone=False)
    with Spy() as spy:
        train(model, on_x, steps=1)
    assert spy.calls["sin"] == 4


def test_balanced_is_taken_where_it_measures_as_cheaper(monkeypatch):
    monkeypatch.setattr(profiles, "_PER_OP", 10**8)  # as if each product took 0.1 s
    monkeypatch.setattr(profiles._Clock, "replaying", lambda *_: 0)
    model = Stack(nn.GELU, depth=12)
    budget = 0.7 * step(model)
    model.zero_grad()
    assert_like_plain(model, on_x, budget, redone=False)
    assert '"balanced"' in str(model.forward.plan)
    assert step(model) <= budget


def test_int8_lowers_the_least_budget():
    model = Stack(depth=24)
    least = least_of(model, on_x, compress="int8")
    assert least < 0.8 * least_of(model, on_x)
    expected = train(model, on_x)
    budget = gb.memory_budget(model, least, compress="int8")
    assert max(step(model), step(model)) <= least
    assert "packed inputs" in str(budget)
    torch.testing.assert_close(train(model, on_x), expected, rtol=0.05, atol=0.01)


def test_a_block_that_the_measured_step_skipped_is_run_again():
    class Skipping(Stack):
        skipped = 0

        def forward(self, x):
            for index, block in enumerate(self.blocks):
                x = x if index == self.skipped else block(x)
            return x.sum()

    model = Skipping(depth=6)
    gb.memory_budget(model, budget := least_of(model, on_x))
    step(model)
    model.skipped = 1
    assert step(model) <= budget


def test_without_a_budget_the_plan_follows_free_memory(monkeypatch):
    model, free = Stack(depth=8), []
    plain, least = step(model), least_of(model, on_x)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(meters.Meter, "free", lambda _: (free[-1], int(1.1 * free[-1])))
    gb.memory_budget(model)
    for available in 2 * plain, 2 * plain, plain // 2, least, 2 * plain:
        free.append(available)
        peak = step(model)
        assert peak <= available
    assert peak == plain
    free.append(least // 2)
    model.zero_grad()
    with pytest.raises(gb.BridgeError, match="Free some memory"):
        model(X)


def test_copies_and_pickles_have_no_budget_and_remove_leaves_nothing():
    model = Stack()
    before = {each: set(vars(each)) for each in model.modules()}
    signature, names = inspect.signature(model.forward), list(model.state_dict())
    budget = gb.memory_budget(model, least_of(model, on_x))
    expected = train(model, on_x)
    assert (inspect.signature(model.forward), list(model.state_dict())) == (signature, names)
    torch.save(model, file := io.BytesIO())
    assert b"gradbridge" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for other in loaded, copy.deepcopy(model), copy.deepcopy(loaded):
        assert other.forward.__self__ is other
        assert_same_bits(train(other, on_x), expected)
    model.zero_grad()
    pending = model(X)
    budget.remove(), budget.remove()
    pending.backward()
    assert_same_bits([each.grad for each in model.parameters()], expected[0][0][1:])
    assert {each: set(vars(each)) for each in model.modules()} == before


@pytest.mark.parametrize("budget_first", [True, False])
def test_lora(budget_first):
    import peft  # takes seconds, which at the top of the file every worker would spend

    def lora(model):
        torch.manual_seed(0)
        options = {"target_modules": ["q_proj", "up_proj"], "init_lora_weights": False}
        return peft.get_peft_model(model, peft.LoraConfig(lora_dropout=0.1, **options)).train()

    base = llama()
    plain = lora(copy.deepcopy(base))
    budget = 0.6 * step(plain, language)
    model = base if budget_first else lora(base)
    gb.memory_budget(model, budget)
    model = lora(model) if budget_first else model
    assert_same_bits(train(model, language), train(plain, language))
    assert step(model, language) <= budget


def test_trainer(tmp_path):
    def trained(budget):
        torch.manual_seed(0)
        model = llama()
        budget = budget and gb.memory_budget(model, budget)
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=2, gradient_accumulation_steps=2, use_cpu=True, disable_tqdm=True
        )
        rows = [{"input_ids": x, "labels": x, "unused": "text"} for x in TOKENS.repeat(4, 1)]
        transformers.Trainer(model, arguments, train_dataset=rows).train()
        return model.state_dict(), str(budget)

    (expected, _), (found, description) = trained(None), trained("2.5MB")
    assert_same_bits(found, expected)
    assert "run again" in description


COMPILERS = {
    "in place": lambda block: (block.compile(backend="aot_eager"), block)[1],
    "wrapped": functools.partial(torch.compile, backend="aot_eager"),
}


@pytest.mark.filterwarnings("ignore:The .grad attribute")
@pytest.mark.parametrize("compiled", COMPILERS.values(), ids=COMPILERS)
def test_compiled_blocks(compiled):
    model = Stack(nn.Dropout, depth=8)
    model.blocks = nn.ModuleList(map(compiled, model.blocks))
    expected, plain = train(model, on_x), step(model)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    gb.memory_budget(model, 0.6 * plain)
    assert_same_bits(train(model, on_x), expected)
    assert step(model) <= 0.6 * plain
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs


def test_inside_other_blocks():
    for around in balanced, torch.autograd.graph.save_on_cpu:

        def loss(model, around=around):
            with around():
                return model(X)

        assert_like_plain(Stack(nn.Dropout), loss, "1.1MB", redone=around is balanced)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("first", [True, False], ids=["measured", "settled"])
def test_an_interrupt_leaves_torch_and_the_model_as_they_were(first):
    model, x = Stack(lambda: nn.Dropout(0.5), depth=2), X[:256]
    loss = bf16()(lambda model: model(x))
    expected, least = train(model, loss), least_of(model, loss)

    def profile(frame, event, _):
        if "budget" in frame.f_code.co_filename and next(events) == point:
            raise KeyboardInterrupt

    gb.memory_budget(model, least)
    train(model, loss)
    members = {each: set(vars(each)) for each in model.modules()}
    for point in itertools.count(40, 997 if first else 53):
        events = itertools.count()
        if first:  # Python drops an interrupt in a weak reference's callback, which adds bytes
            gb.memory_budget(model, "1GB")
        model.zero_grad()
        try:
            sys.setprofile(profile)
            loss(model).backward()
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
        assert (private.modes(), private.top_hooks(True)) == ([], None)
        assert {each: set(vars(each)) for each in model.modules()} == members
        if next(events) <= point:
            break
    assert point > 500
    assert_same_bits(train(model, loss), expected)


@pytest.mark.parametrize(
    ("size", "nbytes"), [("12GiB", 12 << 30), (" 1.5 mb", 1_500_000), ("64B", 64), (2e9, 2 * 10**9)]
)
def test_sizes(size, nbytes):
    assert parse_size(size) == nbytes <= parse_size(format_size(nbytes, up=True))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        *(([Stack(), x], {}, "12GiB") for x in ("12", "12 G", "", -1, 0, 0.5, True, [1], 1e999)),
        ([Stack(), "1GB"], {"compress": "int4"}, '"int8" or None'),
        ([Stack(), "1GB"], {"offload": True}, '"cpu" or None'),
        ([torch.sin, "1GB"], {}, "needs a torch.nn.Module"),
        ([torch.compile(Stack()), "1GB"], {}, "Compile its blocks"),
    ],
)
def test_bad_arguments(arguments, options, message):
    with pytest.raises(gb.BridgeError, match=message):
        gb.memory_budget(*arguments, **options)


def test_a_cpu_needs_a_budget():
    with pytest.raises(gb.BridgeError, match="Pass a budget"):
        gb.memory_budget(model := Stack())
        model(X)
