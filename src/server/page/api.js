// The client of the server's API. The API key lives only in its input field, and is never stored.
import { byId } from "./dom.js";

export class KeyError extends Error {}

async function call(path, options = {}) {
  const key = byId("key").value.trim();
  if (/[^ -~]/.test(key)) throw new KeyError("An API key can have only ASCII characters.");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401)
    throw new KeyError(key ? "That is not this server's API key." : "This server needs its API key.");
  // A proxy's error need not be JSON.
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The request failed with status ${response.status}.`);
}

export async function listModels() {
  return (await (await call("v1/models")).json()).data;
}

/** Yields the chunks of a chat completion. `body` is JSON text. */
export async function* streamChat(body, signal) {
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection was lost.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (!line.startsWith("data: ")) continue;
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
