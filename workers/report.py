"""What a finished job says about itself."""

from pydantic import BaseModel, ConfigDict, Field


class Report(BaseModel):
    """Every figure is counted; none is estimated."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    shape: tuple[int, ...] = Field(description="Of the result.")
    axes: str = Field(description="Of the result.")
    dtype: str = Field(description="Of the result.")
    nodata: int | float | None = Field(
        None, description="What marks missing samples in an integer result."
    )
    image: str = Field("", description="Which of the source's images was read.")
    format: str = Field("", description="Of the target.")
    seconds: float = Field(description="From the start of the job to its published result.")
    bands: int
    workers: int
    halo_bytes: int = Field(description="Fetched from other Ray actors.")
    halo_bytes_rebuilt: int = Field(description="Rebuilt because their actor did not answer.")
    peak_memory: int = Field(description="Bytes that a worker held above its idle size.")
    rows_resumed: int = Field(description="Result rows kept from an interrupted run.")
    retries: int = Field(description="Strips that were run again.")
    clipped: int = Field(description="Samples that did not fit an integer result.")
    vector_unit: str = Field(description="The instructions that the leaves were built for.")
    device: str = Field("cpu", description="Where the leaves ran.")
