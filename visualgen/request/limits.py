"""The limits on a request over HTTP, which the server enforces and the client keeps within."""

MAX_FRAMES = 7200  # trtllm-serve's limit, which `chunked` lifts to MOST_FRAMES
MAX_FORM_BYTES = 512 << 20
MAX_TEXT_BYTES = 128 << 20  # of a JSON body or a text part. Parsing holds the GIL, and so holds up /health
MAX_JSON_VALUES = 250_000  # counted by commas and brackets, of which the two prompts may hold 200,000
