"""A bounded cache in memory."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")

_MOST_ITEMS = 32


class LruCache(Generic[T]):
    """Keeps the items that were used last, so that a stream of new shapes does not fill memory."""

    def __init__(self) -> None:
        self.items: OrderedDict[Hashable, T] = OrderedDict()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy starts empty, so that compiled code never goes into a pickle."""
        return LruCache, ()

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        if key in self.items:
            self.items.move_to_end(key)
            return self.items[key]
        item = self.items[key] = build()
        if len(self.items) > _MOST_ITEMS:
            self.items.popitem(last=False)
        return item
