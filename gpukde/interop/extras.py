"""Names the extra that brings an optional package."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs(extra: str, feature: str) -> Iterator[None]:
    """Wraps the imports that `feature` needs."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f'{feature} needs the extra {extra} ({error}); install it: pip install ".[{extra}]" in the gpukde checkout'
        ) from error
