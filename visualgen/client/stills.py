"""Has a still made, with `extra_params.output_type` or without it.

On trtllm-serve, Cosmos3 needs that key: without it, it makes a whole clip and then fails. Every other family refuses
it, before any work. Nothing that the server says tells them apart, so the key is sent until it is refused.
"""

import re

from visualgen.client.bodies import Body, without_output_type
from visualgen.client.results import Picture, read_picture
from visualgen.client.transport import IMAGES, Transport
from visualgen.errors import GenerationError, RequestError

# The keys that the model does take follow in a second list.
OUTPUT_TYPE_REFUSED = re.compile(r"Unknown extra_params \[[^\]]*'output_type'")


def make_picture(transport: Transport, body: Body) -> Picture:
    """Ask for a still, and wait for the reply. `body` has the key."""
    if not transport.refuses_output_type:
        try:
            return read_picture(transport, transport.call("POST", IMAGES, body, slow=True), body)
        except (RequestError, GenerationError) as error:  # older versions refuse with a 500
            if not OUTPUT_TYPE_REFUSED.search(str(error)):
                raise
        transport.refuses_output_type = True
    try:
        reply = transport.call("POST", IMAGES, without_output_type(body, "image"), slow=True)
    except GenerationError:
        transport.refuses_output_type = False  # the server may have been started again, with Cosmos3
        raise
    return read_picture(transport, reply, body)
