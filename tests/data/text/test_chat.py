import json
from pathlib import Path

import numpy as np
import pytest

from fnpar import UsageError, data
from fnpar.data import describe, load_tokenizer, read_inputs, stored_tokenizer
from tests.data.text.conftest import spelt
from tests.sweeps import slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RECORDED = Path(__file__).parents[2] / "recordings/smollm2/chats.jsonl"
TURNS = (
    "{% for m in messages %}[{{ m.role[0] }}]{{ m.content | trim }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[a]{% endif %}"
)


def talk(*texts):
    roles = ["user", "assistant"] * len(texts)
    return {"messages": [{"role": r, "content": x} for r, x in zip(roles, texts, strict=False)]}


def read(*records, tokenizer="tok", context=40, **options):
    lines = (x if isinstance(x, str) else json.dumps(x) for x in records)
    Path("a.jsonl").write_text("\n".join(lines))
    options = {"validation_path": "a.jsonl"} | options
    return data.chat(path="a.jsonl", tokenizer=tokenizer, context=context, **options)


def test_tokens_and_answers_are_those_of_transformers(letters):
    recorded = [json.loads(line) for line in RECORDED.read_text().splitlines()]
    joined = {"prompt": "One plus one is ", "completion": "two"}
    dataset = read(*recorded, joined, tokenizer=SMOL, context=80)
    inputs, labels = dataset.train["inputs"], dataset.train["labels"]
    tokenizer = stored_tokenizer(json.loads(json.dumps(describe(dataset))))
    for row, chat in enumerate(recorded):
        tokens, padding = chat["tokens"], 81 - len(chat["tokens"])
        assert inputs[row].tolist() == (tokens + [2] * padding)[:-1]
        answers = np.where(chat["answers"], tokens, -100).tolist()
        assert labels[row].tolist() == answers[1:] + [-100] * padding
        assert tokenizer.render(chat["messages"], add_generation_prompt=True) == chat["prompted"]
    # Tokenized as one text, the prompt's last space would be part of the answer.
    assert tokenizer.decode(labels[-1]) == "two<|im_end|>"
    assert tokenizer.decode(inputs[-1]).startswith("One plus one is two<|im_end|>")
    assert (dataset.classes, tokenizer.begin, tokenizer.stops) == (49152, None, {"<|im_end|>": 2})


@pytest.mark.parametrize(
    ("template", "text", "answers"),
    [
        (TURNS, "[u]a</s>[a]a</s>[u]b</s>[a]c d</s>", "_______a</s>________c d</s>"),
        (  # A token of its own ends a turn, and the end token comes only at the very end.
            TURNS.replace("{{ eos_token }}", "<turn>").replace("[a]", "[a]{% else %}</s>"),
            "[u]a<turn>[a]a<turn>[u]b<turn>[a]c d<turn></s>",
            "_______a<turn>________c d<turn>",
        ),
        (  # It changes the last question, and prompts with more than it prints.
            TURNS.replace("]{{", "]{{ '!' * (loop.revindex < 3 and m.role == 'user') }}{{").replace(
                "[a]", "[a]hm"
            ),
            "[u]a</s>[a]a</s>[u]!b</s>[a]c d</s>",
            "_______a</s>_________c d</s>",
        ),
        (  # It never ends an answer.
            "{{ bos_token }}{% for m in messages %}\n{% generation %}{{ m.role[0] }}:"
            "{{ m.content | trim }}{% endgeneration %};{% endfor %}",
            "<s>u:a;a:a</s>;u:b;a:c d</s>;",
            "______a</s>_______c d</s>",
        ),
    ],
)
def test_only_answers_count_and_each_is_ended(letters, template, text, answers):
    letters(chat_template=template, bos_token={"content": "<s>"})
    split = read(talk("a", "a", "b", " c d\n")).train
    assert spelt(split["inputs"][0]).startswith(text + "</s>")
    assert spelt(split["labels"][0]).rstrip("_") == answers


