"""/v1/realtime: OpenAI's Realtime protocol over a WebSocket, with speech or text in and text out."""
