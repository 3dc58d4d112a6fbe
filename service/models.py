"""What the service answers with. The client reads the same models."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from haloband.workers.report import Report

State = Literal["queued", "running", "succeeded", "failed", "cancelled"]
REPORT_HEADER = "Haloband-Report"


class Problem(BaseModel):
    """An RFC 9457 problem document."""

    type: str = "about:blank"
    title: str = Field(examples=["Unprocessable Content"])
    status: int = Field(examples=[422])
    detail: str = Field(
        description="The cause and the remedy.", examples=["gaussian: sigma: Field required"]
    )


class StoredFile(BaseModel):
    id: str = Field(
        description="Names the file in a job.", examples=["file-5d41402abc4b2a76b9719d911017c592"]
    )
    name: str = Field(examples=["scene.tif"])
    size: int = Field(description="In bytes.")


class BandProgress(BaseModel):
    rows: tuple[float, float] = Field(description="Its first and last edge, from 0 to 1.")
    progress: float = Field(ge=0, le=1)


class JobStatus(BaseModel):
    id: str = Field(examples=["job-7d793037a0760186574b0282f2f435e7"])
    state: State
    progress: float = Field(ge=0, le=1)
    bands: list[BandProgress] = Field(description="While it runs, in events and for a single job.")
    name: str = Field(description="Of the source.", examples=["scene.tif"])
    steps: list[str] = Field(examples=[["gaussian", "sobel"]])
    format: str = Field(description="Of the result.", examples=["tiff"])
    result_name: str | None = Field(
        description="A file name for the stored result; null if the job has its own target."
    )
    created: datetime
    started: datetime | None
    finished: datetime | None
    attempts: int = Field(description="Times it was started: more than one after a restart.")
    report: Report | None = Field(description="Once it has succeeded.")
    error: str | None = Field(description="The cause, once it has failed.")

    @property
    def done(self) -> bool:
        return self.state not in ("queued", "running")


class JobPage(BaseModel):
    jobs: list[JobStatus] = Field(description="Newest first.")
    next: int | None = Field(description="The `cursor` of the next page; null on the last.")


class Link(BaseModel):
    url: str = Field(description="A path that gives this one result without the token.")
    seconds: int = Field(description="For how long.")
