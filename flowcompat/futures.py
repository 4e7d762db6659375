"""Results that arrive later, under torch's method names."""

import concurrent.futures
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Future(Generic[T]):
    """A result or an exception that one thread sets and others wait for."""

    def __init__(self) -> None:
        self._future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def done(self) -> bool:
        """Whether the outcome has been set."""
        return self._future.done()

    def wait(self) -> T:
        """Block until there is an outcome, and return or raise it."""
        return self._future.result()

    def value(self) -> T:
        """The outcome of a finished future."""
        if not self.done():
            raise RuntimeError("value() needs a finished Future: use wait()")
        return self.wait()

    def set_result(self, result: T) -> None:
        """Finish with a value."""
        self._future.set_result(result)

    def set_exception(self, result: BaseException) -> None:
        """Finish with an error."""
        self._future.set_exception(result)

    def add_done_callback(self, callback: Callable[["Future[T]"], object]) -> None:
        """Call `callback` with this future once it has finished."""
        self._future.add_done_callback(lambda _: callback(self))

    def then(self, callback: Callable[["Future[T]"], Any]) -> "Future[Any]":
        """A future of what `callback` makes of this one."""
        following: Future[Any] = Future()

        def finish(done: Future[T]) -> None:
            try:
                following.set_result(callback(done))
            except Exception as error:
                following.set_exception(error)

        self.add_done_callback(finish)
        return following


def wait_all(futures: list[Future[T]]) -> list[T]:
    """Wait for each future, and return their results."""
    return [future.wait() for future in futures]
