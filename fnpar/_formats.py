"""The version of each stored format. All keep theirs under the key "format"."""

from fnpar._errors import UsageError

CHECKPOINT = 2
POSITION = 2  # Where `fit` stands in its data, within a checkpoint's `extra`.
RUN = 1  # A run's folder with its logs. config.toml and summary.json state it.
DATA = 2  # data.json
COMPARISON = 1
EXPORT = 1


def require_known(what: object, found: int, known: int) -> None:
    """Refuses what a later fnpar has written."""
    if found > known:
        raise UsageError(
            f"{what} has format {found}, but this fnpar reads up to {known}; upgrade fnpar."
        )
