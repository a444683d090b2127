"""The shapes of replies. The routes build them, and the OpenAPI document shows them."""

from typing import Literal

from pydantic import BaseModel, Field


class ImageItem(BaseModel):
    b64_json: str | None = None
    url: str | None = None
    path: str | None = None
    revised_prompt: str


class Images(BaseModel):
    created: int
    data: list[ImageItem]
    output_format: str
    quality: Literal["medium"] = "medium"
    size: str


class VideoPath(BaseModel):
    id: str
    output_path: str


class JobError(BaseModel):
    code: str = Field(description="model_changed, worker_died, out_of_memory, storage_failed or generation_failed")
    message: str


class Job(BaseModel):
    id: str
    object: Literal["video"] = "video"
    status: Literal["queued", "in_progress", "completed", "failed"]
    progress: int = Field(default=0, description="Percent")
    created_at: int
    completed_at: int | None = None
    expires_at: int | None = Field(default=None, description="When a finished job will be deleted")
    error: JobError | None = None
    receipt_id: str | None = None
    model: str
    prompt: str
    seed: int
    size: str
    fps: float
    seconds: str = Field(description="The clip's length")
    duration: float | None = Field(description="The request's `seconds`")
    response_format: str


class JobList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Job]
    first_id: str | None
    last_id: str | None
    has_more: bool


class Deleted(BaseModel):
    id: str
    object: Literal["video.deleted"] = "video.deleted"
    deleted: bool = True


class Checked(BaseModel):
    warnings: list[str]


class Problem(BaseModel):
    message: str
    type: str
    param: None = None
    code: str


class Error(BaseModel):
    """trtllm-serve's flat body, with OpenAI's `error` object inside it."""

    object: Literal["error"] = "error"
    message: str
    type: str
    param: None = None
    code: int
    error: Problem
