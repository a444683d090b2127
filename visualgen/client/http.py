"""The client. It sends only what trtllm-serve accepts, and understands both servers' replies."""

from typing import Any

from visualgen.client.bodies import ImageLike, Prompt, image_body, video_body
from visualgen.client.jobs import Job, job_route
from visualgen.client.results import Clip, Picture, read_clip, read_picture
from visualgen.client.transport import Transport
from visualgen.errors import ServerError

IMAGES, SYNC = "/v1/images/generations", "/v1/videos/sync"


class Client:
    """`url` may end in /v1. `api_key` defaults to VISUALGEN_API_KEY. `timeout` is the wait for a reply, in seconds."""

    def __init__(self, url: str, *, api_key: str | None = None, timeout: float | None = None) -> None:
        self._transport = Transport(url, api_key, timeout)
        self.url = self._transport.url

    def health(self) -> bool:
        """Whether the server is up and its model is ready."""
        try:
            return self._transport.send("GET", "/health").status_code == 200
        except ServerError:
            return False

    def models(self) -> list[str]:
        return [model["id"] for model in self._get("/v1/models", "data")["data"]]

    def image(self, prompt: Prompt, *, seed: int | None = None, **fields: Any) -> Picture:
        """Text to image. `fields` are the route's own: size, negative_prompt, extra_params and so on."""
        body = image_body(prompt, seed, fields)
        return read_picture(self._transport, self._transport.call("POST", IMAGES, body, slow=True), body)

    def video(self, prompt: Prompt, *, image: ImageLike | None = None, seed: int | None = None, **fields: Any) -> Clip:
        """Text to video, or image to video. `fields` are the route's own: size, num_frames, fps and so on."""
        body = video_body(prompt, image, seed, fields)
        return read_clip(self._transport, self._transport.call("POST", SYNC, body, slow=True), body)

    def submit(self, prompt: Prompt, *, image: ImageLike | None = None, seed: int | None = None, **fields: Any) -> Job:
        """As `video`, but it returns once the server has accepted the job."""
        body = video_body(prompt, image, seed, fields)
        reply = self._transport.call("POST", "/v1/videos", body, slow=True)
        return Job(self._transport, self._transport.document(reply, "status"), body)

    def job(self, id: str) -> Job:
        return Job(self._transport, self._get(job_route(id), "status"))

    def jobs(self) -> list[Job]:
        """Every job on the server, oldest first."""
        return [Job(self._transport, state) for state in self._get("/v1/videos", "data")["data"]]

    def _get(self, route: str, key: str) -> dict[str, Any]:
        return self._transport.document(self._transport.call("GET", route), key)
