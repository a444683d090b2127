"""Asynchronous jobs. The database says what is queued or finished; only this process knows what is running."""

import contextlib
import json
import logging
import sqlite3
import time
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from visualgen.errors import (
    CheckpointError,
    DiskError,
    OutOfMemoryError,
    RequestError,
    VisualGenError,
    WorkerLostError,
    shorten,
)
from visualgen.request.plan import Plan
from visualgen.request.progress import chunks_done
from visualgen.request.service import Service
from visualgen.server.idempotency import SELECT_KEY, JobKey, find_keyed_job, insert_key
from visualgen.server.replies import JobChunks, JobError, VideoJob
from visualgen.server.request_queue import QueuedRequest
from visualgen.server.settings import Settings
from visualgen.server.storage import Storage, insert_result, new_id, not_found
from visualgen.server.storage_format import StoredActionOutput, StoredPlan, StoredSummary, dump_plan, load_plan
from visualgen.server.stored_modes import JobMedia
from visualgen.server.supervisor import Supervisor
from visualgen.server.worker import (
    RequestCancelledError,
    ShuttingDownError,
    StorageError,
    WorkerOutput,
    WorkerRequest,
    WorkerStalledError,
)

log = logging.getLogger(__name__)

MAX_WORKER_DEATHS = 3
CHUNKS_LOST = "the clip's chunks were removed from the server's storage: send the request again"
ERROR_CODES = {
    CheckpointError: "model_changed",
    WorkerLostError: "worker_died",
    WorkerStalledError: "worker_stalled",
    OutOfMemoryError: "out_of_memory",
    StorageError: "storage_failed",
    DiskError: "storage_failed",
    RequestError: "invalid_input",
}
INSERT_JOB = "INSERT INTO jobs (id, created_at, fingerprint, format, summary, plan) VALUES (?, ?, ?, ?, ?, ?)"
SELECT_JOBS = """SELECT id, status, jobs.created_at, completed_at, error, {summary} AS summary, receipt_id
                 FROM jobs LEFT JOIN results ON owner = id"""
SELECT_JOB = SELECT_JOBS.format(summary="summary")
# One job's actions can run to megabytes.
SELECT_LISTED = SELECT_JOBS.format(summary="json_replace(summary, '$.action.data', NULL)")


class AcceptedJob(NamedTuple):
    job: VideoJob
    is_repeat: bool  # an earlier request with the same key made it


