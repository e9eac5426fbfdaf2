"""Hold `rudnn.attention` to its error bound on the q, k and v of a real model reading a real text.

    python examples/real_attention_inputs.py [TEXT]

Needs `pip install 'rudnn[transformers]'`, and downloads distilbert/distilgpt2.
"""

import sys

import torch
from transformers import AutoModel, AutoTokenizer

import rudnn
import rudnn_reference

MODEL = "distilbert/distilgpt2"
# The opening of Charles Dickens's A Tale of Two Cities.
TEXT = (
    "It was the best of times, it was the worst of times, it was the age of wisdom, it was the age of foolishness, "
    "it was the epoch of belief, it was the epoch of incredulity, it was the season of Light, it was the season of "
    "Darkness, it was the spring of hope, it was the winter of despair, we had everything before us, we had nothing "
    "before us, we were all going direct to Heaven, we were all going direct the other way"
)


def capture(text: str, device: str) -> list[torch.Tensor]:
    """Each layer's q, k and v, stacked as (3, 1, heads, tokens, head size) and strided as the model has them."""
    model = AutoModel.from_pretrained(MODEL).to(device)
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, truncation=True, return_tensors="pt").to(device)
    projections: list[torch.Tensor] = []
    for block in model.h:
        block.attn.c_attn.register_forward_hook(lambda module, inputs, output: projections.append(output))
    model(**tokens)
    return [qkv.unflatten(2, (3, model.config.n_head, -1)).permute(2, 0, 3, 1, 4) for qkv in projections]


@torch.no_grad()
def main(text: str) -> int:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layers = capture(text, device)
    print(f"{MODEL}, {layers[0].shape[3]} tokens, bfloat16; evidence: {'gpu' if device == 'cuda' else 'interpreter'}")
    print("layer  lowest score  highest score  worst error  error / bound")
    within_bound = True
    for layer, qkv in enumerate(layers):
        q, k, v = qkv.bfloat16()
        exact = rudnn_reference.attention(q, k, v, causal=True)["out"]
        error = (rudnn.attention(q, k, v, causal=True).double() - exact.mid).abs()
        within_bound &= bool((error <= exact.rad).all())
        lowest, highest = (q.float() @ k.float().mT * q.shape[-1] ** -0.5).tril().aminmax()
        print(f"{layer:5}  {lowest:12.1f}  {highest:13.1f}  {error.max():11.1e}  {(error / exact.rad).max():13.2f}")
    print("Every element is within its bound." if within_bound else "Some element is outside its bound.")
    return 0 if within_bound else 1


if __name__ == "__main__":
    sys.exit(main(" ".join(sys.argv[1:]) or TEXT))
