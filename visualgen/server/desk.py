"""Where a request waits: for room in the queue, to be read and checked, and for the worker."""

import asyncio
import contextlib
import dataclasses
import logging
import math
from collections.abc import Iterator
from typing import TypeVar

from fastapi import Request
from fastapi.concurrency import run_in_threadpool

from visualgen.errors import GenerationError, RequestError
from visualgen.media.formats import check_format
from visualgen.request.params import MediaRef, as_list, read_reference
from visualgen.request.service import Service
from visualgen.server.bodies import read_fields
from visualgen.server.database import Database, StorageError
from visualgen.server.jobs import Jobs
from visualgen.server.references import check_reference
from visualgen.server.replies import QueueFullError
from visualgen.server.results import Results
from visualgen.server.settings import Settings
from visualgen.server.supervisor import Supervisor
from visualgen.server.tasks import Task
from visualgen.server.wire import ImageBody, VideoBody, validate
from visualgen.server.worker import Made, Order

log = logging.getLogger(__name__)

B = TypeVar("B", bound=ImageBody | VideoBody)
CHECKED_AT_ONCE = 2  # decoding an upload can take a gigabyte, and more threads would slow health down
LONGEST_RETRY_SECONDS = 60


class Desk:
    def __init__(self, service: Service, settings: Settings, supervisor: Supervisor, database: Database) -> None:
        self.service, self.settings, self.supervisor = service, settings, supervisor
        self.results = Results(database, database.folder / "files")
        self.jobs = Jobs(database, self.results, supervisor, service.policy, settings)
        self._requests = 0
        self._checking = asyncio.Semaphore(CHECKED_AT_ONCE)

    @contextlib.contextmanager
    def place(self) -> Iterator[None]:
        """Taken before the body is read, so the queue's limit also bounds the memory that uploads take."""
        if self._requests + len(self.jobs.unfinished) >= self.settings.max_queue:
            each = self.supervisor.busy_seconds / max(self.supervisor.counts["completed"], 1)
            raise QueueFullError(self.settings.max_queue, min(max(math.ceil(each), 1), LONGEST_RETRY_SECONDS))
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1

    async def admit(self, request: Request, kind: type[B]) -> tuple[B, Order]:
        body = await run_in_threadpool(validate, kind, await read_fields(request, kind.ENCODINGS))
        if body.response_format == "path" and not self.settings.allowed_paths:
            raise RequestError("response_format 'path': this server shows no local paths without --allow_path")
        params = body.params(self.service.checkpoint)
        references = as_list(params.image_reference)
        for reference in references:
            check_reference(reference, self.settings)
        if len(references) == 1 and references[0].format == "url":  # on threads of its own, as a host may stall
            data = await asyncio.to_thread(read_reference, references[0])
            params.image_reference = MediaRef(data, "bytes", references[0].role)
        async with self._checking:
            plan = await run_in_threadpool(self.service.admit, body.prompt, params)
        plan = dataclasses.replace(plan, warnings=(*body.warnings(self.service.checkpoint), *plan.warnings))
        return body, Order(plan, check_format(body.format), self.settings.embed_receipt)

    async def make(self, request: Request, order: Order) -> Made:
        """The work stops if the caller hangs up."""
        tasks = self.supervisor.tasks
        task = tasks.add(Task(lambda: order))
        hung_up = asyncio.ensure_future(request.receive())  # the body has been read, so nothing else can arrive
        hung_up.add_done_callback(lambda _: tasks.cancel(task))
        try:
            return await asyncio.wrap_future(task.future)
        except GenerationError as error:
            raise type(error)(f"{order.plan.output_type.capitalize()} generation failed: {error}") from None
        finally:
            hung_up.cancel()

    async def keep(self, owner: str, position: int, made: Made, *, with_file: bool) -> str | None:
        """The file's path. A result that leaves in the reply is not lost for want of room for its receipt."""
        try:
            path = await run_in_threadpool(self.results.keep, owner, position, made, with_file=with_file)
        except StorageError as error:
            if with_file:
                raise
            log.warning("A receipt was not kept: %s", error)
            return None
        return str(path) if path else None