class JobManager:
    """Stores jobs, puts them in the queue, and records how they end."""

    def __init__(self, storage: Storage, supervisor: Supervisor, service: Service, settings: Settings) -> None:
        self.unfinished: dict[str, QueuedRequest] = {}
        self._storage = storage
        self._queue = supervisor.queue
        self._fingerprint = supervisor.fingerprint
        self._service = service
        self._settings = settings
        self._unsaved_failures: dict[str, dict[str, Any]] = {}  # columns for which the disk had no room, by job

    def resume(self) -> None:
        """Queue the jobs that an earlier server left unfinished."""
        for row in self._storage.select("SELECT id FROM jobs WHERE completed_at IS NULL AND starts > 0"):
            with contextlib.suppress(StorageError):
                self._credit_chunks(row["id"], self._count_chunks(row["id"]))
        # A job that keeps taking the whole machine down is never seen to do so. At least it can go last.
        rows = self._storage.select(
            "SELECT id, starts FROM jobs WHERE completed_at IS NULL ORDER BY starts >= ?, id", MAX_WORKER_DEATHS
        )
        if rows:
            log.info("Resuming %d unfinished job(s)", len(rows))
        for row in rows:
            self._enqueue(row["id"], exclusive=row["starts"] > 0)

    def create(self, request: WorkerRequest, summary: StoredSummary, key: JobKey | None = None) -> AcceptedJob:
        """Store a job and queue it. Once this returns, the job and its media are on disk."""
        job_id = new_id("video")
        now = time.time()
        is_unguarded = self._service.policy.guardrail is None
        stored_plan, media = dump_plan(request.plan, self._service.flags, server_unguarded=is_unguarded)
        self._storage.keep_in_place()
        try:
            self._storage.write_media(job_id, media)
            with self._storage.transaction(durable=True) as connection:
                earlier_id = find_keyed_job(connection, key) if key else None  # two tries may arrive together
                if earlier_id is None:
                    connection.execute(
                        INSERT_JOB,
                        (job_id, now, self._fingerprint, request.format, summary.to_text(), stored_plan.to_text()),
                    )
                    if key:
                        insert_key(connection, key, job_id)
        except VisualGenError:
            self._storage.remove_media(job_id)
            raise
        if earlier_id:
            self._storage.remove_media(job_id)
            return AcceptedJob(self.get(earlier_id), is_repeat=True)
        self._confirm_stored(job_id, media)
        log.info("Accepted job %s", job_id, extra={"fields": {"job_id": job_id}})
        self._enqueue(job_id)
        job = VideoJob(id=job_id, status="queued", created_at=int(now), **summary.model_dump())
        return AcceptedJob(job, is_repeat=False)

    def knows_key(self, key: str) -> bool:
        return self._storage.select_one(SELECT_KEY, key) is not None

    def find_by_key(self, key: JobKey) -> VideoJob | None:
        with self._storage.transaction() as connection:
            job_id = find_keyed_job(connection, key)
        return self.get(job_id) if job_id else None

    def get(self, job_id: str) -> VideoJob:
        # Progress is read first, so a job that ends meanwhile does not seem queued again.
        progress = self._queue.progress(self.unfinished.get(job_id))
        row = self._storage.select_one(f"{SELECT_JOB} WHERE id = ?", job_id)
        if row is None:
            raise not_found("Video", job_id)
        return self._describe(row, progress)

    def page(self, after: str | None, limit: int, *, newest_first: bool) -> list[VideoJob]:
        """List up to `limit` jobs, from the start or from the one that follows the id `after`."""
        unfinished = self.unfinished.copy()  # before the rows are read, as in `get`
        if newest_first:
            cursor = after or "~"  # which sorts after every id
            rows = self._storage.select(f"{SELECT_LISTED} WHERE id < ? ORDER BY id DESC LIMIT ?", cursor, limit)
        else:
            cursor = after or ""
            rows = self._storage.select(f"{SELECT_LISTED} WHERE id > ? ORDER BY id LIMIT ?", cursor, limit)
        jobs = []
        for row in rows:
            progress = self._queue.progress(unfinished.get(row["id"]))
            jobs.append(self._describe(row, progress))
        return jobs

    def delete(self, job_id: str) -> None:
        if not job_id.startswith("video_"):  # the storage would remove an image by its id too
            raise not_found("Video", job_id)
        existed = self._storage.remove(job_id)
        if not existed:
            raise not_found("Video", job_id)
        queued = self.unfinished.get(job_id)
        if queued:
            self._queue.cancel(queued)  # its media go once the worker has stopped writing among them
        else:
            self._storage.remove_media(job_id)

    def clean_up(self) -> bool:
        """Save the failures that had to wait, and remove some expired results. Return whether there may be more."""
        self._save_failures()
        return self._storage.remove_expired(before=time.time() - self._settings.retention_seconds)

    def _confirm_stored(self, job_id: str, media: JobMedia) -> None:
        """Check that the folder did not go while a job was being written. If that cannot be mended, drop the job."""
        try:
            self._storage.keep_in_place()
            if not self._storage.has_media(job_id, media):
                self._storage.write_media(job_id, media)
        except StorageError:
            self._storage.remove(job_id)
            raise

    def _describe(self, row: sqlite3.Row, progress: float | None) -> VideoJob:
        """Build the API's job object. `progress` is None unless this server has started the job."""
        columns = dict(row) | self._unsaved_failures.get(row["id"], {})
        job = VideoJob(
            id=columns["id"],
            status=columns["status"],
            created_at=int(columns["created_at"]),
            receipt_id=columns["receipt_id"],
            **json.loads(columns["summary"]),
        )
        if job.status == "completed":
            job.progress = 100
        elif progress is not None:
            job.progress = int(100 * progress)

        if job.chunks:
            self._describe_chunks(job, job.chunks)

        if columns["completed_at"]:
            job.completed_at = int(columns["completed_at"])
            job.expires_at = int(columns["completed_at"] + self._settings.retention_seconds)
        elif progress is not None:
            job.status = "in_progress"

        if columns["error"]:
            job.error = JobError(**json.loads(columns["error"]))
        return job

    def _describe_chunks(self, job: VideoJob, chunks: JobChunks) -> None:
        """Count a job's finished chunks, and raise its progress to their share, which no restart takes back."""
        if job.status == "completed":
            chunks.done = chunks.total
            return
        chunks.done = max(chunks.done, self._count_chunks(job.id))
        job.progress = max(job.progress, min(100 * chunks.done // chunks.total, 99))

    def _count_chunks(self, job_id: str) -> int:
        return chunks_done(self._storage.chunk_folder(job_id))

    def _credit_chunks(self, job_id: str, done: int) -> None:
        """Write down a job's finished chunks. If there are new ones, it is getting on, so its deaths are forgiven."""
        with self._storage.transaction() as connection:
            connection.execute(
                """UPDATE jobs SET summary = json_set(summary, '$.chunks.done', :done), deaths = 0, starts = 1
                   WHERE id = :id AND json_extract(summary, '$.chunks.done') < :done""",
                {"id": job_id, "done": done},
            )

    def _enqueue(self, job_id: str, *, exclusive: bool = False) -> None:
        queued = QueuedRequest(prepare=partial(self._prepare, job_id), log_id=job_id, is_job=True, exclusive=exclusive)
        queued.future.add_done_callback(partial(self._on_done, job_id))
        self.unfinished[job_id] = queued
        self._queue.add(queued)

    def _prepare(self, job_id: str) -> WorkerRequest:
        """Read a job whose turn has come back from the storage, and check that this server may run it."""
        # On a full disk the job still gets its chance: there may be room by the time it ends.
        with contextlib.suppress(StorageError), self._storage.transaction() as connection:
            connection.execute("UPDATE jobs SET starts = starts + 1 WHERE id = ?", (job_id,))
        row = self._storage.select_one("SELECT fingerprint, format, plan FROM jobs WHERE id = ?", job_id)
        if row is None:
            raise RequestCancelledError
        if row["fingerprint"] != self._fingerprint:
            raise CheckpointError(
                f"the model has changed since this job was accepted, or its LoRA has (the fingerprint was "
                f"{row['fingerprint']}, and is {self._fingerprint}): send the request again"
            )
        plan = self._read_plan(job_id, row["plan"])
        plan = self._service.screen_again(plan)
        folder = self._storage.chunk_folder(job_id) if plan.chunk_count > 1 else None
        return WorkerRequest(plan, row["format"], self._settings.embed_receipt, folder)

    def _read_plan(self, job_id: str, text: str) -> Plan:
        """Read a stored plan. If this server computes otherwise than the one that accepted it, add a warning."""
        try:
            stored = StoredPlan.model_validate(json.loads(text))
        except ValueError:
            raise StorageError(
                "the stored job is damaged, or a newer visualgen wrote it: send the request again"
            ) from None
        try:
            plan = load_plan(stored, partial(self._storage.read_media, job_id))
        except ValueError as error:
            raise StorageError(f"the job's input is damaged, as {error}: send the request again") from None
        if stored.server_unguarded and self._service.policy.guardrail is not None:
            plan = replace(plan, use_guardrails=True)
        if stored.server_flags == self._service.flags:
            return plan
        then, now = (flags or "neither --dtype nor --fast" for flags in (stored.server_flags, self._service.flags))
        warning = f"the server had {then} when it accepted this job, and has {now} now, so pixels may differ"
        return replace(plan, warnings=(*plan.warnings, warning))

    def _on_done(self, job_id: str, future: Future[WorkerOutput]) -> None:
        """Record how a run of a job has ended, or queue the job again if it was the worker that ended."""
        try:
            error = future.exception()
            if isinstance(error, WorkerLostError):
                if self._count_death(job_id) < MAX_WORKER_DEATHS:
                    self._enqueue(job_id, exclusive=True)
                    return
                raise type(error)(f"it ended the worker {MAX_WORKER_DEATHS} times. The last time, {error}")
            self._complete(job_id, future.result())
            log.info("Job %s completed", job_id)
        except RequestCancelledError:
            if self._storage.select_one("SELECT id FROM jobs WHERE id = ?", job_id):  # only its folder was deleted
                self._fail(job_id, StorageError(CHUNKS_LOST))
            else:
                self._storage.remove_media(job_id)
        except ShuttingDownError:
            pass  # it stays queued for the next start, with its finished chunks
        except VisualGenError as failure:
            self._fail(job_id, failure)
        self.unfinished.pop(job_id, None)

    def _count_death(self, job_id: str) -> int:
        """Charge the worker's death to a job, and return how many it has caused since it last finished a chunk."""
        self._credit_chunks(job_id, self._count_chunks(job_id))
        # If it was one of two suspects before, it has now shown that the earlier death was its own.
        deaths = 2 if self.unfinished[job_id].interrupted else 1
        with self._storage.transaction() as connection:
            connection.execute("UPDATE jobs SET deaths = deaths + ? WHERE id = ?", (deaths, job_id))
            row = connection.execute("SELECT deaths FROM jobs WHERE id = ?", (job_id,)).fetchone()
        return row["deaths"] if row else 0

    def _complete(self, job_id: str, output: WorkerOutput) -> None:
        path = self._storage.write_result_file(job_id, 0, output)
        ending = {"status": "completed", "completed_at": time.time(), "error": None}
        is_recorded = False
        try:
            with self._storage.transaction(durable=True) as connection:
                exists = mark_finished(connection, job_id, ending)
                if exists:
                    insert_result(connection, job_id, 0, output.receipt, path)
                    insert_action(connection, job_id, output)
            is_recorded = exists
        finally:
            if not is_recorded:
                path.unlink(missing_ok=True)
        self._storage.remove_media(job_id)

    def _fail(self, job_id: str, error: VisualGenError) -> None:
        code = ERROR_CODES.get(type(error), "generation_failed")
        log.warning("Job %s failed with %s: %s", job_id, code, error)
        done = self._count_chunks(job_id)
        self._storage.remove_chunks(job_id)  # first, as they may be what has filled the disk
        with contextlib.suppress(StorageError):
            self._credit_chunks(job_id, done)
        self._unsaved_failures[job_id] = {
            "status": "failed",
            "completed_at": time.time(),
            "error": json.dumps({"code": code, "message": shorten(str(error))}),
        }
        self._save_failures()

    def _save_failures(self) -> None:
        """Write down the failures, for as long as the disk has room."""
        with contextlib.suppress(StorageError):
            for job_id, ending in self._unsaved_failures.copy().items():
                # Durable, since a job whose failure is lost runs again, and would miss its media.
                with self._storage.transaction(durable=True) as connection:
                    mark_finished(connection, job_id, ending)
                self._storage.remove_media(job_id)
                self._unsaved_failures.pop(job_id, None)


def mark_finished(connection: sqlite3.Connection, job_id: str, ending: dict[str, Any]) -> bool:
    """Set a job's `status`, `completed_at` and `error`. Return False if the job has been deleted."""
    cursor = connection.execute(
        "UPDATE jobs SET status = :status, completed_at = :completed_at, error = :error WHERE id = :id",
        ending | {"id": job_id},
    )
    return cursor.rowcount > 0


def insert_action(connection: sqlite3.Connection, job_id: str, output: WorkerOutput) -> None:
    """Add the actions of a job that has any to its summary."""
    if not output.action:
        return
    width = len(output.action[0])
    action = StoredActionOutput(
        data=output.action,
        shape=(len(output.action), width),
        dtype="float32",
        raw_action_dim=width,
        domain_id=output.receipt["request"]["actions"]["domain_id"],
    )
    connection.execute(
        "UPDATE jobs SET summary = json_set(summary, '$.action', json(?)) WHERE id = ?", (action.to_text(), job_id)
    )
