"""Child processes that serve method calls, restart after a crash, and never outlive the service."""

import gc
import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Protocol, Self

from keras_nodules import watchdog
from keras_nodules.errors import InputError, UsageError
from keras_nodules.pacs.log_messages import format_error, restrict_logging

_RESTART_DELAY_S = 1
_ERROR_DELAY_S = 2
_READY_TIMEOUT_S = 120

_log = logging.getLogger(__name__)


class Worker(Protocol):
    """The object in a child process. The parent can call its other methods while `run` is running."""

    def run(self) -> None:
        """Runs until the process is killed."""


class SupervisedProcess:
    """Runs a worker in a child process while it is entered.

    Args:
        name: The name of the process in messages.
        create_worker: Constructs the worker in the child. It must be picklable.
        on_crash: Called in the parent before each restart.
    """

    def __init__(
        self, name: str, create_worker: Callable[[], Worker], on_crash: Callable[[], None] = lambda: None
    ) -> None:
        self.name, self.create_worker, self._on_crash = name, create_worker, on_crash
        self._spawn_lock, self._call_lock = threading.Lock(), threading.Lock()
        self._ready, self._stopped, self._first_start_ended = (threading.Event() for _ in range(3))
        self._start_error: Exception | None = None
        self._supervisor = threading.Thread(target=self._supervise_process, daemon=True)

    def __enter__(self) -> Self:
        self._spawn_process()
        self._supervisor.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._spawn_lock:
            self._stopped.set()
            self._process.kill()  # Workers must survive SIGKILL anyway, so there is no separate graceful shutdown.
        self._supervisor.join()

    @property
    def is_ready(self) -> bool:
        """Whether the worker is constructed and running."""
        return self._ready.is_set()

    def wait_until_ready(self) -> None:
        """Waits for the first start, and raises its error if it failed."""
        self._first_start_ended.wait()
        if self._start_error:
            raise self._start_error

    def call_method(self, name: str, *arguments: object) -> Any:
        """Calls a method of the worker.

        Args:
            name: The method's name.
            *arguments: Its picklable arguments.

        Returns:
            Its return value.

        Raises:
            InputError: The method raised an exception, or the process is not running.
        """
        with self._call_lock:
            try:
                if not self._ready.wait(_READY_TIMEOUT_S):
                    raise EOFError
                pipe = self._pipe
                pipe.send((name, arguments))
                response = pipe.recv()
            except EOFError, OSError:
                raise InputError(None, f"the {self.name} is not running") from None
        if isinstance(response, Exception):
            raise response
        return response

    def _spawn_process(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, child_pipe = context.Pipe()
        arguments = self.create_worker, child_pipe, _log.getEffectiveLevel(), os.getpid()
        self._process = context.Process(target=_run_child, args=arguments, daemon=True)
        with child_pipe:
            self._process.start()

    def _supervise_process(self) -> None:
        while True:
            try:
                start_error = self._pipe.recv()
            except EOFError, OSError:
                start_error = InputError(None, f"the {self.name} crashed on starting")
            if not self._first_start_ended.is_set():
                self._start_error = start_error
            if not start_error:
                self._ready.set()
            self._first_start_ended.set()
            self._process.join()
            self._ready.clear()
            # The delay lets a signal to the whole process group reach the parent too, and limits the restart rate.
            if self._start_error or self._stopped.wait(_RESTART_DELAY_S):
                return
            _log.warning("restarting the %s: %s", self.name, start_error or f"exit code {self._process.exitcode}")
            try:
                self._on_crash()
            except OSError as error:
                _log.warning("the crash could not be recorded: %s", error.strerror)
            with self._spawn_lock:
                if self._stopped.is_set():
                    return
                self._spawn_process()


def run_loop(name: str, run_step: Callable[[], float]) -> None:
    """Calls a function until the process ends. An error that repeats, such as a full disk, is logged once.

    Args:
        name: The name of the loop in messages.
        run_step: Returns the delay before its next call, in seconds.
    """
    logged_cause = ""
    while True:
        try:
            delay_s, logged_cause = run_step(), ""
        except Exception as error:
            delay_s, cause = _ERROR_DELAY_S, format_error(error)
            if cause != logged_cause:
                _log.warning("%s is blocked: %s", name, logged_cause := cause)
        time.sleep(delay_s)


def _run_child(create_worker: Callable[[], Worker], pipe: Connection, log_level: int, parent_pid: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    watchdog.exit_with_parent(parent_pid)
    restrict_logging(log_level)
    gc.disable()  # The modules and models are never freed, so the garbage collector need not traverse them.
    try:
        worker = create_worker()
    except (InputError, UsageError, OSError) as error:
        pipe.send(error)
        return
    gc.freeze()
    gc.enable()
    pipe.send(None)
    threading.Thread(target=_serve_calls, args=(worker, pipe), daemon=True).start()
    worker.run()


def _serve_calls(worker: Worker, pipe: Connection) -> None:
    while True:
        try:
            name, arguments = pipe.recv()
        except EOFError, OSError:
            return
        try:
            response = getattr(worker, name)(*arguments)
        except Exception as error:
            response = InputError(None, format_error(error))
        pipe.send(response)
