"""Defer termination and requeue signals until training can save a checkpoint."""

import os
import signal
import threading
from typing import Any

# Launchers such as submitit handle these by requeueing the job and exiting. Windows has neither.
REQUEUE_SIGNALS = [
    getattr(signal, name) for name in ("SIGUSR1", "SIGUSR2") if hasattr(signal, name)
]
MAX_REQUEUE_DELAY_SECONDS = 20  # submitit's launchers kill the job 30 s or more after the signal.


class SignalMonitor:
    """Records signals, so that the training loop can act on them between two optimiser steps.

    A second SIGINT raises `KeyboardInterrupt` immediately. A requeue signal is forwarded to its
    original handler by `forward_requeue`, or after `MAX_REQUEUE_DELAY_SECONDS` at the latest.

    Attributes:
        stop_signal: The number of the SIGINT or SIGTERM that has arrived, or 0.
    """

    def __init__(self) -> None:
        self.stop_signal = 0
        self._pending_requeue: tuple[int, threading.Timer] | None = None
        self._original_handlers: dict[int, Any] = {}

    @property
    def has_pending_signal(self) -> bool:
        """Whether a stop or requeue signal is waiting for a checkpoint."""
        return bool(self.stop_signal or self._pending_requeue)

    def install_handlers(self) -> None:
        """Start recording signals. Python allows this only in the main thread."""
        if threading.current_thread() is not threading.main_thread():
            return
        for number in (signal.SIGINT, signal.SIGTERM):
            self._original_handlers[number] = signal.signal(number, self._record_stop)
        for number in REQUEUE_SIGNALS:
            if callable(signal.getsignal(number)):
                self._original_handlers[number] = signal.signal(number, self._defer_requeue)

    def restore_handlers(self) -> None:
        """Forward any pending requeue signal, and reinstall the original handlers."""
        try:
            self.forward_requeue()
        finally:
            while self._original_handlers:
                signal.signal(*self._original_handlers.popitem())

    def forward_requeue(self) -> None:
        """Call the original handler of the pending requeue signal, if there is one."""
        if self._pending_requeue:
            (number, timer), self._pending_requeue = self._pending_requeue, None
            timer.cancel()
            self._original_handlers[number](number, None)

    def _record_stop(self, number: int, frame: object) -> None:
        if self.stop_signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.stop_signal = number

    def _defer_requeue(self, number: int, frame: object) -> None:
        """Start a timer that repeats the signal. The repetition is forwarded immediately."""
        if self._pending_requeue:
            self.forward_requeue()
            return
        timer = threading.Timer(MAX_REQUEUE_DELAY_SECONDS, os.kill, (os.getpid(), number))
        timer.daemon = True
        self._pending_requeue = number, timer
        timer.start()
