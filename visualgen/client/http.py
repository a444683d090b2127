"""The client's calls. They send only what trtllm-serve accepts too, unless the server has said that it is ours."""

from typing import Any

from visualgen.client.actions import UnitChoice, act, infer_actions, simulate
from visualgen.client.bodies import ImageLike, Prompt, image_body, video_body, with_extras
from visualgen.client.extend import extend_clip
from visualgen.client.jobs import Job, OnProgress, Waiting, job_route, make_clip, start_job
from visualgen.client.results import Clip, Picture
from visualgen.client.sources import ClipLike
from visualgen.client.stills import make_picture
from visualgen.client.transfer import Control, transfer_clip
from visualgen.client.transport import JOBS, Transport
from visualgen.errors import ServerError
from visualgen.request.action_stats import StatsLike


class Client:
    """Makes stills and clips on a running server, ours or trtllm-serve.

    `url` may have a path, and may end in /v1. `api_key` defaults to VISUALGEN_API_KEY. `timeout` is the wait for a
    reply, in seconds, and also bounds the wait for a full queue or a restart.
    """

    def __init__(self, url: str, *, api_key: str | None = None, timeout: float | None = None) -> None:
        self._transport = Transport(url, api_key, timeout)
        self.url = self._transport.url

    def health(self) -> bool:
        """Say whether the server is up and its model is ready."""
        try:
            return self._transport.send("GET", "/health").status_code == 200
        except ServerError:
            return False

    def models(self) -> list[str]:
        """List the names of the server's models."""
        listing = self._get("/v1/models", required_key="data")
        return [model["id"] for model in listing["data"]]

    def image(self, prompt: Prompt, *, seed: int | None = None, **fields: Any) -> Picture:
        """Make a still. `fields` are the route's own: size, negative_prompt, extra_params and so on."""
        return make_picture(self._transport, image_body(prompt, seed, fields))

    def video(
        self,
        prompt: Prompt,
        *,
        image: ImageLike | None = None,
        sound: bool = False,
        seed: int | None = None,
        **fields: Any,
    ) -> Clip:
        """Make a clip, from `image` if one is given. `fields` are the route's own: size, num_frames, fps and so on."""
        return make_clip(self._transport, video_body(prompt, image, seed, fields, sound=sound))

    def submit(
        self,
        prompt: Prompt,
        *,
        image: ImageLike | None = None,
        sound: bool = False,
        seed: int | None = None,
        **fields: Any,
    ) -> Job:
        """Ask for a clip as `video` does, but return a job as soon as the server has accepted it."""
        return start_job(self._transport, video_body(prompt, image, seed, fields, sound=sound))

    def extend(
        self,
        clip: ClipLike,
        prompt: Prompt,
        *,
        seconds: float | None = None,
        sound: bool = False,
        seed: int | None = None,
        on_progress: OnProgress | None = None,
        wait: bool = True,
        **fields: Any,
    ) -> Clip | Job:
        """Go on from a clip's end, for any number of `seconds`. The result opens with the clip's last 5 frames.

        `on_progress` is as for `Job.result`. Returns the clip, or if `wait` is False a job for it.
        """
        body = video_body(prompt, None, seed, fields | {"seconds": seconds}, sound=sound)
        return extend_clip(self._transport, clip, body, Waiting(wait, on_progress))

    def transfer(
        self,
        clip: ClipLike | None,
        prompt: Prompt,
        *,
        control: Control = "edge",
        control_guidance: float | None = None,
        seed: int | None = None,
        on_progress: OnProgress | None = None,
        wait: bool = True,
        **fields: Any,
    ) -> Clip | Job:
        """Make a new clip that follows the whole of another one's edges, or other hints.

        `control` is a hint's name, a list of names, or a dict such as {"depth": other_clip, "edge": "low"}, whose
        values are a clip, True or a preset. If it supplies every hint, `clip` may be None. Returns as `extend` does.
        """
        body = with_extras(video_body(prompt, None, seed, fields), control_guidance=control_guidance)
        return transfer_clip(self._transport, clip, control, body, Waiting(wait, on_progress))

    def simulate(
        self,
        image: ImageLike,
        actions: Any,
        *,
        domain: str | int,
        units: str | None = None,
        stats: StatsLike | None = None,
        scaling: str | None = None,
        poses: str | None = None,
        prompt: Prompt = "",
        seed: int | None = None,
        **fields: Any,
    ) -> Clip:
        """Show what happens when T `actions` are played from `image`, in T + 1 frames.

        `units` must be given: "physical", which `stats` scale, or "model". `actions` is an array, a tensor, lists,
        a DataFrame or a file. If it holds absolute poses, `poses` names their form, such as "matrix".
        """
        choice = UnitChoice(domain, units, stats, scaling, poses)
        return simulate(self._transport, video_body(prompt, image, seed, fields), actions, choice)

    def infer_actions(
        self,
        clip: ClipLike,
        *,
        domain: str | int,
        units: str | None = None,
        stats: StatsLike | None = None,
        scaling: str | None = None,
        prompt: Prompt = "",
        seed: int | None = None,
        **fields: Any,
    ) -> Clip:
        """Find the actions that lead through a whole clip. They are physical if possible: the result's `units` says."""
        choice = UnitChoice(domain, units, stats, scaling)
        return infer_actions(self._transport, video_body(prompt, None, seed, fields), clip, choice)

    def act(
        self,
        image: ImageLike,
        prompt: Prompt,
        *,
        domain: str | int | None = None,
        state: Any = None,
        units: str | None = None,
        stats: StatsLike | None = None,
        scaling: str | None = None,
        seed: int | None = None,
        **fields: Any,
    ) -> Clip:
        """Choose actions that carry out `prompt` from `image`, and show the outcome. Units are as for `infer_actions`.

        `seconds` or `num_frames` rolls out beyond one chunk. `state` is for a Policy-DROID checkpoint, which needs
        no `domain`: 7 joint positions and the gripper.
        """
        choice = UnitChoice(domain, units, stats, scaling)
        return act(self._transport, video_body(prompt, image, seed, fields), state, choice)

    def job(self, id: str) -> Job:
        """Find a job by its id."""
        state = self._get(job_route(id), required_key="status")
        return Job(self._transport, state)

    def jobs(self) -> list[Job]:
        """List every job on the server, oldest first."""
        listing = self._get(JOBS, required_key="data")
        return [Job(self._transport, state) for state in listing["data"]]

    def _get(self, route: str, required_key: str) -> dict[str, Any]:
        reply = self._transport.call("GET", route)
        return self._transport.document(reply, required_key)
