"""Hugging Face models under our name give eager attention's result, or a refusal that names the cause."""

import copy
import itertools
from types import SimpleNamespace

import pytest

import numba_kernels as nk

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from torch.testing import assert_close  # noqa: E402
from transformers import masking_utils  # noqa: E402

import numba_kernels.torch as nkt  # noqa: E402
from numba_kernels._torch import hugging_face  # noqa: E402
from numba_kernels._torch.lazy_mask import LazyMask  # noqa: E402
from tools.tiny_models import BATCHES, difference, tiny_config, tiny_model  # noqa: E402

OURS = nkt.register_with_transformers()
attend, make_mask = transformers.AttentionInterface()[OURS], transformers.AttentionMaskInterface()[OURS]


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


def offsets_of(*ends):
    return dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor(ends, dtype=torch.int32))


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
        pytest.param("gpt_oss", "ForCausalLM", DECODER, True, id="sinks"),
        pytest.param("modernbert", "ForMaskedLM", ENCODER, True, id="a window on both sides"),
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
        (2, {"sliding_window": 2, "is_causal": False}, "sliding_window= but no mask"),
        (6, {"cu_seq_lens_q": torch.tensor([0, 2, 6])}, "only one of cu_seq_lens_q= and"),
        (6, offsets_of(0, 2, 9), "cu_seq_lens_q= that do not count its 1 rows of 6 queries"),
    ],
)
def test_a_call_without_a_mask_that_could_mean_two_things(on_the_cpu, queries, options, cause):
    x = torch.randn(1, 1, 6, 8)
    with pytest.raises(ValueError, match=cause):
        attend(SimpleNamespace(is_causal=True), x[:, :, -queries:], x, x, None, **options)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("options", [{"unset": None}, {"sliding_window": 2}, offsets_of(0, 2, 6)])
def test_a_module_of_ones_own_needs_no_mask(on_the_cpu, causal, options):
    x, i, j = torch.randn(1, 1, 6, 8), torch.arange(6)[:, None], torch.arange(6)
    keeps = ((j <= i) | (not causal)) & (abs(i - j) < options.get("sliding_window", 6))
    keeps &= ((i < 2) == (j < 2)) | ("cu_seq_lens_q" not in options)
    found, _ = attend(SimpleNamespace(is_causal=causal), x, x, x, None, **options)
    assert_close(found.transpose(1, 2), torch.nn.functional.scaled_dot_product_attention(x, x, x, keeps))


def test_offsets_of_another_part_of_the_model_are_refused(on_the_cpu):
    x, offsets = torch.randn(1, 1, 6, 8), offsets_of(0, 2, 6)
    attend(None, x, x, x, torch.zeros(1, 1, 6, 6), **offsets)
    offsets["cu_seq_lens_q"][-1] = 4
    with pytest.raises(ValueError, match="do not count"):
        attend(None, x, x, x, torch.zeros(1, 1, 6, 6), **offsets)


def in_documents(*numbers):
    packed = masking_utils.packed_sequence_mask_function(torch.tensor([numbers, [0] * 8]))
    return lambda function: masking_utils.and_masks(function, packed)


BANDS = {
    "causal": masking_utils.causal_mask_function,
    "full": masking_utils.bidirectional_mask_function,
    "window": masking_utils.sliding_window_causal_mask_function(3),
    "window of one": masking_utils.sliding_window_causal_mask_function(1),
    "left side": masking_utils.sliding_window_overlay(3),
    "both sides": masking_utils.sliding_window_bidirectional_mask_function(2),
    "unknown": lambda batch, head, i, j: (i + j) % 3 == 0,
}
DOCUMENTS = lambda function: function, in_documents(0, 0, 0, 1, 2, 2, 2, 2), in_documents(*[0, 0, 1, 1] * 2)
# Queries, keys, and the positions of the first of each: a prompt, caches, cross attention.
PLACES = (8, 8, 0, 0), (3, 8, 5, 0), (1, 8, 7, 0), (3, 8, 0, 0), (3, 8, 2, 0), (2, 4, 6, 4), (8, 5, 0, 0)
PADDINGS = None, "11111111", "00011111", "11100000", "10110111", "00000000"


@pytest.mark.parametrize("band", BANDS)
def test_every_kind_of_mask_is_eagers(on_the_cpu, band):
    for packed, place, padding in itertools.product(DOCUMENTS, PLACES, PADDINGS):
        real = None if padding is None else torch.tensor([[*map(int, padding)], [1] * 8]).bool()
        options = {"mask_function": packed(BANDS[band]), "attention_mask": real, "dtype": torch.float64}
        mask, eager = (make(2, *place, **options) for make in (make_mask, masking_utils.eager_mask))
        q, k, v = (torch.randn(2, 2, length, 4, dtype=torch.float64) for length in (*place[:2], place[1]))
        expected = (q @ k.mT / 2 + eager).softmax(-1) @ v
        assert_close(attend(None, q, k, v, mask)[0].transpose(1, 2), expected)
        assert not mask.is_built
        assert torch.equal(mask, eager), (place, padding)


