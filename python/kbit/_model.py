"""A model in memory."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack, overload

from kbit import _native
from kbit._data import as_json, checked_text, files_of, path_of
from kbit._keywords import keyword_types, native_keywords, whole_number
from kbit._rewards import reward_functions
from kbit._stream import Stream
from kbit.errors import Error, KeywordError
from kbit.options import (
    EmbedOptions,
    EvaluateOptions,
    GenerateOptions,
    LoadOptions,
    PerplexityOptions,
    StrPath,
)
from kbit.results import Classification, Evaluation, Generation, ModelInfo, Perplexity

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

#: The messages of a chat, or the text of a user's single message.
Chat = str | Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]] | None
#: The name of a loaded adapter. None is the model as it was loaded, and False its base alone.
Adapter = str | Literal[False] | None
_Answers = Generation | list[Generation] | list[list[Generation]] | Stream


def _location(what: str, path: object) -> str:
    """Makes an existing path absolute, so that it survives a change of the working directory."""
    name = path_of(what, path)
    return str(Path(name).absolute()) if name and Path(name).exists() else name


def _ids(ids: Any) -> list[int]:
    try:
        numbers = [operator.index(number) for number in ids]
    except TypeError:
        raise KeywordError("ids takes one sequence of whole numbers") from None
    if outside := [number for number in numbers if not 0 <= number < 2**31]:
        raise Error(f"token id {outside[0]} is outside the model's vocabulary")
    return numbers


def _classification(fields: Mapping[str, Any], labels: Sequence[str]) -> Classification:
    logits, probabilities = fields["logits"], fields["probabilities"]
    return Classification(
        label=fields["label"] if probabilities else None,
        probabilities=dict(zip(labels, probabilities, strict=False)),
        score=logits[0] if len(logits) == 1 else None,
        logits=logits,
    )


def load(model: StrPath, **options: Unpack[LoadOptions]) -> Model:
    """Loads a hub id, a checkpoint folder, or an adapter with its base.

    It is quantized to NF4 as it loads, unless it is quantized already or `quant` says otherwise.
    """
    with native_keywords("LoadOptions", options) as keywords:
        for name, texts in keywords.items():
            if keyword_types()["LoadOptions"].get(name) == "path":
                keywords[name] = [_location(name, text) for text in texts]
        return Model(_native.load(_location("model", model), keywords))


class Model:
    """A language model, a classifier or an embedding model, made by `kbit.load`.

    Calls from threads are serialized.
    """

    def __init__(self, native: _native.Model) -> None:
        self._natives: dict[Adapter, _native.Model] = {None: native}
        self._lock = threading.RLock()
        #: Keeps the native models of running calls alive, so that `close` need not wait.
        self._calls: list[object] = []
        #: How the model is stored and run.
        self.info = ModelInfo(**native.info())

    @property
    def quant(self) -> str | None:
        """Such as "nf4", "int8", "w4a16" or "fp8", or None if it is not quantized."""
        return None if self.info.quant == "none" else self.info.quant

    @property
    def memory_bytes(self) -> int:
        """The bytes of resident weights, without the KV cache and adapters loaded later."""
        return self.info.memory_bytes

    @property
    def adapters(self) -> list[str]:
        """The names that `load_adapter` has given."""
        return [name for name in list(self._natives) if isinstance(name, str)]

    def __repr__(self) -> str:
        info, state = self.info, "" if self._natives else ", closed"
        return f"<kbit.Model {info.family}, {info.parameters:,} parameters, {info.quant}{state}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise Error("a model cannot be pickled or copied; load it again from its name")

    def close(self) -> None:
        """Frees the model's memory, as soon as any call that is under way has returned."""
        self._natives = {}

    def _native_for(self, adapter: Adapter) -> _native.Model:
        natives = self._natives
        if not natives:
            raise Error("the model is closed; load it again")
        if adapter is False and adapter not in natives:
            natives[False] = natives[None].with_adapter("")
        if not isinstance(adapter, str | bool | None) or adapter not in natives:
            loaded = ", ".join(self.adapters) or "none"
            raise Error(f"no adapter is named {adapter!r} (loaded: {loaded}); use load_adapter")
        return natives[adapter]

    @contextmanager
    def _locked(self, adapter: Adapter = None) -> Iterator[_native.Model]:
        """Holds the model for one call. Unlike the native lock, Ctrl-C can end the wait."""
        # After a fork the lock might never be released, so this call raises first.
        self._native_for(None).info()
        with self._lock:
            self._calls.append(self._natives)
            try:
                yield self._native_for(adapter)
            finally:
                self._calls.pop()

    def load_adapter(self, adapter: StrPath, name: str | None = None) -> str:
        """Adds a PEFT adapter, from a folder or the hub, that calls can choose with `adapter=`.

        Returns its name, which by default is `adapter` itself. It replaces any of the same name.
        """
        location = _location("adapter", adapter)
        if not location:
            raise Error("the adapter's path is empty")
        name = path_of("adapter", adapter) if name is None else checked_text("name", name)
        with self._locked() as native:
            natives = self._natives
            natives[name] = native.with_adapter(location)
        return name

    def unload_adapter(self, name: str) -> None:
        """Removes an adapter that `load_adapter` added."""
        with self._locked(checked_text("name", name)):
            self._natives.pop(name, None)

    @overload
    def generate(
        self,
        prompt: str,
        *,
        stream: Literal[True],
        adapter: Adapter = None,
        **options: Unpack[GenerateOptions],
    ) -> Stream: ...
    @overload
    def generate(
        self,
        prompt: str,
        *,
        stream: Literal[False] = False,
        adapter: Adapter = None,
        **options: Unpack[GenerateOptions],
    ) -> Generation: ...
    @overload
    def generate(
        self, prompt: list[str], *, adapter: Adapter = None, **options: Unpack[GenerateOptions]
    ) -> list[Generation]: ...
    @overload
    def generate(
        self, prompt: str, *, n: int, adapter: Adapter = None, **options: Unpack[GenerateOptions]
    ) -> list[Generation]: ...
    @overload
    def generate(
        self,
        prompt: list[str],
        *,
        n: int,
        adapter: Adapter = None,
        **options: Unpack[GenerateOptions],
    ) -> list[list[Generation]]: ...
    def generate(
        self,
        prompt: Any,
        *,
        stream: bool = False,
        n: int | None = None,
        adapter: Adapter = None,
        **options: Any,
    ) -> _Answers:
        """Continues a text as it is, without the chat template.

        A list of prompts runs as one batch, and each gets the answer that it would get alone. With
        `stream=True`, the result yields the pieces of the text. With `n`, each prompt gets a list
        of that many answers.
        """
        is_batch = isinstance(prompt, Iterable) and not isinstance(prompt, str | bytes | Mapping)
        prompts = [checked_text("prompt", text) for text in (prompt if is_batch else [prompt])]
        return self._answer(prompts, False, is_batch, stream, n, adapter, options)

    @overload
    def chat(
        self,
        messages: Chat,
        *,
        stream: Literal[True],
        tools: Tools = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        adapter: Adapter = None,
        **options: Unpack[GenerateOptions],
    ) -> Stream: ...
    @overload
    def chat(  # type: ignore[overload-overlap]
        self,
        messages: Chat,
        *,
        stream: Literal[False] = False,
        tools: Tools = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        adapter: Adapter = None,
        **options: Unpack[GenerateOptions],
    ) -> Generation: ...
    @overload
    def chat(
        self,
        messages: Sequence[Chat],
        *,
        tools: Tools = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        adapter: Adapter = None,
        **options: Unpack[GenerateOptions],
    ) -> list[Generation]: ...
    @overload
    def chat(  # type: ignore[overload-overlap]
        self,
        messages: Chat,
        *,
        n: int,
        tools: Tools = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        adapter: Adapter = None,
        **options: Unpack[GenerateOptions],
    ) -> list[Generation]: ...
    @overload
    def chat(
        self,
        messages: Sequence[Chat],
        *,
        n: int,
        tools: Tools = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        adapter: Adapter = None,
        **options: Unpack[GenerateOptions],
    ) -> list[list[Generation]]: ...
    def chat(
        self,
        messages: Any,
        *,
        stream: bool = False,
        n: int | None = None,
        tools: Tools = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        adapter: Adapter = None,
        **options: Any,
    ) -> _Answers:
        """Answers a chat: a list of messages with `role` and `content`, or one user's text.

        A list of chats runs as one batch. With `stream=True`, the result yields the pieces of the
        text. With `n`, each chat gets a list of that many answers. `tools` and
        `chat_template_kwargs` go to the chat template. With `continue_final_message`, the answer
        continues the last message, and does not repeat it.
        """
        if not isinstance(messages, Sequence):
            raise KeywordError(f"messages takes a list or a text, not {type(messages).__name__}")
        is_batch = not isinstance(messages, str) and not any(
            isinstance(message, Mapping) for message in messages
        )
        extras = {
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
            "continue_final_message": continue_final_message or None,
        }
        shared = {name: value for name, value in extras.items() if value is not None}
        chats = []
        for chat in messages if is_batch else [messages]:
            turns = [{"role": "user", "content": chat}] if isinstance(chat, str) else chat
            chats.append(as_json("the chat", {"messages": turns, **shared}))
        return self._answer(chats, True, is_batch, stream, n, adapter, options)

    def _answer(
        self,
        prompts: list[str],
        are_chats: bool,
        is_batch: bool,
        stream: bool,
        n: int | None,
        adapter: Adapter,
        options: Mapping[str, Any],
    ) -> _Answers:
        if stream and is_batch:
            raise Error("stream=True takes one prompt, not a list")
        if stream and n is not None:
            raise Error("stream=True gives one answer; leave out n")
        count = 1 if n is None else whole_number("n", n, 1)
        with (
            native_keywords("GenerateOptions", options) as keywords,
            self._locked(adapter) as native,
        ):
            # For a stream, this checks the keywords at once.
            results = native.generate([] if stream else prompts, are_chats, count, keywords)
            # In a callback this thread holds the lock, so a streaming thread would deadlock.
            in_callback = len(self._calls) > 1
        answers = [Generation(**fields) for fields in results]
        if n is not None:
            return (
                [answers[i : i + count] for i in range(0, len(answers), count)]
                if is_batch
                else answers
            )

        def job(on_text: Callable[[str], None], poll: Callable[[], None]) -> Generation:
            def go_on() -> None:
                poll()
                self._native_for(None)

            with self._locked(adapter) as native:
                return Generation(**native.stream(prompts[0], are_chats, keywords, on_text, go_on))

        return Stream(job, at_once=in_callback) if stream else answers if is_batch else answers[0]

    @overload
    def classify(  # type: ignore[overload-overlap]
        self, inputs: Chat, *, adapter: Adapter = None
    ) -> Classification: ...
    @overload
    def classify(
        self, inputs: Iterable[Chat], *, adapter: Adapter = None
    ) -> list[Classification]: ...
    def classify(
        self, inputs: Any, *, adapter: Adapter = None
    ) -> Classification | list[Classification]:
        """Runs a classifier or a reward model on a text, or on a list of messages.

        Several texts or several chats run as one batch, and each gets the result that it would get
        alone. For a model that kbit trained on chats, a text is a user's message.
        """
        if not isinstance(inputs, Iterable) or isinstance(inputs, bytes | Mapping):
            raise KeywordError(f"inputs takes a list or a text, not {type(inputs).__name__}")
        items = [inputs] if isinstance(inputs, str) else list(inputs)
        is_chat = any(isinstance(item, Mapping) for item in items)
        batch = [items] if is_chat else items
        are_chats = bool(batch) and not isinstance(batch[0], str)
        encoded = [
            as_json("the chat", {"messages": item}) if are_chats else checked_text("inputs", item)
            for item in batch
        ]
        with self._locked(adapter) as native:
            labels = native.info()["labels"]
            results = [_classification(row, labels) for row in native.classify(encoded, are_chats)]
        return results[0] if is_chat or isinstance(inputs, str) else results

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        adapter: Adapter = None,
        **options: Unpack[EmbedOptions],
    ) -> NDArray[np.float32]:
        """Returns a text's embedding, or those of several texts as [texts, dimensions].

        The defaults come from the model's sentence-transformers config. A model without one needs
        `pooling`. Each text gets the embedding that it would get alone.
        """
        if not isinstance(texts, Iterable) or isinstance(texts, bytes | Mapping):
            raise KeywordError(f"texts takes a list or a text, not {type(texts).__name__}")
        batch = [
            checked_text("texts", text) for text in ([texts] if isinstance(texts, str) else texts)
        ]
        with native_keywords("EmbedOptions", options) as keywords, self._locked(adapter) as native:
            rows = native.embed(batch, keywords)
        return rows.reshape(-1) if isinstance(texts, str) else rows

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Tokenizes a text."""
        return self._native_for(None).encode(checked_text("text", text), bool(add_special_tokens))

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        """Detokenizes token ids."""
        return self._native_for(None).decode(_ids(ids), bool(skip_special_tokens))

    def logits(self, ids: Iterable[int] | str, *, adapter: Adapter = None) -> NDArray[np.float32]:
        """Returns the logits after each token of `ids` or of a text, as [tokens, vocabulary]."""
        with self._locked(adapter) as native:
            if isinstance(ids, str):
                ids = native.encode(checked_text("text", ids), True)
            return native.logits(_ids(ids))

    def perplexity(
        self, text: str, *, adapter: Adapter = None, **options: Unpack[PerplexityOptions]
    ) -> Perplexity:
        """Scores a text in windows of `context` tokens, as `kbit eval --text` does a file's."""
        with (
            native_keywords("PerplexityOptions", options) as keywords,
            self._locked(adapter) as native,
        ):
            return Perplexity(**native.score_text(checked_text("text", text), keywords))

    def evaluate(
        self, data: Any, *, adapter: Adapter = None, **options: Unpack[EvaluateOptions]
    ) -> Evaluation:
        """Computes the loss and any `metric` on `data`, in any form that `kbit.train` takes."""
        with (
            reward_functions(options) as (named, functions),
            native_keywords("EvaluateOptions", named) as keywords,
            files_of("data", data) as files,
            self._locked(adapter) as native,
        ):
            return Evaluation._of(native.score_rows(files, keywords, functions))
