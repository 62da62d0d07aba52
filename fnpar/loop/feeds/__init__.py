"""Where the loop gets its batches, and how it finds its place in them after a restart."""

from fnpar.loop.feeds.batches import count_examples, global_batch, local_rows
from fnpar.loop.feeds.indexed import Feed, ShuffledFeed
from fnpar.loop.feeds.padding import indexed_batches, streamed_batches
from fnpar.loop.feeds.position import Position
from fnpar.loop.feeds.sources import is_stream
from fnpar.loop.feeds.streams import StreamFeed

__all__ = [
    "Feed",
    "Position",
    "ShuffledFeed",
    "StreamFeed",
    "count_examples",
    "global_batch",
    "indexed_batches",
    "is_stream",
    "local_rows",
    "sources",
    "streamed_batches",
]
