"""Continue a left-padded batch of prompts with a Hugging Face model whose attention runs on rudnn.

    python examples/run_a_hugging_face_model.py

Needs `pip install 'rudnn[transformers]'`, and downloads distilbert/distilgpt2.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rudnn.integrations.transformers import register

MODEL = "distilbert/distilgpt2"
PROMPTS = ["The president of the United", "Thank you very"]

register()
device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="rudnn").to(device)
tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left", pad_token="<|endoftext|>")

batch = tokenizer(PROMPTS, padding=True, return_tensors="pt").to(device)
new_tokens = 20 if device == "cuda" else 2  # a CPU interprets the kernels, at seconds a token
tokens = model.generate(**batch, max_new_tokens=new_tokens, do_sample=False, pad_token_id=tokenizer.pad_token_id)
for text in tokenizer.batch_decode(tokens, skip_special_tokens=True):
    print(text)
