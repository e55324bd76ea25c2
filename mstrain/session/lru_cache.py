"""A bounded cache in memory."""

from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")

_FIRST_ROOM = 64
_MOST_ROOM = 256


class LruCache(Generic[T]):
    """Keeps the items that were used last, so that a stream of new shapes does not fill memory.

    An item that is asked for again soon after it was dropped shows that the room is too small, and the room grows.
    """

    def __init__(self) -> None:
        self.items: OrderedDict[Hashable, T] = OrderedDict()
        self._room = _FIRST_ROOM
        self._dropped: deque[Hashable] = deque(maxlen=_MOST_ROOM - _FIRST_ROOM)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy starts empty, so that compiled code never goes into a pickle."""
        return LruCache, ()

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        if key in self.items:
            self.items.move_to_end(key)
            return self.items[key]
        item = self.items[key] = build()
        if key in self._dropped:
            self._room = min(self._room + 1, _MOST_ROOM)
        if len(self.items) > self._room:
            self._dropped.append(self.items.popitem(last=False)[0])
        return item
