"""SIGTERM handling for the command line."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def preserve_sigterm_handler() -> Iterator[None]:
    """Restore the current SIGTERM handler on exit. Only the main thread can change it."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def interrupt_on_sigterm() -> Iterator[threading.Event]:
    """Raise `KeyboardInterrupt` on SIGTERM, and set the yielded event.

    Ray's blocking calls replace a handler's exception with their own, so the event is what
    distinguishes SIGTERM from SIGINT."""
    terminated = threading.Event()

    def handle_sigterm(*_: object) -> None:
        terminated.set()
        raise KeyboardInterrupt

    with preserve_sigterm_handler():
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handle_sigterm)
        yield terminated
