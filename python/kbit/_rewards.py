"""Calls reward functions that have TRL's signature."""

import functools
import inspect
import json
import signal
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from kbit import _native
from kbit.errors import Error, KeywordError

#: A completion's prompt and columns as JSON, its text and its ids.
_Input = tuple[str, str, bytes, list[int]]
#: The rewards, the logged metrics, and the extra columns.
_Output = tuple[list[float | None], list[tuple[str, float]], list[tuple[str, list[str]]]]

_FUNCTION_KEYWORDS = ("reward_funcs", "metric")
_SUPPLIED = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
#: A reward function may use SIGALRM itself, so the time limit takes a real-time signal.
_ALARM = signal.SIGRTMAX - 1


@dataclass(frozen=True)
class TrainerState:
    """The progress of the run, under transformers' names. All are 0 outside training."""

    global_step: int
    max_steps: int
    epoch: float


class _Overdue(BaseException):
    """Ends a call at its time limit. `except Exception` in the function does not catch it."""


def _result_within(future: Future[Any], seconds: float) -> Any:
    if not wait([future], seconds or None).done:
        raise _Overdue
    return future.result()


def _call_within(job: Callable[[], Any], seconds: float) -> Any:
    """Raises _Overdue after `seconds`, unless that is 0.

    The job stays on the main thread if it can, since SQLite connections and signal handlers work
    only on the thread that made them. Only there can a signal interrupt it.
    """
    if not seconds:
        return job()
    if threading.current_thread() is not threading.main_thread():
        future: Future[Any] = Future()

        def work() -> None:
            try:
                future.set_result(job())
            except BaseException as failure:
                future.set_exception(failure)

        threading.Thread(target=work, daemon=True).start()
        return _result_within(future, seconds)

    is_running, is_overdue = True, False

    def on_alarm(*_: object) -> None:
        nonlocal is_overdue
        if is_running:
            is_overdue = True
            raise _Overdue

    previous = signal.signal(_ALARM, on_alarm)
    try:
        result = _native.call_with_alarm(job, seconds, _ALARM)
    finally:
        is_running = False
        signal.signal(_ALARM, previous)
    # A function that swallowed the exception has not computed its rewards properly.
    if is_overdue:
        raise _Overdue
    return result


class _EventLoop:
    """Runs the coroutines of a whole run on one loop, since clients bind themselves to theirs.

    The loop has its own thread, because in a notebook the caller's thread already runs one.
    """

    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self._loop: Any = None

    def result_of(self, awaitable: Awaitable[Any]) -> Any:
        import asyncio

        async def serve(started: Future[Any]) -> None:
            stop = asyncio.Event()
            started.set_result((asyncio.get_running_loop(), stop))
            await stop.wait()

        async def outcome() -> tuple[Any, BaseException | None]:
            # A SystemExit would otherwise end the loop itself.
            try:
                return await awaitable, None
            except (Exception, SystemExit) as caught:
                return None, caught

        if self._loop is None:
            started: Future[Any] = Future()
            threading.Thread(target=asyncio.run, args=[serve(started)], daemon=True).start()
            self._loop, stop = started.result()
            self._cleanup.callback(self._loop.call_soon_threadsafe, stop.set)
        result, failure = asyncio.run_coroutine_threadsafe(outcome(), self._loop).result()
        if failure is not None:
            raise failure
        return result


def _name_of(function: Callable[..., Any]) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def _arguments_of(inputs: list[_Input]) -> dict[str, Any]:
    rows = [json.loads(columns) for _, columns, *_ in inputs]
    names = dict.fromkeys(name for row in rows for name in row)
    prompts = [json.loads(prompt) for prompt, *_ in inputs]
    texts = [item[2].decode(errors="replace") for item in inputs]
    return {name: [row.get(name) for row in rows] for name in names} | {
        "prompts": prompts,
        "completions": [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(prompts, texts, strict=True)
        ],
        "completion_ids": [item[3] for item in inputs],
    }


