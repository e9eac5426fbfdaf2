"""Tiny random models that between them use every option that transformers hands to an attention function."""

import importlib
import sys

import pytest
import torch
import transformers

import rudnn

# Large weights make large scores, so that softcap, sinks and position bias all move the result.
DECODER = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.3,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": 0,
}
CONFIGS = {
    "llama": DECODER,
    "gemma2": {**DECODER, "sliding_window": 3, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gpt_oss": {**DECODER, "sliding_window": 3, "num_local_experts": 2, "num_experts_per_tok": 2},
    # Its full-attention layers have heads of 512 channels, and no scale.
    "gemma4_text": {**DECODER, "sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
    | {"head_dim": 256, "num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.05}
    | {"global_head_dim": 512, "hidden_size_per_layer_input": 0},
    "t5": {"vocab_size": 32, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
    | {"decoder_start_token_id": 0, "eos_token_id": None},
}
TOKENS = torch.arange(1, 15).reshape(2, 7)
DOCUMENTS = TOKENS[0].split([2, 5])
LEFT_PADDED = torch.arange(7) >= torch.tensor([[0], [3]])


def build(kind, **changes):
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind] | changes)
    family = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    return family.from_config(config, attn_implementation="rudnn")


@pytest.mark.parametrize("real", [torch.ones_like(LEFT_PADDED), LEFT_PADDED], ids=["unpadded", "left-padded"])
@pytest.mark.parametrize("kind", CONFIGS)
def test_logits_and_gradients(kind, real, stock_and_rudnn, assert_same):
    targets = {"decoder_input_ids": TOKENS.flip(0)} if kind == "t5" else {}

    def step(model):
        return with_gradients(model, model(TOKENS, attention_mask=real.long(), **targets).logits[real])

    assert_same(*stock_and_rudnn(build(kind), step))


@pytest.mark.parametrize(
    ("kind", "cache"), [("llama", "dynamic"), ("gemma2", "static"), ("gpt_oss", "dynamic"), ("gemma4_text", "dynamic")]
)
def test_decoding(kind, cache, stock_and_rudnn, assert_same):
    def generate(model):
        options = {"cache_implementation": cache, "output_logits": True, "return_dict_in_generate": True}
        return dict(enumerate(model.generate(TOKENS[:1], max_new_tokens=3, do_sample=False, **options).logits))

    assert_same(*stock_and_rudnn(build(kind).eval(), generate))


def test_gemma4_has_its_real_head_sizes():
    sizes = [layer.self_attn.head_dim for layer in build("gemma4_text").model.layers]
    assert sizes == [256, 512]


def test_packed_documents_stay_apart(assert_same):
    model = build("llama")
    positions = torch.tensor([[0, 1, 2, 3, 0, 1, 2]])
    packed = model(TOKENS[:1], position_ids=positions, use_cache=False).logits
    assert_same({"second": model(TOKENS[:1, 4:]).logits}, {"second": packed[:, 4:]})


def flattened(**options):
    batch = transformers.DataCollatorWithFlattening(**options)([{"input_ids": part} for part in DOCUMENTS])
    return {name: value for name, value in batch.items() if name != "labels"}


def with_gradients(model, logits):
    names, parameters = zip(*model.named_parameters(), strict=True)
    return {"logits": logits, **dict(zip(names, torch.autograd.grad(logits.square().mean(), parameters), strict=True))}


def one_by_one(model):
    model.set_attn_implementation("eager")
    return torch.cat([model(part[None]).logits for part in DOCUMENTS], 1)


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss"])
def test_a_flattened_batch_runs_on_varlen_attention(kind, use_cache, monkeypatch, assert_same):
    monkeypatch.delattr(rudnn, "attention")
    model = build(kind)
    ours = with_gradients(model, model(**flattened(return_flash_attn_kwargs=True), use_cache=use_cache).logits)
    assert_same(with_gradients(model, one_by_one(model)), ours)


@pytest.mark.parametrize(
    ("boundaries", "mask"),
    [("return_seq_idx", None), ("return_flash_attn_kwargs", torch.ones(1, 1, 7, 7).tril().log())],
    ids=["by index", "beside a mask of the user's"],
)
def test_other_flattened_batches_stay_apart(boundaries, mask, assert_same):
    model = build("llama", num_hidden_layers=1)
    ours = model(**flattened(**{boundaries: True}), attention_mask=mask).logits
    assert_same({"logits": one_by_one(model)}, {"logits": ours})


def test_a_flattened_batch_compiles_whole(assert_same):
    model = build("llama", num_hidden_layers=1)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    ours = compiled(**flattened(return_flash_attn_kwargs=True), use_cache=False).logits
    assert_same({"logits": one_by_one(model)}, {"logits": ours})


def test_a_users_additive_mask(stock_and_rudnn, assert_same):
    mask = torch.randn(1, 1, 7, 7)
    assert_same(*stock_and_rudnn(build("llama"), lambda model: {"logits": model(TOKENS[:1], mask).logits}))


def test_autocast(stock_and_rudnn):
    with torch.autocast("cpu", torch.bfloat16):
        stock, ours = stock_and_rudnn(build("llama"), lambda model: model(TOKENS[:1]).logits)
    torch.testing.assert_close(ours, stock, rtol=0, atol=8 * torch.finfo(stock.dtype).eps * stock.abs().max().item())


def test_dropout_applies_in_training_and_follows_the_seed():
    model = build("llama", attention_dropout=0.5, num_hidden_layers=1)

    def logits(seed):
        torch.manual_seed(seed)
        return model(TOKENS[:1]).logits

    assert torch.equal(logits(1), logits(1))
    assert not torch.equal(logits(1), logits(2))
    model.eval()
    assert torch.equal(logits(1), logits(2))


def test_compiles_whole(assert_same):
    model = build("llama", num_hidden_layers=1)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_same(*({"logits": run(TOKENS, LEFT_PADDED, use_cache=False).logits} for run in (model, compiled)))


@torch.inference_mode()
def test_each_kind_of_mask_is_prepared_once_a_pass(monkeypatch):
    prepared, used = [], []
    prepare_mask, attention = rudnn.prepare_mask, rudnn.attention
    monkeypatch.setattr(rudnn, "prepare_mask", lambda mask: prepared.append(prepare_mask(mask)) or prepared[-1])
    monkeypatch.setattr(rudnn, "attention", lambda *qkv, **rest: used.append(rest["mask"]) or attention(*qkv, **rest))
    model = build("gemma2", num_hidden_layers=4)
    for passes in (1, 2):
        model(TOKENS[1:], LEFT_PADDED[1:])
        assert len(prepared) == 2 * passes
        assert sorted(map(id, used)) == sorted(map(id, 2 * prepared))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_edited_in_place_is_read_afresh(mode):
    attend = transformers.AttentionInterface()["rudnn"]
    query, key, value = torch.randn(3, 1, 1, 7, 8)
    with mode():
        mask = transformers.AttentionMaskInterface()["rudnn"](1, 7, 7, attention_mask=LEFT_PADDED[1:])
        mask[:] = torch.eye(7, dtype=torch.bool)
        output, _ = attend(torch.nn.Module(), query, key, value, mask)
    torch.testing.assert_close(output, value.transpose(1, 2))


@pytest.mark.parametrize("queries", [4, 1])
def test_a_window_applies_without_a_mask(queries):
    attend = transformers.AttentionInterface()["rudnn"]
    identity = torch.eye(4).expand(1, 1, 4, 4)
    output, _ = attend(torch.nn.Module(), torch.zeros(1, 1, queries, 4), identity, identity, None, sliding_window=2)
    assert output[0, -1, 0].tolist() == [0, 0, 0.5, 0.5]


def test_a_sink_for_each_query_takes_its_share():
    attend = transformers.AttentionInterface()["rudnn"]
    zeros, sinks = torch.zeros(1, 1, 2, 4), torch.tensor([1.0, 6.0]).log().reshape(1, 1, 2, 1)
    output, _ = attend(torch.nn.Module(), zeros, zeros, zeros + 1, None, sinks=sinks)
    torch.testing.assert_close(output[0, :, 0, 0], torch.tensor([1 / (1 + 1), 2 / (2 + 6)]))


def test_what_is_not_implemented_says_so():
    attend = transformers.AttentionInterface()["rudnn"]
    operands = torch.randn(3, 1, 1, 2, 8)
    starts = torch.tensor([0, 1, 2])
    for keywords, cause in (
        ({"temperature": 2.0}, "it passes `temperature`"),
        ({"indices": starts}, "it passes `indices`"),
        ({"cu_seq_lens_q": starts}, "only one of"),
        ({"seq_idx": starts[None]}, "an entry for each"),
    ):
        with pytest.raises(NotImplementedError, match=cause):
            attend(torch.nn.Module(), *operands, None, **keywords)
    with pytest.raises(NotImplementedError, match="as many queries as keys"):
        attend(
            torch.nn.Module(), operands[0, :, :, :1], *operands[1:], None, cu_seq_lens_q=starts, cu_seq_lens_k=starts
        )
    attend(torch.nn.Module(), *operands, None, temperature=None, use_cache=True)
    with pytest.warns(UserWarning, match="attention weights"):
        attend(torch.nn.Module(), *operands, None, output_attentions=True)


def test_a_model_with_attention_of_its_own_is_refused():
    config = transformers.BloomConfig(vocab_size=32, hidden_size=16, n_layer=1, n_head=2)
    model = transformers.AutoModel.from_config(config, attn_implementation="rudnn")
    with pytest.raises(ValueError, match="bloom models do not use"):
        model(TOKENS)


def test_without_transformers_the_error_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.delitem(sys.modules, "rudnn.integrations.transformers")
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'rudnn\[transformers\]'"):
        importlib.import_module("rudnn.integrations.transformers")
