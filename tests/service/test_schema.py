"""The service against its own OpenAPI description."""

import os
import subprocess
import sys

import jsonschema

from haloband.planner.steps import STEPS
from tests.service.running import TOKEN, npy
from tests.workers.formats.helpers import noise

# No schema can say that a file exists or that a kernel fits an image, so a request that matches it
# may still be refused. Half of the generated ids are real, so that successes are checked too.
CONFIG = """
[checks.positive_data_acceptance]
expected-statuses = ["2xx", "404", "409", "422"]

[dictionaries]
jobs = {{ values = ["{job}"] }}
files = {{ values = ["{file}", "fuzzed.npy"] }}

[parameters]
"body.source" = {{ dictionary = "files", probability = 0.8 }}

[[operations]]
include-path-regex = "^/v1/jobs/.*/"
parameters = {{ "path.id" = {{ dictionary = "jobs", probability = 0.5 }} }}
"""


def fuzz(service, folder, examples, phases):
    image = noise((40, 30))
    (service.root / "fuzzed.npy").write_bytes(npy(image))
    service.wait(job := service.submit(file := service.upload(image)))
    (folder / "schemathesis.toml").write_text(CONFIG.format(job=job, file=file))
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{service.url}/openapi.json"]
    command += ["--header", f"Authorization: Bearer {TOKEN}", "--checks=all", "--seed=1"]
    command += [f"--max-examples={examples}", f"--phases={phases}", "--suppress-health-check=all"]
    done = subprocess.run([*command, "--no-color"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_schemathesis_finds_no_fault(service, tmp_path):
    """`make soak` sets the variable, which adds every boundary, and sequences of calls."""
    thorough = os.environ.get("HALOBAND_TEST_LARGE")
    effort = (100, "examples,coverage,fuzzing,stateful") if thorough else (10, "examples,fuzzing")
    print(summary := fuzz(service, tmp_path, *effort))
    assert "passed" in summary


def test_every_step_is_described_and_the_examples_conform(service):
    document = service.http.get("/openapi.json").json()
    assert {f"{op}Step" for op in STEPS} <= document["components"]["schemas"].keys()
    assert "HTTPValidationError" not in document["components"]["schemas"]
    content = document["paths"]["/v1/jobs"]["post"]["requestBody"]["content"]["application/json"]
    for example in content["examples"].values():
        jsonschema.validate(
            example["value"], content["schema"] | {"components": document["components"]}
        )