class RewardFunction:
    """A user's function, in the form that the native module calls."""

    def __init__(self, name: str, function: Callable[..., Any], loop: _EventLoop) -> None:
        self.name, self._function, self._loop = name, function, loop
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            parameters = [inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)]
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._accepted = None if takes_all else {p.name for p in named}
        #: The columns that the data must have.
        self.columns = [p.name for p in named if p.default is p.empty and p.name not in _SUPPLIED]

    def __call__(
        self, inputs: list[_Input], state: tuple[int, int, float], timeout: float
    ) -> _Output:
        metrics: list[tuple[str, float]] = []
        extras: dict[str, list[str]] = {}
        # A batch may have none of the rows that hold some column.
        arguments: dict[str, Any] = {name: [None] * len(inputs) for name in self.columns}
        arguments |= _arguments_of(inputs) | {
            "trainer_state": TrainerState(*state),
            "log_metric": lambda name, value: metrics.append((str(name), float(value))),
            "log_extra": lambda column, values: extras.setdefault(str(column), []).extend(
                str(value).encode(errors="replace").decode() for value in values
            ),
        }
        if self._accepted is not None:
            arguments = {name: arguments[name] for name in arguments.keys() & self._accepted}

        def job() -> Any:
            result = self._function(**arguments)
            if inspect.isawaitable(result):
                result = self._loop.result_of(result)
            return list(result) if isinstance(result, Iterator) else result

        failed = f"the reward function '{self.name}' failed"
        try:
            result = _call_within(job, timeout)
        except _Overdue as overdue:
            raise Error(
                f"{failed}: it took more than {timeout:g} seconds for {len(inputs)} completions; "
                "make it faster, or raise reward_timeout"
            ) from overdue
        except (Exception, SystemExit) as failure:
            raise Error(f"{failed}: it raised {type(failure).__name__}: {failure}") from failure
        try:
            return _as_rewards(result), metrics, list(extras.items())
        except (TypeError, ValueError, OverflowError, RuntimeError) as failure:
            raise Error(
                f"{failed}: it returned {result!r:.80}; return a list with a number or None for "
                "each completion"
            ) from failure


def _as_rewards(result: Any) -> list[float | None]:
    values: list[Any] = (
        [result] if isinstance(result, str | bytes | Mapping | set) else list(result)
    )
    if any(isinstance(value, str | bytes) for value in values):
        raise TypeError("a reward is a text")
    return [None if value is None else float(value) for value in values]


@contextmanager
def reward_functions(
    options: Mapping[str, Any],
) -> Iterator[tuple[dict[str, Any], list[RewardFunction]]]:
    """Yields `options` with a unique name in place of each callable, and those callables."""
    named = dict(options)
    lists = {
        keyword: list(value)
        if isinstance(value, Iterable) and not isinstance(value, str)
        else [value]
        for keyword in _FUNCTION_KEYWORDS
        if (value := options.get(keyword)) is not None
    }
    taken = {item for items in lists.values() for item in items if isinstance(item, str)}
    taken |= {"loss", "mean_token_accuracy"}
    functions: dict[int, RewardFunction] = {}
    with ExitStack() as cleanup:
        loop = _EventLoop(cleanup)
        for keyword, items in lists.items():
            for item in items:
                if isinstance(item, str) or id(item) in functions:
                    continue
                if not callable(item):
                    raise KeywordError(
                        f"{keyword} takes names and functions, not {type(item).__name__}"
                    )
                name, count = _name_of(item), 1
                while name in taken:
                    name, count = f"{_name_of(item)}_{count + 1}", count + 1
                taken.add(name)
                functions[id(item)] = RewardFunction(name, item, loop)
            named[keyword] = [i if isinstance(i, str) else functions[id(i)].name for i in items]
        yield named, list(functions.values())
