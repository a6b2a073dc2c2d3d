// Draws the state that chat.js keeps. Strings reach the page only as text nodes and attribute
// values, so markup from a customer, a tool or a model stays text.
const $ = (selector) => document.querySelector(selector);

const FAILURES = {
  find_order: ({ order_id }) => `The order backend could not look up order ${order_id}.`,
  list_orders: () => "The order backend could not list your orders.",
  refund: ({ order_id }) => `The order backend could not refund order ${order_id}.`,
  track_parcel: ({ order_id }) => `The carrier could not track order ${order_id}.`,
};
const VERDICTS = {
  fixable: "The model was told, and could try something else.",
  unfixable: "No model can fix this, so the run ended without asking it.",
};
const STATUSES = { awaiting_approval: "Needs your approval", awaiting_result: "Needs your answer" };
const INTERRUPTED = "The server stopped before it had finished. You can carry on from here.";

function element(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter(Boolean));
  return node;
}

// Nodes that are unchanged stay, with their focus and selection, and are not read aloud again.
function update(parent, nodes) {
  const old = [...parent.childNodes];
  nodes.filter(Boolean).forEach((node) => {
    const current = old.shift();
    if (!current) parent.append(node);
    else if (!current.isEqualNode(node)) current.replaceWith(node);
  });
  old.forEach((node) => node.remove());
}

const setText = (selector, text) => update($(selector), [text && new Text(text)]);
const note = (text) => element("p", { class: "note" }, text);
const callsIn = (entries) => entries.flatMap((entry) => entry.tool_calls ?? []);
const lastTurn = (entries) => entries.slice(Math.max(0, entries.findLastIndex(({ role }) => role === "user")));

function bubble(role, text) {
  return element("div", { class: role, role: "article", "aria-label": role === "user" ? "You" : "Assistant" }, text);
}

// A click posts `body` to the resume route, which is refused while a run is going.
function resumeButton(label, body, kind = "") {
  return element("button", { class: kind, "data-resume": JSON.stringify(body) }, label);
}

function card(kind, title, text, buttons) {
  const actions = buttons.length && element("div", { class: "actions" }, ...buttons);
  const attributes = { class: `card ${kind}`, role: "group", "aria-label": title };
  return element("div", attributes, element("strong", {}, title), text && element("p", {}, text), actions);
}

function callRow(call, state) {
  const outcome = call.outcome === "running" && !state.overview?.running ? "interrupted" : call.outcome;
  const listed = Object.entries(call.arguments).map(([name, value]) => `${name}=${JSON.stringify(value)}`);
  const detail = outcome === "running" ? state.progress.get(call.id) : (call.result ?? VERDICTS[outcome]);
  return element(
    "div",
    { class: `call ${outcome}` },
    element("code", {}, `${call.name}(${listed.join(", ")})`),
    element("b", {}, outcome.replace("_", " ")),
    detail && element("small", { "aria-hidden": outcome === "ok" }, detail), // raw JSON is no use read aloud
  );
}

// Whether money moved comes from the shop's payments, and never from what the model says.
function isPaid({ id, name, outcome }, state) {
  return name === "refund" && (outcome === "ok" || state.account.paid.includes(id));
}

function refundCard(call, state) {
  const { id, outcome, arguments: { order_id, item, amount } } = call;
  if (!item || !amount) return null; // the model's call was invalid, and did not run
  const order = `${item}, order ${order_id}`;
  if (outcome === "awaiting_approval") {
    const approve = resumeButton("Approve", { approvals: { [id]: true } }, "primary");
    const deny = resumeButton("Deny", { approvals: { [id]: false } });
    return card(`refund ${outcome}`, `Refund ${amount}?`, order, state.overview?.running ? [] : [approve, deny]);
  }
  if (isPaid(call, state)) return card("refund ok", `Refunded ${amount}`, order, []);
  const going = outcome === "running" && state.overview?.running;
  return card("refund", `${going ? "Refunding" : "Not paid:"} ${amount}`, order, []);
}

