"""The Vercel AI SDK's `useChat`, served by agentloop. docs/front-ends.md says how to run it."""
