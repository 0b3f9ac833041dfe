"""The results that functions return."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ModelInfo:
    """A loaded model.

    `encoder` is the quantization method: "plain" (round-to-nearest), "search" or "calibrated".
    `labels` and `problem_type` are empty unless it is a classifier or a reward model.
    On a GPU, `gpu_layers` and `n_cpu_moe` give the placement, and `offloaded_bytes` the weights
    that it leaves in host memory.
    """

    family: str
    parameters: int
    quant: str
    double_quant: bool
    encoder: str
    dtype: str
    compute_dtype: str
    device: str
    isa: str
    threads: int
    tensor_parallel_size: int
    adapter: str
    memory_bytes: int
    context: int
    vocab_size: int
    load_seconds: float
    labels: tuple[str, ...] = ()
    problem_type: str = ""
    gpu_layers: int = 0
    n_cpu_moe: int = 0
    offloaded_bytes: int = 0


@dataclass(frozen=True)
class ToolCall:
    """A call of one of a chat's tools, with its parsed arguments."""

    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability, before temperature, penalties and filters.

    A token that holds only a part of a character has U+FFFD in `token`, and that part in `bytes`.
    """

    id: int
    token: str
    logprob: float
    bytes: bytes = field(repr=False)
    top_logprobs: "list[Logprob]" = field(repr=False)


@dataclass(frozen=True)
class Generation:
    """An answer. `ids` include the token that ended it. `finish_reason` is "stop" or "length".

    In a chat, `text` has any reasoning between <think> tags. `reasoning` and `content` are its two
    parts, without the tags. `draft_tokens` and `accepted_tokens` count speculative decoding.
    `tool_calls` are the complete calls in `content`. `logprobs`, if asked for, go with `ids`.
    """

    text: str
    prompt_ids: list[int] = field(repr=False)
    ids: list[int] = field(repr=False)
    finish_reason: str
    prefill_seconds: float = field(compare=False)
    decode_seconds: float = field(compare=False)
    reasoning: str = field(default="", repr=False)
    content: str = field(default="", repr=False)
    draft_tokens: int = field(default=0, compare=False)
    accepted_tokens: int = field(default=0, compare=False)
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list, repr=False)


@dataclass(frozen=True)
class Classification:
    """A classifier's most probable `label`, and the `probabilities` of all labels.

    A reward model has neither, and its `score` is its only logit.
    """

    label: str | None
    probabilities: dict[str, float]
    score: float | None
    logits: list[float] = field(repr=False)


@dataclass(frozen=True)
class Perplexity:
    """A text's score. With `against`, `kl` is the divergence from that model in nats per token."""

    windows: int
    tokens: int
    loss: float
    perplexity: float
    kl: float | None = None
    top1_agreement: float | None = None
    against_perplexity: float | None = None


@dataclass(frozen=True)
class Difference:
    """A change that is paired by row. `verdict` is "better", "worse", "unclear" or "same"."""

    value: float
    low: float
    high: float
    rows: int
    verdict: str


@dataclass(frozen=True)
class Figure:
    """A mean over rows, with its 95% confidence interval from `low` to `high`.

    `difference` is from an adapter's base, or in a comparison from the first model.
    """

    value: float
    low: float
    high: float
    rows: int
    difference: Difference | None = None


@dataclass(frozen=True)
class Evaluation:
    """The score of rows, over the tokens that count towards the training loss.

    With `generate`, it has the answers and how they compare with the data's. For an adapter, `base`
    is the score without it. `metrics` has the loss, the token accuracy and each metric.

    A classifier has `accuracy`, the macro `f1` and `confusion`, as [label][prediction], in place of
    the figures on tokens. A reward model has `accuracy`, and `margin` among its `metrics`.
    """

    tokens: int
    loss: float
    perplexity: float
    mean_token_accuracy: float
    prompts: list[str] = field(repr=False)
    references: list[str] = field(repr=False)
    answers: list[str] = field(repr=False)
    exact_match: float | None
    tool_call_rate: float | None
    tool_call_match: float | None
    needless_tool_calls: int
    base: "Evaluation | None" = None
    rows: int = field(kw_only=True)
    metrics: dict[str, Figure] = field(kw_only=True, default_factory=dict)
    f1: float | None = field(kw_only=True, default=None)
    confusion: list[list[int]] | None = field(kw_only=True, default=None, repr=False)

    @property
    def accuracy(self) -> float | None:
        """The fraction of rows that a classifier gets right, or of pairs for a reward model."""
        return self.metrics["accuracy"].value if "accuracy" in self.metrics else None

    @classmethod
    def _of(cls, fields: dict[str, Any]) -> "Evaluation":
        base = fields.pop("base", None)
        return cls(**fields, base=base and cls(**base))


#: An entry of Trainer's `log_history`: `step` and `epoch`, with `loss`, `grad_norm`,
#: `learning_rate` and the method's metrics under TRL's names, or with `eval_loss`, the same metrics
#: after `eval_`, and `samples`.
LogEntry = dict[str, Any]


@dataclass(frozen=True)
class TrainResult:
    """A finished run, whose adapter is that of `adapter_step`.

    The losses and `metrics` are the last that were logged up to that step.
    """

    output_dir: str
    steps: int
    skipped_steps: int
    adapter_step: int
    loss: float
    eval_loss: float | None
    tokens_per_second: float
    seconds: float
    history: list[LogEntry] = field(repr=False)
    metrics: dict[str, float] = field(default_factory=dict, repr=False)
    hub_url: str | None = None
    stopped_early: bool = False
    #: With `metric`, the held-out scores of the adapter and of its base.
    task_metrics: dict[str, Figure] = field(default_factory=dict)
    base_task_metrics: dict[str, Figure] = field(default_factory=dict)


@dataclass(frozen=True)
class TrainingPreview:
    """What a run would take. The dicts have the keys of `kbit train --dry-run --json`."""

    rows: int
    held_out_rows: int
    tokens: int
    trained_tokens: int
    steps: int
    estimated_seconds: float
    memory_bytes: int
    fits: bool
    lengths: dict[str, int]
    trained_lengths: dict[str, int]
    dropped: list[dict[str, Any]] = field(repr=False)
    truncated: list[dict[str, Any]] = field(repr=False)
    held_out_dropped: list[dict[str, Any]] = field(repr=False)
    examples: list[dict[str, Any]] = field(repr=False)


@dataclass(frozen=True)
class QuantizeResult:
    """`kl` and `plain_kl` are from the unquantized model, with and without calibration."""

    bytes: int
    seconds: float
    kl: float | None = None
    plain_kl: float | None = None
    kept: float | None = None
    hub_url: str | None = None


@dataclass(frozen=True)
class MergeResult:
    """`kept` is the fraction of the update that survives, and `noise` the added relative error.

    Both are None without an adapter. `drift` is the error relative to the update.
    """

    bytes: int
    drift: float
    dtype: str
    seconds: float
    kept: float | None = None
    noise: float | None = None
    hub_url: str | None = None


@dataclass(frozen=True)
class ExportResult:
    """The figures are as in MergeResult, and `modelfile` is the path of the file for Ollama."""

    bytes: int
    drift: float
    type: str
    modelfile: str
    seconds: float
    kept: float | None = None
    noise: float | None = None
    hub_url: str | None = None