function questionNodes({ id, outcome, result, arguments: { question, choices } }, state) {
  if (outcome !== "awaiting_result") return [bubble("assistant", question), result && bubble("user", result)];
  const buttons = choices.map((choice) => resumeButton(choice, { results: { [id]: choice } }));
  return [card(outcome, question, "", state.overview?.running ? [] : buttons)];
}

function callNodes(call, state) {
  if (call.external) return questionNodes(call, state);
  return [callRow(call, state), call.name === "refund" && refundCard(call, state)];
}

// agentloop's message says whether to try later. Only the shop can say what failed, and what it paid.
function stopCard(entries, message, state) {
  const failed = callsIn(entries.slice(-1)).find((call) => call.outcome === "unfixable");
  const paid = callsIn(lastTurn(entries)).filter((call) => isPaid(call, state));
  const what = (failed && FAILURES[failed.name]?.(failed.arguments)) ?? "The assistant did not finish.";
  const amounts = paid.map((call) => call.arguments.amount).join(" + ");
  const money = amounts ? `${amounts} was refunded.` : "This request moved no money.";
  const isOpen = entries.length === state.chat.messages.length && !state.overview?.running;
  const buttons = isOpen ? [resumeButton("Try again", {})] : [];
  return card(failed ? "stop unfixable" : "stop", `${what} ${money}`, message, buttons);
}

function storedNodes(state) {
  const { overview, chat: { messages } } = state;
  // A run whose worker died is over, and has no stop reason in the list or in the transcript.
  const interrupted = overview && !overview.running && !overview.stop_reason && !messages.at(-1)?.stop_reason;
  return [
    ...messages.flatMap((entry, index) => [
      entry.content && bubble(entry.role, entry.content),
      ...callsIn([entry]).flatMap((call) => callNodes(call, state)),
      entry.stop_reason && stopCard(messages.slice(0, index + 1), entry.message, state),
    ]),
    interrupted && stopCard(messages, INTERRUPTED, state),
  ];
}

function unstoredNodes({ overview, chat, reply, rewriting }) {
  const isStored = lastTurn(chat.messages).some(({ role, content }) => role !== "user" && content.startsWith(reply));
  const writing = overview?.running && reply && !isStored;
  return [
    writing && bubble("assistant", reply),
    overview?.running && note(rewriting ? "A draft was discarded. Working…" : "Working…"),
    ...chat.waiting.map(({ role, content }) => bubble(role, content)),
    chat.waiting.length && note("Sent. The assistant will read that before its next step."),
  ];
}

function chatLink({ id, title, running, stop_reason }, state) {
  const status = running ? "Working…" : STATUSES[stop_reason];
  const attributes = { href: `?chat=${encodeURIComponent(id)}`, "aria-current": id === state.id && "page" };
  const link = element("a", attributes, element("span", {}, title), status && element("small", {}, status));
  return element("li", {}, link);
}

export function openQuestion(state) {
  return callsIn(state.chat.messages).find((call) => call.outcome === "awaiting_result");
}

export function scrollToEnd() {
  $("#scroller").scrollTop = $("#scroller").scrollHeight;
}

export function draw(state) {
  const { scrollHeight, scrollTop, clientHeight } = $("#scroller");
  const wasAtEnd = scrollHeight - scrollTop - clientHeight < 4; // a reader who scrolled up stays there

  update($("#log"), storedNodes(state));
  update($("#unstored"), unstoredNodes(state));
  setText("#notice", state.postError || state.readError);
  $("#stop").hidden = !state.overview?.running;
  $("#message").placeholder = openQuestion(state) ? "Or type an answer" : "Ask about an order";
  if (state.account) {
    const { chats, model, backend_up } = state.account;
    update($("#chats"), chats.map((chat) => chatLink(chat, state)));
    setText("#model", model);
    setText("#backend-state", backend_up ? "up" : "down");
    $("#backend").checked = backend_up;
    $("#welcome").hidden = state.chat.messages.length > 0;
  }

  if (wasAtEnd) scrollToEnd();
}
