// Keeps the page in step with the server. The conversation is drawn from the stored transcript,
// and events add only what is not stored yet. So a reload, or a second tab, shows the same chat.
import { draw, openQuestion, scrollToEnd } from "./view.js";

const POLL_MS = 2000;
const $ = (selector) => document.querySelector(selector);
const input = $("#message");

const given = new URLSearchParams(location.search).get("chat") ?? "";
const id = /^[\w-]{1,64}$/.test(given) ? given : crypto.getRandomValues(new Uint32Array(2)).join("");
const chatPath = `chats/${id}`;
history.replaceState(null, "", `?chat=${id}`);

const state = {
  id,
  account: null, // the list of conversations, the switch and the refunds that were paid
  overview: null, // this conversation's row in that list
  chat: { messages: [], waiting: [] },
  reply: "", // the text that the model is writing
  rewriting: false, // whether its last attempt was discarded
  progress: new Map(), // by call id
  readError: "",
  postError: "",
};

function change(changes) {
  draw(Object.assign(state, changes));
}

async function request(path, options) {
  const response = await fetch(path, options).catch(() => null);
  if (!response) throw new Error("The server cannot be reached.");
  if (response.ok) return response.json();
  const { detail = `The server answered with status ${response.status}.` } = await response.json().catch(() => ({}));
  throw new Error(Array.isArray(detail) ? `It was refused: ${detail[0].msg}.` : detail);
}

// Reading

const get = (path) => request(path, { signal: AbortSignal.timeout(15_000) });
let reading = Promise.resolve();
let chatIsStale = true;

// The list comes first: if it says that the run is over, the transcript after it is complete.
async function read() {
  const wasStale = chatIsStale;
  chatIsStale = false;
  try {
    const account = await get("account");
    const overview = account.chats.find((chat) => chat.id === id);
    const changed = wasStale || JSON.stringify(overview) !== JSON.stringify(state.overview);
    change({ account, overview, chat: changed ? await get(chatPath) : state.chat, readError: "" });
    if (overview?.running) follow();
  } catch (error) {
    chatIsStale = true;
    change({ readError: error.message });
  }
}

// Reads take turns, so an old answer never replaces a newer one. A burst of events shares one.
function refresh() {
  chatIsStale = true;
  reading = reading.then(() => chatIsStale && read());
}

// This notices what another tab or device does, and a server that has come back.
async function poll() {
  if (!document.hidden || !state.account) await (reading = reading.then(read));
  setTimeout(poll, POLL_MS);
}

let source = null;

// It replays the run from its first event, and reconnects by itself if the connection drops.
function follow() {
  if (source && source.readyState !== EventSource.CLOSED) return;
  source = new EventSource(`${chatPath}/events`);
  const on = (type, handle) => source.addEventListener(type, ({ data }) => data && handle(JSON.parse(data)));

  change({ reply: "", rewriting: false });
  on("step_started", () => change({ reply: "" }));
  on("text_delta", ({ text }) => change({ reply: state.reply + text }));
  on("discarded", () => change({ reply: "", rewriting: true }));
  on("tool_progress", ({ call, data }) => change({ progress: state.progress.set(call.id, data) }));
  for (const type of ["run_finished", "error"]) on(type, () => source.close());
  for (const type of ["step_started", "tool_started", "tool_finished", "run_finished", "error"]) on(type, refresh);
}

// Writing

const posting = new Set();

// Returns whether the server took it. Nothing is drawn until the server has it.
async function post(path, body = {}) {
  if (posting.has(path)) return false;
  posting.add(path);
  change({ postError: "" });
  try {
    const headers = { "content-type": "application/json" };
    await request(path, { method: "POST", headers, body: JSON.stringify(body) });
    return true;
  } catch (error) {
    change({ postError: `Not sent. ${error.message}` });
    return false;
  } finally {
    posting.delete(path);
    refresh();
  }
}

// Given an open question, the text is its answer.
function say(text, question) {
  scrollToEnd();
  if (question) return post(`${chatPath}/resume`, { results: { [question.id]: text } });
  return post(`${chatPath}/messages`, { prompt: text });
}

$("form").onsubmit = async (event) => {
  event.preventDefault();
  const text = input.value;
  if (!text.trim()) return;
  const sent = await say(text, openQuestion(state));
  if (sent && input.value.startsWith(text)) input.value = input.value.slice(text.length); // keep what was typed since
};

$("main").onclick = (event) => {
  const button = event.target.closest("button");
  if (!button) return;
  input.focus();
  // The second half of a double click may land on a button that has only just appeared.
  if (event.detail > 1) event.preventDefault();
  else if (button.matches("#suggestions *")) say(button.textContent);
  else if (button.matches("#stop")) post(`${chatPath}/cancel`);
  else if (button.dataset.resume) post(`${chatPath}/resume`, JSON.parse(button.dataset.resume));
};

$("#backend").onclick = (event) => {
  event.preventDefault(); // it moves when the server says so
  post("backend", { up: !state.account?.backend_up });
};

document.onvisibilitychange = refresh;
poll();
