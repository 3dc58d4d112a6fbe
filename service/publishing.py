"""Publishing at a caller's own target exactly once, wherever a crash falls.

The store takes a receipt when the whole result lies in its staging folder. From then on the job
cannot be cancelled, and a later attempt completes the publication instead of computing again.
"""

import json
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from haloband.planner.errors import JobError
from haloband.workers.formats.faults import explained
from haloband.workers.formats.places import LocalPlace, Place, locate
from haloband.workers.formats.staging import Staging
from haloband.workers.report import Report
from haloband.workers.resume.claims import claimed
from haloband.workers.resume.key import stamp_of


def receipt(staging: Staging, report: Report) -> str:
    mark = stamp_of(staging.result, moved=True)
    fields = {"folder": str(staging.folder), "mark": mark, "report": report.model_dump(mode="json")}
    return json.dumps(fields)


def finish(receipt: str, target: str, overwrite: bool) -> Report | None:
    """The report of the result that `receipt` marks, now published; None if that is lost."""
    fields, place = json.loads(receipt), locate(target)
    # A bucket has no rename: what lies there is a copy, and may be part of this very result.
    in_bucket = not isinstance(place, LocalPlace)
    staging = Staging(place, locate(fields["folder"]), overwrite or in_bucket)

    def is_ours(found: Place) -> bool:
        return found.exists() and (in_bucket or stamp_of(found, moved=True) == fields["mark"])

    with explained(JobError, "write", place), _claim(staging.folder):
        if is_ours(staging.result):
            staging.publish()
        if not is_ours(place):
            return None
        staging.discard()
    return Report.model_validate(fields["report"])


def abandon(folder: str) -> None:
    """Removes the staging folder of a job that will not resume, unless another job now has it."""
    place = locate(folder)
    # Whoever may write beside the target could have put a link in the folder's place.
    if place.address == folder:
        with _claim(place):
            place.remove()


def _claim(folder: Place) -> AbstractContextManager[None]:
    is_local = isinstance(folder, LocalPlace) and folder.path.parent.exists()
    return claimed(Path(folder.address), folder) if is_local else nullcontext()
