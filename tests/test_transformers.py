"""Hugging Face models under our name give eager attention's result, or a refusal that names the cause."""

import copy
from types import SimpleNamespace

import pytest

import numba_kernels as nk

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from torch.testing import assert_close  # noqa: E402
from transformers.masking_utils import create_causal_mask  # noqa: E402

import numba_kernels.torch as nkt  # noqa: E402
from numba_kernels._torch.lazy_mask import LazyMask  # noqa: E402
from tools.tiny_models import BATCHES, difference, tiny_config, tiny_model  # noqa: E402

OURS = nkt.register_with_transformers()
attend = transformers.AttentionInterface()[OURS]


@pytest.fixture
def device(fast_backend):
    torch.manual_seed(0)
    return "cuda" if fast_backend == "cuda" else "cpu"


@pytest.fixture
def on_the_cpu():
    with nk.using("cpu"), torch.no_grad():
        yield


def both(model_type, auto="AutoModelForCausalLM", **changes):
    config = tiny_config(model_type, **changes)
    return [tiny_model(config, auto, name) for name in (OURS, "eager")]


ENCODER, DECODER = ["no mask", "padded left", "padded right"], list(BATCHES)


@pytest.mark.parametrize(
    ("model_type", "auto", "batches", "calls_us"),
    [
        pytest.param("llama", "ForCausalLM", DECODER, True, id="the usual way"),
        pytest.param("bloom", "ForCausalLM", DECODER, False, id="a decoder with its own attention"),
        pytest.param("roformer", "ForMaskedLM", ENCODER, False, id="an encoder with its own attention"),
        pytest.param(
            "bigbird_pegasus", "ForCausalLM", ENCODER, True, id="a decoder that denies being causal"
        ),
        pytest.param("splinter", "", ENCODER, True, id="an encoder that does not say so"),
        pytest.param("doge", "ForCausalLM", DECODER, True, id="it changes its mask"),
        pytest.param("recurrent_gemma", "ForCausalLM", ENCODER, True, id="its padding reaches real tokens"),
        pytest.param("gemma2", "ForCausalLM", DECODER, True, id="a window and a soft cap"),
        pytest.param("t5", "ForSeq2SeqLM", [*ENCODER, "cache, padded"], True, id="a position bias"),
    ],
)
def test_results_are_eagers(on_the_cpu, model_type, auto, batches, calls_us):
    changes = {"attn_logit_softcapping": 0.5} if model_type == "gemma2" else {}
    ours, eager = both(model_type, f"AutoModel{auto}", **changes)
    with nk.trace() as trace:
        for name in batches:
            assert difference(BATCHES[name](ours), BATCHES[name](eager)) < 1e-4, name
    assert bool(trace.launches) == calls_us


@pytest.mark.parametrize(
    ("model_type", "inputs", "cause"),
    [
        ("deepseek_v32", {}, "indices=, for sparse attention"),
        ("gpt_oss", {}, "s_aux=, for attention sinks"),
        ("llama", {"output_attentions": True}, "output_attentions=, for the attention weights"),
        ("llama", {"temperature": 0}, "temperature=, for an unknown purpose"),
    ],
)
def test_an_argument_that_we_cannot_honour_is_refused(on_the_cpu, model_type, inputs, cause):
    model = tiny_model(tiny_config(model_type), "AutoModelForCausalLM", OURS)
    with pytest.raises(ValueError, match=f'Attention passes {cause}.*attn_implementation="eager"'):
        model(torch.tensor([[3, 4, 5]]), **inputs)


@pytest.mark.parametrize(
    ("queries", "options", "cause"),
    [
        (2, {}, "no mask for its 2 queries and 6 keys"),
        (6, {"sinks": torch.zeros(1)}, "sinks="),
        (6, {"block_indices": torch.zeros(1)}, "block_indices="),
        (6, {"sliding_window": 2}, "sliding_window= but no mask"),
        (6, {"cu_seq_lens_q": torch.tensor([0, 2, 6])}, "cu_seq_lens_q= but no mask"),
    ],
)
def test_a_call_without_a_mask_that_could_mean_two_things(on_the_cpu, queries, options, cause):
    x = torch.randn(1, 1, 6, 8)
    with pytest.raises(ValueError, match=cause):
        attend(SimpleNamespace(is_causal=True), x[:, :, -queries:], x, x, None, **options)


def test_a_causal_module_of_ones_own_needs_no_mask(on_the_cpu):
    x = torch.randn(1, 1, 6, 8)
    found, _ = attend(SimpleNamespace(is_causal=True), x, x, x, None, unset=None)
    assert_close(
        found.transpose(1, 2), torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
    )


CONFIGS = {name: transformers.LlamaConfig(attn_implementation=name) for name in (OURS, "eager")}


def mask_of(name, length=6):
    return create_causal_mask(CONFIGS[name], torch.zeros(1, length, 1), None, None)


def cut_to_the_last_queries(mask):
    return mask[:, :, -2:]


def written_through_a_view(mask):
    mask[..., 1:, 0] = -1e9
    return mask