CONFIGS = {name: transformers.LlamaConfig(attn_implementation=name) for name in (OURS, "eager")}


def mask_of(name, length=6):
    return masking_utils.create_causal_mask(CONFIGS[name], torch.zeros(1, length, 1), None, None)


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


@pytest.mark.parametrize("model_type", ["llama", "gpt_oss"])
def test_a_usual_model_has_no_mask_of_queries_by_keys(on_the_cpu, monkeypatch, model_type):
    def only_for_one_query(batch, queries, *others, **options):
        assert queries == 1
        return by_elements(batch, queries, *others, **options)

    by_elements = masking_utils.sdpa_mask
    monkeypatch.setattr(masking_utils, "sdpa_mask", only_for_one_query)
    monkeypatch.delattr(LazyMask, "visible")
    model = tiny_model(tiny_config(model_type), "AutoModelForCausalLM", OURS)
    for run in BATCHES.values():
        run(model)


@pytest.mark.parametrize(
    ("model_type", "given"),
    [("llama", "positions"), ("llama", "both"), ("llama", "offsets"), ("gpt_oss", "offsets")],
)
def test_packed_documents_train_as_each_would_alone(device, monkeypatch, model_type, given):
    forms = []
    monkeypatch.setattr(
        hugging_face, "attention_varlen", lambda *a, **k: forms.append(1) or nkt.attention_varlen(*a, **k)
    )
    ours, eager = (model.to(device) for model in both(model_type))
    documents = [torch.randint(99, (1, length), device=device) for length in (7, 1, 10)]
    inputs = {"position_ids": torch.cat([torch.arange(each.shape[1]) for each in documents])[None]}
    inputs |= {} if given == "positions" else offsets_of(0, 7, 8, 18)
    # With a cache, transformers does not look for documents in the positions.
    found = ours(
        torch.cat(documents, 1), use_cache=given == "offsets", **{n: x.to(device) for n, x in inputs.items()}
    ).logits
    assert_same_training(ours, found, eager, torch.cat([eager(each).logits for each in documents], 1))
    assert len(forms) == ours.config.num_hidden_layers


@pytest.mark.parametrize("padding", [slice(0), slice(3), slice(-3, None)])
def test_sinks_train(device, padding):
    ours, eager = (model.to(device) for model in both("gpt_oss"))
    tokens = torch.randint(99, (2, 18), device=device)
    real = torch.ones_like(tokens)
    real[0, padding] = 0
    assert_same_training(ours, ours(tokens, real).logits, eager, eager(tokens, real).logits)


def assert_same_training(ours, found, eager, expected):
    assert difference(found.detach(), expected.detach()) < 1e-4
    weights = torch.randn_like(found)
    torch.autograd.backward((found, expected), (weights, weights))
    for (name, mine), theirs in zip(ours.named_parameters(), eager.parameters(), strict=True):
        assert difference(mine.grad, theirs.grad) < 1e-4, name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "batch"),
    [
        *itertools.product(["checkpointed", "compiled by layer"], ["plain", "left", "right", "positions"]),
        *itertools.product(["compiled whole"], ["plain", "left", "offsets"]),
    ],
)
def test_training(device, how, batch):
    ours, eager = (model.to(device).train() for model in both("llama", num_hidden_layers=2))
    torch.compiler.reset()
    if how == "checkpointed":
        ours.gradient_checkpointing_enable()
    else:
        for module in [ours] if how == "compiled whole" else ours.model.layers:
            module.compile(fullgraph=True, backend="aot_eager")
    for length in (9, 13):
        tokens = torch.randint(99, (1 if batch == "offsets" else 2, length))
        inputs = {"input_ids": tokens, "labels": tokens}
        if batch in ("positions", "offsets"):
            inputs["position_ids"] = torch.cat([torch.arange(4), torch.arange(length - 4)])[None]
            inputs |= offsets_of(0, 4, length) if batch == "offsets" else {}
        else:
            real = torch.arange(length) >= torch.tensor([[0 if batch == "plain" else 3], [0]])
            real = inputs["attention_mask"] = real.flip(1) if batch == "right" else real
            inputs["labels"] = tokens.masked_fill(~real.roll(1, 1) | ~real, -100)
        for model in ours, eager:
            model(**{name: x.to(device) for name, x in inputs.items()}, use_cache=False).loss.backward()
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


@pytest.mark.gpu
@pytest.mark.parametrize("batch", ["packed", "padded"])
def test_a_long_batch_trains_in_less_memory_than_one_mask(batch):
    length = 2**16
    config = tiny_config("mistral", num_hidden_layers=1)
    model = tiny_model(config, "AutoModel", OURS).to("cuda", torch.bfloat16)
    i = torch.arange(length, device="cuda")[None]
    inputs = {"position_ids": i % 5000} if batch == "packed" else {"attention_mask": i < 60_000}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model(i % 99, use_cache=False, **inputs).last_hidden_state.float().mean().backward()
    assert torch.cuda.max_memory_allocated() - before < length**2 // 4
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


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
