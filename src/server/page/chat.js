// A chat as plain data, and the generation of its answers. Nothing here touches the page.
//
//   chat    {id, updated, models: [first, second or ""], settings, turns}
//   turn    {question, sides}              One side for each model that answered.
//   side    {versions: [answer], shown}    Regenerating adds a version.
//   answer  {model, state, error, steps}   Sending tool results adds a step.
//   step    {reasoning, content, isJson, calls: [{id, name, arguments, result}], tokens, rate}
//
// An answer's state is running, done, length, stopped, interrupted or failed.
import { streamChat } from "./api.js";

export const DEFAULT_SETTINGS = { system: "", temperature: "", maxTokens: "", schema: "", tools: "" };

/** The AbortController of each running answer. */
const running = new WeakMap();

export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
export const newSeed = () => Math.floor(Math.random() * 2 ** 31);
export const newAnswer = (model) => ({ model, state: "running", error: "", steps: [] });

export function newChat({ models = ["", ""], settings = DEFAULT_SETTINGS, turns = [] } = {}) {
  return { id: newId(), updated: Date.now(), ...structuredClone({ models, settings, turns }) };
}

export const titleOf = (chat) => chat.turns[0]?.question.trim().slice(0, 100) ?? "New chat";
export const answerOf = (side) => side.versions[side.shown];
export const lastAnswers = (chat) => chat.turns.at(-1)?.sides.map(answerOf) ?? [];
export const isRunning = (chat) => lastAnswers(chat).some(({ state }) => state === "running");

export function stop(chat) {
  for (const answer of lastAnswers(chat)) running.get(answer)?.abort();
}

function messagesOfStep({ content, reasoning, calls }) {
  if (!content && calls.length === 0) return [];
  if (calls.length === 0) return [{ role: "assistant", content }];
  const toolCalls = calls.map(({ id, name, arguments: text }) => ({
    id,
    type: "function",
    function: { name, arguments: text },
  }));
  const results = calls
    .filter(({ result }) => result !== undefined)
    .map(({ id, result }) => ({ role: "tool", tool_call_id: id, content: result }));
  // Templates keep the reasoning that led to a call while the model works with its result.
  const thought = reasoning && { reasoning_content: reasoning };
  return [{ role: "assistant", content, ...thought, tool_calls: toolCalls }, ...results];
}

/** A side's history has its own answers, and the first side's in turns that had no comparison. */
function messagesOf(chat, sideIndex) {
  const { system } = chat.settings;
  const turns = chat.turns.flatMap((turn) => {
    const replies = answerOf(turn.sides[sideIndex] ?? turn.sides[0]).steps.flatMap(messagesOfStep);
    const wasUnanswered = replies.length === 0 && turn !== chat.turns.at(-1);
    return wasUnanswered ? [] : [{ role: "user", content: turn.question }, ...replies];
  });
  return system ? [{ role: "system", content: system }, ...turns] : turns;
}

function requestBody(chat, sideIndex, model, seed) {
  const { temperature, maxTokens, schema, tools } = chat.settings;
  const plain = JSON.stringify({
    model,
    messages: messagesOf(chat, sideIndex),
    temperature: temperature ? Number(temperature) : undefined,
    max_completion_tokens: maxTokens ? Number(maxTokens) : undefined,
    seed,
    stream: true,
    stream_options: { include_usage: true },
  });
  // The user's JSON is sent as typed. Parsing it would round large integers and reorder numeric keys.
  const members = [
    plain.slice(1, -1),
    schema && `"response_format":{"type":"json_schema","json_schema":{"name":"answer","schema":${schema}}}`,
    tools && `"tools":${tools}`,
  ];
  return `{${members.filter(Boolean).join(",")}}`;
}

function addDelta(step, delta) {
  step.reasoning += delta.reasoning ?? "";
  step.content += delta.content ?? "";
  for (const { index, id, function: part } of delta.tool_calls ?? []) {
    step.calls[index] ??= { id, name: part.name, arguments: "" };
    step.calls[index].arguments += part.arguments ?? "";
  }
}

/**
 * Streams one more step into a side's answer in the last turn, and calls `onProgress` as it grows.
 * A failure is recorded in the answer, and then thrown.
 */
export async function generate(chat, sideIndex, seed, onProgress) {
  const answer = lastAnswers(chat)[sideIndex];
  const body = requestBody(chat, sideIndex, answer.model, seed);
  const step = { reasoning: "", content: "", isJson: Boolean(chat.settings.schema), calls: [], tokens: 0, rate: 0 };
  const controller = new AbortController();
  running.set(answer, controller);
  Object.assign(answer, { state: "running", error: "" }).steps.push(step);
  try {
    let started = null;
    let isCutOff = false;
    for await (const { choices, usage } of streamChat(body, controller.signal)) {
      started ??= performance.now();
      addDelta(step, choices[0]?.delta ?? {});
      isCutOff ||= choices[0]?.finish_reason === "length";
      if (usage) {
        step.tokens = usage.completion_tokens;
        step.rate = ((step.tokens - 1) * 1000) / Math.max(1, performance.now() - started);
      }
      onProgress();
    }
    answer.state = isCutOff ? "length" : "done";
  } catch (failure) {
    // Without its empty step, the answer offers to send the tool results again.
    if (!step.reasoning && !step.content && step.calls.length === 0) answer.steps.pop();
    answer.state = controller.signal.aborted ? "stopped" : "failed";
    if (answer.state === "stopped") return;
    answer.error = failure.message;
    throw failure;
  }
}
