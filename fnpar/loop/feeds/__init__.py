"""Where the loop gets its batches, and how it finds its place in them after a restart.

`fit` reads a `Feed`: `shuffled` is that of random-access data, and `streams` that of an iterable.
`evaluate` reads `masked_batches`.
"""

from fnpar.loop.feeds.batches import count_examples, global_batch, local_rows, read_batches
from fnpar.loop.feeds.feed import OTHER_DATA, Feed
from fnpar.loop.feeds.fingerprints import Fingerprint, changed_fields, fingerprint, joined
from fnpar.loop.feeds.padding import masked_batches
from fnpar.loop.feeds.position import Position
from fnpar.loop.feeds.shuffled import ShuffledFeed
from fnpar.loop.feeds.sources import as_rows, is_stream
from fnpar.loop.feeds.streams import StreamFeed

__all__ = [
    "OTHER_DATA",
    "Feed",
    "Fingerprint",
    "Position",
    "ShuffledFeed",
    "StreamFeed",
    "as_rows",
    "changed_fields",
    "count_examples",
    "fingerprint",
    "global_batch",
    "is_stream",
    "joined",
    "local_rows",
    "masked_batches",
    "read_batches",
]
