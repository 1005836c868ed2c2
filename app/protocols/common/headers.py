"""The server's own HTTP headers. The command line reads them too, so this imports nothing."""

NOTICE_HEADER = "X-Gemma-Notice"