def test_the_other_forms_of_an_example(letters):
    calls = "{{ m.tool_calls | tojson if m.tool_calls }}{{ eos_token }}"
    letters(chat_template="{{ tools | length if tools }}" + TURNS.replace("{{ eos_token }}", calls))
    first, second, third, fourth = talk("a", "b", "c", "d")["messages"]
    called = {"role": "assistant", "content": None, "tool_calls": ["<é>"]}
    split = read(
        {"prompt": "1+1=", "completion": "2"},
        {"prompt": "1+1=", "completion": "2</s>", "messages": None},
        {"prompt": [first, second, third], "completion": [fourth]},
        {"messages": [first, second | {"weight": 0}, third, fourth]},
        {"messages": [first, {"role": "Assistant", "content": [{"type": "text", "text": "x"}]}]},
        {"messages": [first, called, {"role": "tool", "content": "t"}, fourth], "tools": [1, 2]},
    ).train
    assert [spelt(row).replace("_", "") for row in split["labels"]] == [
        *("2</s>", "2</s>", "d</s>", "d</s>", "x</s>", '["<é>"]</s>d</s>')
    ]
    assert spelt(split["inputs"][0][:6]) == "1+1=2</s>"
    assert spelt(split["inputs"][-1][:4]) == "2[u]"


def test_an_answer_that_its_template_does_not_end_keeps_its_last_mark(letters):
    """Llama 3's and Qwen's tokenizers have one token for a full stop with a line break."""
    lines = "{% for m in messages %}{{ m.role[0] }}:{{ m.content + '\\n' }}{% endfor %}"
    path = letters(chat_template=lines) / "tokenizer.json"
    definition = json.loads(path.read_text())
    definition["model"]["vocab"][".\n"] = len(definition["model"]["vocab"])
    definition["model"]["merges"] = [[".", "\n"]]
    path.write_text(json.dumps(definition))
    assert len(load_tokenizer("tok").encode(".\n", "")) == 1
    labels = read(talk("a", "b.", "c", "d.")).train["labels"]
    assert spelt(labels[0]).rstrip("_") == "_____b.</s>_______d.</s>"


def test_a_conversation_that_a_table_has_stored_is_read_as_the_clean_one(letters):
    calls = "{{ '!' if 'tool_calls' in m }}{{ eos_token }}"
    tools = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    letters(chat_template=tools + TURNS.replace("{{ eos_token }}", calls))
    clean = talk("a", "b") | {"tools": [{"f": 1}]}
    question, answer = clean["messages"]
    filled = [question | {"tool_calls": []}, answer | {"tool_calls": None, "weight": None}]
    for rows in read(clean, {"messages": filled, "tools": '[{"f": 1}]'}).train.values():
        assert spelt(rows[0]) == spelt(rows[1])


def test_settings_that_cannot_be_fetched_are_not_taken_for_none(letters, monkeypatch):
    import huggingface_hub as hub

    def download(name, file):
        if file != "tokenizer.json":
            raise failure("no answer")
        return f"tok/{file}"

    (letters() / "tokenizer_config.json").unlink()
    monkeypatch.setattr(hub, "hf_hub_download", download)
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", False)
    failure = hub.errors.EntryNotFoundError
    assert load_tokenizer("some/model").end == 1
    failure = hub.errors.LocalEntryNotFoundError
    with pytest.raises(UsageError, match="names its end token, cannot be fetched"):
        load_tokenizer("some/model")


def test_a_begin_token_a_template_and_an_end_token_of_ones_own(letters):
    letters(bos_token="<s>", add_bos_token=True, tokenizer_class="GPT2Tokenizer")
    Path("own.jinja").write_text(TURNS)
    dataset = read(
        {"prompt": "", "completion": "b"}, talk("a", "b"), template="own.jinja", end_token="<turn>"
    )
    assert spelt(dataset.train["inputs"][0][:3]) == "<s>b<turn>"
    assert spelt(dataset.train["inputs"][1][:6]) == "[u]a<turn>["
    Path("out").mkdir()
    for name, content in stored_tokenizer(describe(dataset)).files().items():
        Path("out", name).write_bytes(content)
    assert "GPT2" not in Path("out/tokenizer_config.json").read_text()
    exported = load_tokenizer("out")
    assert (exported.begin, exported.end) == (0, 2)
    # `AutoTokenizer` reads the begin token from tokenizer.json alone.
    Path("out/tokenizer_config.json").unlink()
    assert load_tokenizer("out").begin == 0
    assert exported.render(talk("a")["messages"]) == "[u]a<turn>"


