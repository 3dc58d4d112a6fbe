"""Removing what is no longer wanted: expired files and jobs, and what failed jobs leave."""

import logging
import time
from dataclasses import dataclass

from haloband.service import publishing
from haloband.service.logs import log
from haloband.service.state import StateFolder
from haloband.service.store import Job, Store


@dataclass(frozen=True)
class Keeper:
    """Every method blocks. The store forgets a thing before its bytes go."""

    state: StateFolder
    store: Store
    keep_seconds: float

    def recover(self) -> None:
        """Before any request is taken."""
        self.state.remove_all_but(self.store.ids())
        for job in self.store.littering():
            self.tidy(job)

    def tidy(self, job: Job) -> None:
        """After a job's end. What a failed job left beside its target lets the same job resume."""
        if job.staging and job.state != "failed":
            if job.state == "cancelled":
                self._abandon(job)
            self.store.update(job.id, {"staging": None})
        if job.state != "succeeded":
            self.state.remove(job.id)

    def remove_job(self, job_id: str) -> None:
        """A caller's own target is never touched."""
        if job := self.store.job(job_id):
            self._abandon(job)
        self.store.remove_job(job_id)
        self.state.remove(job_id)

    def _abandon(self, job: Job) -> None:
        try:
            if job.staging:
                publishing.abandon(job.staging)
        except Exception as error:
            log("staging folder left", logging.WARNING, job=job.id, cause=str(error))

    def remove_upload(self, file_id: str) -> bool:
        """False if an unfinished job needs it."""
        if removed := self.store.remove_upload(file_id):
            self.state.remove(file_id)
        return removed

    def expire(self) -> None:
        moment = time.time() - self.keep_seconds
        for job in self.store.finished_before(moment):
            self.remove_job(job.id)
            log("job expired", job=job.id)
        for file_id in self.store.remove_uploads_before(moment):
            self.state.remove(file_id)
            log("file expired", file=file_id)
