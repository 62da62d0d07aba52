"""Reads the collectives out of a compiled module, independently of fnpar's own accounting."""

import math
import re

_COLLECTIVE = re.compile(
    r"= (?P<type>.*?) (?P<op>all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)"
    r"(?:-start)?\((?P<rest>.*)"
)


def collectives(text):
    """`(operation, bytes of its result, group size)` for each collective."""
    found = []
    for match in filter(None, map(_COLLECTIVE.search, text.splitlines())):
        size = sum(
            math.prod(map(int, filter(None, dims.split(",")))) * max(int(width or 8) // 8, 1)
            for width, dims in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", match["type"])
        )
        found.append((match["op"], size, _group_size(match["rest"])))
    return found


def _group_size(text):
    if match := re.search(r"replica_groups=\{\{([\d,]+)\}", text):
        return match[1].count(",") + 1
    if match := re.search(r"replica_groups=\[\d+,(\d+)\]", text):
        return int(match[1])
    if match := re.search(r"replica_groups=mesh\[(.*?)\].*? \{(.*?)\}", text):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", match[1]))
        return math.prod(int(sizes[name]) for name in re.findall(r"'(\w+)'", match[2]))
    assert "source_target_pairs" in text, text
    return 2


def bytes_sent(text, among=None):
    """By one device, with an all-reduce as a ring; with `among`, in groups of that size only."""
    shares = {
        "all-reduce": lambda n: 2 * (n - 1) / n,
        "all-gather": lambda n: (n - 1) / n,
        "all-to-all": lambda n: (n - 1) / n,
        "reduce-scatter": lambda n: n - 1,
        "collective-permute": lambda n: 1,
    }
    return sum(shares[op](n) * size for op, size, n in collectives(text) if among in (None, n))


def outside_conditionals(text):
    """The computations that run on every call: those that the entry reaches without a branch."""
    return _reached(text, re.search(r"^ENTRY %([\w.\-]+)", text, re.M)[1])


def first_branches(text):
    """For each conditional that runs on every call, what its false branch runs."""
    pattern = r"(?:branch_computations=\{|false_computation=)%([\w.\-]+)"
    names = re.findall(pattern, outside_conditionals(text))
    assert names
    return [_reached(text, name, "|branch_computations") for name in names]


def _reached(text, root, also=""):
    bodies = dict(re.findall(r"^(?:ENTRY )?%([\w.\-]+) \([^\n]*\{\n(.*?)^\}", text, re.M | re.S))
    reached, pending = {}, [root]
    while pending:
        name = pending.pop()
        if name not in reached:
            reached[name] = bodies[name]
            uses = re.findall(
                rf"(?:calls|to_apply|body|condition{also})=(\{{.*?\}}|\S+)", bodies[name]
            )
            pending += re.findall(r"%([\w.\-]+)", " ".join(uses))
    return "\n".join(reached.values())


def loop_bodies(text):
    return [_reached(text, name) for name in re.findall(r"body=%([\w.\-]+)", text)]
