"""`scaled_dot_product_attention` beside PyTorch's, alone and inside Hugging Face models."""

import copy

import pytest

import numba_kernels as nk

torch = pytest.importorskip("torch")
from torch.nn.attention import SDPBackend, bias, sdpa_kernel  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import numba_kernels.torch as nkt  # noqa: E402

SAME = [(2, 2, 5, 8), (2, 2, 7, 8), (2, 2, 7, 4)]
CASES = {  # the shapes of q, k, v and an additive mask; options
    "plain": (SAME, {}),
    "causal": (SAME, {"is_causal": True, "scale": -0.3}),
    "two axes": ([(5, 8), (7, 8), (7, 4), (5, 7)], {}),
    "three axes": ([(3, 5, 8), (3, 7, 8), (3, 7, 4), (3, 1, 7)], {}),
    "five axes": ([(2, 3, 2, 5, 8), (2, 1, 2, 7, 8), (3, 2, 7, 4), (3, 1, 5, 7)], {}),
    "one head of queries": ([(1, 1, 5, 8), *SAME[1:]], {}),
    "one head of keys": ([SAME[0], (7, 8), SAME[2]], {}),
    "groups": ([(2, 6, 5, 8), *SAME[1:], (6, 5, 7)], {"enable_gqa": True}),
    "other groups for v": ([(2, 6, 5, 8), SAME[1], (2, 3, 7, 4)], {"enable_gqa": True}),
    "wide": ([(1, 4, 5, 300), (1, 2, 7, 300), (1, 2, 7, 512), (5, 7)], {"enable_gqa": True}),
    "no keys": ([SAME[0], (2, 2, 0, 8), (2, 2, 0, 4)], {}),
    "no batch": ([(0, *shape[1:]) for shape in SAME], {}),
}


@pytest.fixture
def device(fast_backend):
    torch.manual_seed(0)
    return "cuda" if fast_backend == "cuda" else "cpu"


def compare(shapes, device, *more, **options):
    inputs = [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]
    ours = nkt.scaled_dot_product_attention(*inputs, *more, **options)
    with sdpa_kernel(SDPBackend.MATH):
        theirs = torch.nn.functional.scaled_dot_product_attention(*inputs, *more, **options)
    dout = torch.randn_like(theirs)
    found, expected = (
        (out, *torch.autograd.grad(out, inputs, dout, materialize_grads=True)) for out in (ours, theirs)
    )
    assert_close(found, expected)


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_are_pytorchs(device, name):
    compare(CASES[name][0], device, **CASES[name][1])


def test_masks_that_hide_a_whole_row(device):
    keeps = torch.rand(2, 1, 5, 7, device=device) < 0.6
    keeps[:, :, 2] = False
    compare(SAME, device, keeps)
    compare(SAME, device, keeps.double().log())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_padding_by_the_lowest_float(device, dtype):
    """As many models mask. A query that is itself padding gets the mean of v, and must spread no NaN."""
    x = torch.randint(-2, 3, (1, 2, 4, 8), device=device).to(dtype).requires_grad_()
    mask = torch.full((4, 4), torch.finfo(dtype).min, dtype=dtype, device=device).fill_diagonal_(0)
    mask[0, 0] = mask[0, 1]
    out = nkt.scaled_dot_product_attention(x, x, x, mask)
    assert torch.equal(out, torch.cat([x.mean(2, keepdim=True), x[:, :, 1:]], 2))
    out[:, :, 1:].sum().backward()
    assert_close(x.grad, torch.tensor([[0], [1], [1], [1]]).to(x).expand_as(x))


@pytest.mark.parametrize(("make", "diagonal"), [(bias.causal_upper_left, 0), (bias.causal_lower_right, 2)])
def test_causal_bias_objects(device, make, diagonal):
    inputs = [torch.randn(shape, dtype=torch.float64, device=device) for shape in SAME]
    keeps = torch.ones(5, 7, dtype=torch.bool, device=device).tril(diagonal)
    expected = torch.nn.functional.scaled_dot_product_attention(*inputs, keeps)
    assert_close(nkt.scaled_dot_product_attention(*inputs, make(5, 7)), expected)


def test_dropout_follows_the_generator(device):
    zeros, eye = (x.double().to(device) for x in (torch.zeros(64, 8), torch.eye(64)))
    results = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(nkt.scaled_dot_product_attention(zeros, zeros, eye, dropout_p=0.5))
    assert torch.equal(results[0], results[1]) and results[0].unique().tolist() == [0, 1 / 32]
    assert 0.45 < (results[0] == results[2]).double().mean() < 0.55


def test_heads_that_differ_need_enable_gqa():
    q, k = torch.ones(4, 2, 8), torch.ones(2, 2, 8)
    with pytest.raises(ValueError, match="enable_gqa"):
        nkt.scaled_dot_product_attention(q, k, k)


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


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
        (logits_of(model, name, tokens, padded, **options) - exact).abs().max()
        for name in (nkt.register_with_transformers(), "sdpa")
    )
    assert ours <= 2 * theirs


def test_real_gpt2(transformers):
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
def test_a_small_llama(transformers, device, padded, static):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=99, num_hidden_layers=2, initializer_range=0.1, **sizes)
    model = transformers.LlamaForCausalLM(config).to(device, torch.float16).eval()
    cache = {"make_cache": lambda: transformers.StaticCache(config, max_cache_len=48)} if static else {}
    assert_within_rounding(model, torch.randint(99, (2, 40), device=device), padded, **cache)


@pytest.mark.parametrize("family", ["Gemma2", "T5", "Bert"])
def test_softcap_position_bias_and_encoders(transformers, family):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "vocab_size": 99}
    sizes |= (
        {"head_dim": 8, "num_key_value_heads": 1, "sliding_window": 4, "attn_logit_softcapping": 0.01}
        if family == "Gemma2"
        else {}
    )
    torch.manual_seed(0)
    tokens, keeps = torch.randint(99, (2, 9)), torch.arange(9) < torch.tensor([[9], [6]])
    results, more = [], {"decoder_input_ids": tokens} if family == "T5" else {}
    for name in ("eager", nkt.register_with_transformers()):
        torch.manual_seed(0)
        config = getattr(transformers, f"{family}Config")(attn_implementation=name, **sizes)
        with nk.using("cpu"), nk.trace() as trace:
            results.append(transformers.AutoModel.from_config(config).eval()(tokens, keeps, **more)[0][keeps])
    assert trace.launches
    assert_close(*results)
