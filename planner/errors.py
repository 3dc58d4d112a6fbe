"""Every error that haloband raises on purpose.

HalobandError
├── RefusedError      the request cannot run as given; nothing was changed
└── JobError          the job started and did not finish; nothing was published
    ├── CancelledError
    └── ClusterError
"""

from pydantic import ValidationError


class HalobandError(Exception):
    """The message is one line that names the cause and the remedy."""


class RefusedError(HalobandError, ValueError):
    """The request cannot run as given."""


class JobError(HalobandError):
    """The job started and did not finish."""


class CancelledError(JobError):
    """The job was stopped on request."""


class ClusterError(JobError):
    """The cluster failed, not the job. Running the job again resumes it."""


def refusal(subject: str, error: ValidationError) -> RefusedError:
    """The first fault that pydantic found in `subject`, as one line."""
    fault = error.errors(include_url=False)[0]
    name = f"{fault['loc'][0]}: " if fault["loc"] else ""
    return RefusedError(f"{subject}: {name}{fault['msg'].removeprefix('Value error, ')}")
