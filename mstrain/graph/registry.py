"""Tables of functions by op, which a decorator fills."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


class Registry(dict[str, F]):
    """A dict of functions by the name of an op. Its type parameter is their signature."""

    def register(self, *names: str) -> Callable[[F], F]:
        """A decorator that enters a function under each of `names`."""

        def enter(function: F) -> F:
            self.update(dict.fromkeys(names, function))
            return function

        return enter
