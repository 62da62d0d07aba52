"""What the methods for slow links cost in accuracy, bytes and time."""

# What turns a shipped config into the run whose bytes and time are measured.
LARGE = ("model.hidden=[1024, 256]", "run.replicas=2")
# What gives a Llama's config the text of benchmarks/safeguard.py.
DICTIONARY = ("data.name=benchmarks.slow_links.methods:dictionary",)


def on_link(name: str) -> tuple[str, ...]:
    """The settings with which a config runs between the two hosts."""
    return DICTIONARY if name.startswith("llama") else LARGE


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print_row(*["---"] * len(titles))
