"""What the methods for slow links cost in accuracy, bytes and time."""

# What turns a shipped config into the run whose bytes and time are measured.
LARGE = ("model.hidden=[1024, 256]", "run.replicas=2")


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print_row(*["---"] * len(titles))
