"""What `transformers` makes of exported folders. It needs torch, and not fnpar.

Standard input has a JSON list of [folder, prompt, chat, tokens to add]. Each folder's result goes
into a file beside it.
"""

import json
import sys

import numpy as np
import torch
import transformers

for folder, prompt, chat, count in json.load(sys.stdin):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values()), report
    inputs = tokenizer(prompt, return_tensors="pt")
    if chat:
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
    tokens = inputs["input_ids"]
    with torch.no_grad():
        logits = model(tokens).logits.numpy()
        mask = torch.ones_like(tokens)
        whole = model.generate(tokens, attention_mask=mask, max_new_tokens=count, do_sample=False)
    text = tokenizer.decode(whole[0, tokens.shape[1] :], skip_special_tokens=True)
    np.savez(f"{folder}.npz", tokens=tokens.numpy(), logits=logits, text=json.dumps(text))