@pytest.mark.parametrize(
    "change", [cut_to_the_last_queries, written_through_a_view, lambda mask: mask.clamp_(-1)]
)
@pytest.mark.parametrize("mode", ["no_grad", "inference_mode", "compiled"])
def test_what_a_model_does_to_its_mask_counts(on_the_cpu, change, mode):
    def model(x):
        mask = change(mask_of(OURS))
        return attend(None, x[:, :, -mask.shape[2] :], x, x, mask)[0].transpose(1, 2)

    x, mask = torch.randn(1, 1, 6, 8), change(mask_of("eager"))
    torch.compiler.reset()
    with torch.inference_mode(mode == "inference_mode"):
        found = (torch.compile(model, fullgraph=True, backend="aot_eager") if mode == "compiled" else model)(
            x
        )
    assert_close(
        found, torch.nn.functional.scaled_dot_product_attention(x[:, :, -mask.shape[2] :], x, x, mask)
    )


def test_a_usual_model_never_has_its_mask_built(on_the_cpu, monkeypatch):
    monkeypatch.delattr(LazyMask, "additive")
    model = tiny_model(tiny_config("llama"), "AutoModelForCausalLM", OURS)
    for run in BATCHES.values():
        run(model)
    assert mask_of(OURS, 100_000).keeps.numel() == 1


@pytest.mark.slow
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("how", ["checkpointed", "compiled whole", "compiled by layer"])
def test_training(device, how, padded):
    ours, eager = (model.to(device).train() for model in both("llama", num_hidden_layers=2))
    torch.compiler.reset()
    if how == "checkpointed":
        ours.gradient_checkpointing_enable()
    else:
        for module in [ours] if how == "compiled whole" else ours.model.layers:
            module.compile(fullgraph=True, backend="aot_eager")
    for length in (9, 13):
        tokens = torch.randint(99, (2, length), device=device)
        real = (torch.arange(length) >= torch.tensor([[3 * padded], [0]])).to(device)
        labels = tokens.masked_fill(~real.roll(1, 1) | ~real, -100)
        for model in ours, eager:
            model(tokens, real, labels=labels, use_cache=False).loss.backward()
    for found, expected in zip(ours.parameters(), eager.parameters(), strict=True):
        assert difference(found.grad, expected.grad) < 1e-4


@pytest.mark.gpu
def test_generate_compiles_its_steps_into_cuda_graphs():
    models = [model.cuda() for model in both("llama", num_hidden_layers=1)]
    tokens, real = torch.randint(5, 99, (2, 9)).cuda(), (torch.arange(9) >= torch.tensor([[3], [0]])).cuda()
    options = {
        "max_new_tokens": 6,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    found = models[0].generate(tokens, attention_mask=real, cache_implementation="static", **options)
    expected = models[1].generate(tokens, attention_mask=real, **options)
    assert difference(torch.stack(found.logits), torch.stack(expected.logits)) < 1e-4


def logits_of(model, implementation, tokens, padded, make_cache=lambda: None):
    """Of the real tokens: a prompt, then three more at once, then one at a time, through the cache."""
    model.set_attn_implementation(implementation)
    keeps = torch.ones_like(tokens)
    keeps[0, : 3 * padded] = 0
    positions, cache, logits, length = (keeps.cumsum(1) - 1).clamp(0), make_cache(), [], tokens.shape[1]
    with torch.no_grad(), nk.trace() as trace:
        for start, stop in [
            (0, length - 5),
            (length - 5, length - 2),
            (length - 2, length - 1),
            (length - 1, length),
        ]:
            step = {"attention_mask": keeps[:, :stop], "position_ids": positions[:, start:stop]}
            out = model(tokens[:, start:stop], past_key_values=cache, use_cache=True, **step)
            cache = out.past_key_values
            logits.append(out.logits)
    assert bool(trace.launches) == (implementation == "numba_kernels")
    return torch.cat(logits, 1)[keeps.bool()]


def assert_within_rounding(model, tokens, padded, **options):
    """No further from float64 than twice what "sdpa" is."""
    exact = logits_of(copy.deepcopy(model).double(), "sdpa", tokens, padded, **options)
    ours, theirs = (
        (logits_of(model, name, tokens, padded, **options) - exact).abs().max() for name in (OURS, "sdpa")
    )
    assert ours <= 2 * theirs


def test_real_gpt2():
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
        tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    except OSError as error:
        pytest.skip(f"GPT-2 cannot be downloaded: {error}")
    ids = tokenizer(
        "A kernel that anyone can read is a kernel that anyone can mend, and so it gets better. " * 2
    ).input_ids
    with nk.using("cpu"):
        assert_within_rounding(model, torch.tensor(ids[:32]).reshape(2, 16), padded=True)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("static", [False, True])
def test_a_small_llama(device, padded, static):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=99, num_hidden_layers=2, initializer_range=0.1, **sizes)
    model = transformers.LlamaForCausalLM(config).to(device, torch.float16).eval()
    cache = {"make_cache": lambda: transformers.StaticCache(config, max_cache_len=48)} if static else {}
    assert_within_rounding(model, torch.randint(99, (2, 40), device=device), padded, **cache)
