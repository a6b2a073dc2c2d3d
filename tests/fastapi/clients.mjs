// Runs each line of its input, the body of an async function, against the official clients.
import { createInterface } from "node:readline";
import { HttpAgent } from "@ag-ui/client";
import * as ai7 from "ai";
import * as ai6 from "ai6";

/** What `useChat` wraps, with its state in plain fields. */
function newChat(url, { sdk = 7, transport, messages = [], ...options } = {}) {
  const ai = sdk === 7 ? ai7 : ai6;
  const state = {
    status: "ready",
    messages,
    pushMessage: (message) => (state.messages = [...state.messages, structuredClone(message)]),
    popMessage: () => (state.messages = state.messages.slice(0, -1)),
    replaceMessage: (index, message) => (state.messages = state.messages.with(index, structuredClone(message))),
    snapshot: structuredClone,
  };
  return new (class extends ai.AbstractChat {})({
    id: "t",
    state,
    transport: new ai.DefaultChatTransport({ api: `${url}/chat`, ...transport }),
    ...options,
  });
}

const kept = {};
for await (const line of createInterface({ input: process.stdin })) {
  const { url, code } = JSON.parse(line);
  const names = {
    kept,
    ai: ai7,
    newChat: (options) => newChat(url, options),
    newAgent: (path = "/agui") => new HttpAgent({ url: url + path, threadId: "t" }),
    stored: async () => ai7.validateUIMessages({ messages: await (await fetch(`${url}/chat/t`)).json() }),
  };
  try {
    const run = new (async () => {}).constructor(...Object.keys(names), `with (kept) { ${code} }`);
    console.log(JSON.stringify({ value: await run(...Object.values(names)) }));
  } catch (error) {
    console.log(JSON.stringify({ error: error.stack }));
  }
}
