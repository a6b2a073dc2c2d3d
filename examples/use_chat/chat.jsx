import { useChat } from "@ai-sdk/react";
import {
  getToolName,
  isToolUIPart,
  lastAssistantMessageIsCompleteWithApprovalResponses as approvalsAnswered,
  lastAssistantMessageIsCompleteWithToolCalls as callsAnswered,
} from "ai";
import { createRoot } from "react-dom/client";

const id = new URLSearchParams(location.search).get("chat") ?? "first";
const api = `/api/chat/${encodeURIComponent(id)}`;

function Chat({ stored }) {
  const chat = useChat({
    id,
    messages: stored,
    resume: true,
    sendAutomaticallyWhen: (state) => approvalsAnswered(state) || callsAnswered(state),
    onToolCall({ toolCall: { toolName, toolCallId } }) {
      if (toolName !== "time_zone") return;
      chat.addToolOutput({ tool: toolName, toolCallId, output: Intl.DateTimeFormat().resolvedOptions().timeZone });
    },
  });
  const busy = chat.status === "submitted" || chat.status === "streaming";

  function send(event) {
    event.preventDefault();
    const { text, files } = event.target.elements;
    const attached = new DataTransfer(); // the form's own list is emptied below
    for (const file of files.files) attached.items.add(file);
    chat.sendMessage({ text: text.value, files: attached.files });
    event.target.reset();
  }

  function edit({ id, parts }) {
    const text = prompt("Edit your message", parts.find((part) => part.type === "text")?.text);
    if (text) chat.sendMessage({ text, files: parts.filter((part) => part.type === "file"), messageId: id });
  }

  // A refused request's problem is the error's message. A failed run's is in its reply.
  const refusal = chat.error?.statusCode ? reasonIn(chat.error.message) : chat.error?.message;

  return (
    <>
      {chat.messages.map((message) => (
        <article key={message.id} className={message.role}>
          {message.parts.map((part, index) => <Part key={index} part={part} decide={chat.addToolApprovalResponse} />)}
          {message.metadata?.message && <p role="alert">{message.metadata.message}</p>}
          {message.role === "user" && <button disabled={busy} onClick={() => edit(message)}>Edit</button>}
        </article>
      ))}
      {refusal && refusal !== chat.messages.at(-1)?.metadata?.message && <p role="alert">{refusal}</p>}
      <form onSubmit={send} aria-busy={busy}>
        <input name="text" aria-label="Message" placeholder="Try: Book a table" required />
        <button disabled={busy}>Send</button>
        <button type="button" disabled={!busy} onClick={() => fetch(`${api}/cancel`, { method: "POST" })}>Stop</button>
        <button type="button" disabled={busy || !chat.messages.length} onClick={() => chat.regenerate()}>Regenerate</button>
        <input name="files" aria-label="Attachments" type="file" multiple />
      </form>
    </>
  );
}

function Part({ part, decide }) {
  if (part.type === "text") return <p>{part.text}</p>;
  if (part.type === "file") return <small>{part.filename ?? part.mediaType}</small>;
  if (part.type === "source-url") return <a href={part.url}>{part.title || part.url}</a>;
  if (part.type === "data-progress") return <small>{part.data}</small>;
  if (!isToolUIPart(part)) return null;
  return (
    <p className="tool">
      {getToolName(part)} {JSON.stringify(part.input)}: {part.errorText ?? JSON.stringify(part.output) ?? part.state}{" "}
      {part.state === "approval-requested" && (
        <>
          <button onClick={() => decide({ id: part.approval.id, approved: true })}>Approve</button>{" "}
          <button onClick={() => decide({ id: part.approval.id, approved: false })}>Deny</button>
        </>
      )}
    </p>
  );
}

function reasonIn(body) {
  try {
    const { message, detail } = JSON.parse(body);
    return message ?? detail[0].msg ?? detail;
  } catch {
    return "The server could not be reached. Try again.";
  }
}

const stored = await (await fetch(api)).json();
createRoot(document.getElementById("chat")).render(<Chat stored={stored} />);
