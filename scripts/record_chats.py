"""Records what `transformers` makes of some conversations, as JSON Lines on standard output."""

import json

import transformers

TURN = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
MARKED = (
    "{{ '<|im_start|>' + message.role + '\n' }}{% set said = message.content + '<|im_end|>' %}"
    "{% if message.role == 'assistant' %}{% generation %}{{ said }}{% endgeneration %}"
    "{% else %}{{ said }}{% endif %}{{ '\n' }}"
)
CHATS = [
    [("user", "What is 2 + 2?"), ("assistant", "4")],
    [
        ("system", "Answer in French."),
        ("user", "Hello"),
        ("assistant", "Bonjour, ça va ? 😀"),
        ("user", "Hello"),
        ("assistant", "Hello"),
    ],
    [
        ("user", "Show <b>code</b> & {{ braces }}"),
        ("assistant", "```python\nprint('a')\n```\n"),
        ("user", "Thanks!"),
    ],
    [("assistant", "May I help?"), ("user", "  yes \n"), ("assistant", "  Good.  ")],
]

if __name__ == "__main__":
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    apply, marked = tokenizer.apply_chat_template, tokenizer.chat_template.replace(TURN, MARKED)
    for chat in CHATS:
        messages = [{"role": role, "content": content} for role, content in chat]
        tokens = apply(messages, return_dict=True)["input_ids"]
        masked = apply(
            messages, chat_template=marked, return_dict=True, return_assistant_tokens_mask=True
        )
        assert masked["input_ids"] == tokens
        prompted = apply(messages, add_generation_prompt=True, tokenize=False)
        record = {"tokens": tokens, "answers": masked["assistant_masks"], "prompted": prompted}
        print(json.dumps({"messages": messages, **record}))
