"""A real pretrained model gives the same logits and gradients on rudnn. Texts are short, as kernels are interpreted."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"
TEXTS = ["The lighthouse keeper climbed the stairs every evening at six.", "It rained."]


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(NAME, attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0)


@pytest.fixture(scope="module")
def encode():
    tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left", pad_token="<|endoftext|>")
    return lambda texts: tokenizer(texts, padding=True, return_tensors="pt")


@pytest.mark.parametrize("texts", [TEXTS[:1], TEXTS], ids=["unpadded", "left-padded"])
@torch.inference_mode()
def test_logits(model, encode, stock_and_rudnn, assert_same, texts):
    batch = encode(texts)
    real = batch.attention_mask.bool()
    assert_same(*stock_and_rudnn(model, lambda model: {"logits": model(**batch).logits[real]}))


@pytest.mark.parametrize("texts", [TEXTS[:1], TEXTS], ids=["unpadded", "left-padded"])
def test_logits_from_a_static_cache(model, encode, stock_and_rudnn, assert_same, texts):
    def generate(model):
        result = model.generate(
            **encode(texts),
            max_new_tokens=2,
            do_sample=False,
            cache_implementation="static",
            output_logits=True,
            return_dict_in_generate=True,
        )
        return dict(enumerate(result.logits))

    assert_same(*stock_and_rudnn(model, generate))


def test_gradients_of_a_training_step(model, encode, stock_and_rudnn, assert_same):
    tokens = encode(TEXTS[:1]).input_ids

    def step(model):
        names, parameters = zip(*model.named_parameters(), strict=True)
        loss = model.train()(tokens, labels=tokens).loss
        model.eval()
        return dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))

    assert_same(*stock_and_rudnn(model, step))