def test_predicting_takes_plain_text(letters):
    description = describe(read({"prompt": "a", "completion": "b"}, context=3))
    Path("a.txt").write_text("abcd")
    assert list(map(spelt, read_inputs("a.txt", description))) == ["abc", "bcd"]
    with pytest.raises(UsageError, match="use fnpar generate"):
        read_inputs("a.jsonl", description)


def test_every_start_says_how_many_were_cut(letters, caplog):
    pairs = [("abc", "de"), ("abc", "def"), ("abcdefg", "h"), ("a", "b")]
    records = [{"prompt": prompt, "completion": answer} for prompt, answer in pairs]
    for _ in range(2):
        caplog.clear()
        labels = read("", *records, context=5).train["labels"]
        assert list(map(spelt, labels)) == ["__de</s>", "__def", "b</s>___"]
        assert "2 of 4 examples are longer than 5 tokens" in caplog.text
        assert "a.jsonl, line 3. 1 of them have no answer left" in caplog.text
    with pytest.raises(UsageError, match="Raise context"):
        read(records[2], context=5)


def test_shards_are_split_at_random_and_read_lazily(letters, monkeypatch):
    monkeypatch.setattr("fnpar.data._text.cache._GROUP_BYTES", 100)
    monkeypatch.setattr("fnpar.data._text.examples._LOADED_TOKENS", 0)
    for shard in range(3):
        lines = [json.dumps({"prompt": "?", "completion": f"{shard}{i}"}) for i in range(10)]
        Path(f"{shard}.jsonl").write_text("\n".join(lines))
    dataset = data.chat(path="*.jsonl", tokenizer="tok", context=3, validation_fraction=0.2)
    train, held = (list(map(spelt, x["labels"][:])) for x in (dataset.train, dataset.validation))
    assert (sorted(train + held), len(held)) == ([f"{i:02}</s>" for i in range(30)], 6)
    assert describe(dataset)["leaves_out"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ('{"messages": [', "not a whole JSON object"),
        ({"conversations": []}, "the key 'conversations', but needs 'messages'"),
        ({"prompt": "a", "completion": 5}, "'completion' is a number"),
        ({"prompt": "", "completion": ""}, "are empty"),
        ({"messages": "hi"}, "'messages' is a string"),
        ({"messages": [{"from": "gpt"}]}, "message 1 has the key 'from'"),
        ({"messages": [{"role": "gpt", "content": ""}]}, "the role 'gpt'"),
        (talk("a", None), "'content' of message 2 is null"),
        (talk("a", "b") | {"tools": "search"}, "'tools' is a string, but must be a list"),
        ({"messages": [{"role": "user", "content": "", "weight": "0"}]}, "the number 0 or 1"),
        (
            {"messages": [*talk("a")["messages"], {"role": "assistant", "tool_calls": [{}]}]},
            "leaves out the 'tool_calls' of message 2",
        ),
        (talk("a"), "no answer to learn from"),
        (talk("a", "b", "c", "d"), "the chat template fails: Too long"),
    ],
)
def test_a_bad_example_is_named_by_its_line(letters, record, message):
    letters(chat_template="{{ raise_exception('Too long.') if messages[2] }}" + TURNS)
    with pytest.raises(UsageError, match=rf"a\.jsonl, line 3: .*{message}"):
        read({"prompt": "a", "completion": "b"}, "", record)
    assert not list(Path("cache").glob("*.bin*"))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        ("{% if %}", "not valid Jinja"),
        ("{{ messages[0].content }}", "leaves out the text of message 2"),
        ("{{ messages.__class__.__name__ }}", "is unsafe"),
        ("{{ messages.pop() }}", "is unsafe"),
        ("{{ 'a' * 10**10 }}", "too large"),
        *slow(
            ("{{ 'a' | center(10**10) }}", "too large"),
            ("{% macro f(x) %}{{ f(x ~ x) }}{% endmacro %}{{ f('a') }}", "too large"),
        ),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "takes"),
        ("{{ messages | dictsort }}", "fails: 'list' object"),
    ],
)
def test_a_bad_template_is_named(letters, monkeypatch, template, message):
    monkeypatch.setattr("fnpar.data._text.templates._BYTES", 1 << 27)
    monkeypatch.setattr("fnpar.data._text.templates._SECONDS", 0.2 if message == "takes" else 10)
    letters(chat_template=template)
    with pytest.raises(UsageError, match=message):
        read(talk("a", "b"))
