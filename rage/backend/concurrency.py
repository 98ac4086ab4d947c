"""Consume several iterators concurrently in threads."""

from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

from rage.core.profile import get_profile_override, use_profile


def interleave_concurrently[T](streams: list[Iterator[T]]) -> Iterator[T]:
    """Yield the items of all `streams` as they become ready, advancing each stream in a thread.

    The items of one stream stay in order. No item may be None, which marks an exhausted stream.
    """
    if len(streams) == 1:
        yield from streams[0]
        return
    profile = get_profile_override()

    def get_next_item(stream: Iterator[T]) -> T | None:
        with use_profile(profile):
            return next(stream, None)

    with ThreadPoolExecutor(len(streams)) as executor:
        streams_by_future = {executor.submit(get_next_item, stream): stream for stream in streams}
        while streams_by_future:
            for future in wait(streams_by_future, return_when=FIRST_COMPLETED).done:
                stream = streams_by_future.pop(future)
                if (item := future.result()) is not None:
                    # Submit before yielding, so that the worker runs while the caller processes the item.
                    streams_by_future[executor.submit(get_next_item, stream)] = stream
                    yield item
