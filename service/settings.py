"""How a service is set up, and the limits that it holds requests to."""

from pathlib import Path
from typing import Annotated, Any, Self

import platformdirs
from pydantic import (
    AfterValidator,
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from haloband.planner.errors import RefusedError, refusal

Size = Annotated[ByteSize, Field(gt=0)]
Folder = Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())]


class Limits(BaseModel):
    """What one request may ask for. Sizes are in bytes."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    upload: Size = Field(ByteSize(256 << 30), description="One uploaded file.")
    body: Size = Field(ByteSize(8 << 20), description="The JSON of a job.")
    nesting: PositiveInt = Field(12, description="Levels of lists and objects in that JSON.")
    text: PositiveInt = Field(4096, description="Characters in one string of a job.")
    steps: PositiveInt = Field(256, description="Steps in a job.")
    weights: PositiveInt = Field(1 << 24, description="Weights in all kernels of a job.")
    step_files: Size = Field(ByteSize(1 << 30), description="All kernel and model files of a job.")
    decoded: Size = Field(ByteSize(1 << 40), description="The pixels of a source or a result.")
    work: PositiveFloat = Field(360_000, description="Predicted core-seconds of a job.")
    memory: Size = Field(ByteSize(4 << 30), description="Predicted memory of one worker.")
    device_memory: Size = Field(ByteSize(16 << 30), description="Predicted memory on one GPU.")
    bands: PositiveInt = Field(4096, description="Bands of a job.")
    queue: PositiveInt = Field(1000, description="Jobs that are queued or running.")
    run_upload: Size = Field(ByteSize(64 << 20), description="The body of /v1/run.")
    run_decoded: Size = Field(ByteSize(256 << 20), description="As decoded, for /v1/run.")
    run_work: PositiveFloat = Field(20, description="As work, for /v1/run.")

    def check(self, name: str, amount: float, subject: str) -> None:
        """Refuses an `amount` above the limit called `name`."""
        limit = getattr(self, name)
        if amount > limit:
            asked, most = (
                ByteSize(n).human_readable() if isinstance(limit, ByteSize) else f"{n:.10g}"
                for n in (round(amount, 3), limit)
            )
            remedy = "submit it as a job" if name.startswith("run_") else "ask for less"
            raise LimitError(f"{subject}: {asked} is over the {name} limit of {most}; {remedy}")


class LimitError(RefusedError):
    """The request is larger than this service allows."""


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    host: str = Field("127.0.0.1", min_length=1)
    port: int = Field(8000, ge=0, le=65535)
    state_dir: Folder = Field(
        default_factory=lambda: platformdirs.user_state_path("haloband"), validate_default=True
    )
    data_root: Folder | None = None
    cluster: str = Field("local", min_length=1)
    allow_urls: tuple[str, ...] = ()
    allow_hosts: tuple[str, ...] = ()
    keep_hours: PositiveFloat = Field(24, allow_inf_nan=False)
    limits: Limits = Limits()

    @model_validator(mode="after")
    def _safe(self) -> Self:
        root, state = self.data_root, self.state_dir
        if root and not root.is_dir():
            raise ValueError(f"the data root {str(root)!r} is not a folder")
        if root and (state.is_relative_to(root) or root.is_relative_to(state)):
            raise ValueError(
                f"the data root {str(root)!r} and the state folder {str(state)!r} overlap: "
                "set --state-dir to a folder elsewhere"
            )
        for prefix in self.allow_urls:
            if not prefix.startswith("s3://") or not prefix.removeprefix("s3://").strip("/"):
                raise ValueError(
                    f"cannot allow {prefix!r}: write s3://bucket or s3://bucket/folder"
                )
        return self

    @property
    def keep_seconds(self) -> float:
        return self.keep_hours * 3600


def parse_settings(values: dict[str, Any]) -> Settings:
    """Settings from keywords; those that are None keep their defaults."""
    given = {name: value for name, value in values.items() if value is not None}
    if unknown := set(given.get("limits", ())) - set(Limits.model_fields):
        known = ", ".join(Limits.model_fields)
        raise RefusedError(f"unknown limit {unknown.pop()!r}: use one of {known}")
    try:
        return Settings.model_validate(given)
    except ValidationError as error:
        raise refusal("serve", error) from None
