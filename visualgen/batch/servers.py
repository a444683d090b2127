"""One of the servers that a batch is spread over."""

from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from visualgen import launch
from visualgen.batch.rows import Row
from visualgen.client.http import IMAGES, SYNC
from visualgen.client.results import Result, read_clip, read_picture
from visualgen.client.transport import Transport, raise_for_error
from visualgen.errors import CheckpointError, RequestError, ServerError
from visualgen.media.formats import decode
from visualgen.media.output_check import check_output

Model = dict[str, Any]  # its name, and its fingerprint or None
NOT_THE_ROWS_FAULT = (401, 403, 404, 405)


def check_same_model(model: Model, where: str, other: Model, elsewhere: str) -> None:
    """trtllm-serve tells only a name, which may be a path."""
    if model["fingerprint"] and other["fingerprint"]:
        same = model["fingerprint"] == other["fingerprint"]
    else:
        same = PurePath(model["name"]).name == PurePath(other["name"]).name
    if not same:
        first, second = (f"{each['name']} (fingerprint {each['fingerprint'] or 'unknown'})" for each in (model, other))
        raise CheckpointError(f"{where} runs {first}, but {elsewhere} {second}. A data set takes one model")


def flags_of(result: Result) -> list[str] | None:
    """trtllm-serve checks no output, so that is done here."""
    if result.receipt.get("flags") is not None or result.format == "pt":
        return result.receipt.get("flags")
    try:
        return [flag for flag, _ in check_output(decode(result.data, result.format))]
    except RequestError as error:
        raise ServerError(str(error)) from None


class Server:
    def __init__(self, url: str, api_key: str | None, timeout: float | None) -> None:
        self._transport = Transport(url, api_key, timeout)
        self.url = self._transport.url

    def ping(self) -> bool:
        """Whether it is ready. Raises ServerError if it does not answer at all."""
        return self._transport.send("GET", "/health").status_code == 200

    def model(self) -> Model:
        try:
            first = self._transport.document(self._transport.call("GET", "/v1/models"), "data")["data"][0]
            return {"name": str(first["id"]), "fingerprint": first.get("fingerprint")}
        except (RequestError, LookupError, TypeError) as error:
            raise ServerError(f"{self.url} does not list its model: {error}") from None

    def check(self, row: Row) -> list[str] | None:
        """The row's warnings, or None from a server that cannot check. Raises RequestError for a bad row."""
        reply = self._transport.send("POST", f"/v1/check/{'image' if row.still else 'video'}", row.body(), 60)
        if reply.status_code not in (200, 400, 413, 422):
            return None
        raise_for_error(reply)
        return self._transport.document(reply, "warnings")["warnings"]

    def make(self, row: Row) -> Result:
        """On a synchronous route, so a batch that is killed leaves no work behind."""
        body = row.body()
        try:
            reply = self._transport.call("POST", IMAGES if row.still else SYNC, body, slow=True)
        except RequestError as error:
            if error.status in NOT_THE_ROWS_FAULT:
                raise ServerError(f"{self.url} answered {error.status}: {error}") from None
            raise
        return (read_picture if row.still else read_clip)(self._transport, reply, body)


class OwnServer(Server):
    """One that the batch starts, and starts again if it ends."""

    def __init__(self, start: Callable[[], launch.Server], api_key: str | None, timeout: float | None) -> None:
        self._start, self._options = start, (api_key, timeout)
        self._child = start()
        self._stopped = self._reported = False
        super().__init__(self._child.url, *self._options)

    def ping(self) -> bool:
        if not self._stopped and self._child._has_ended():
            if not self._reported:
                self._reported = True
                raise ServerError(
                    f"ours has ended, and is being started again. Its log ends:\n{self._child.logs[-1000:]}"
                )
            self._child, self._reported = self._start(), False
            super().__init__(self._child.url, *self._options)
        return super().ping()

    def close(self) -> None:
        self._stopped = True
        self._child.stop()
