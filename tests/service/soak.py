"""Many clients at once, while the service is killed. `make soak` runs it at full size."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import haloband as hb
from tests.service.running import Served, until

MIB = 1 << 20


def run(service, jobs, clients, kills):
    """Returns samples of memory, and how many jobs were interrupted while they ran."""
    (folder := service.root / "soak").mkdir()
    with service.client() as client:
        before = {job.id for job in client.jobs()}

    def one(number):
        rng = np.random.default_rng(number)
        image = rng.random(rng.integers(64, 700, 2), "float32")
        steps = [f"gaussian:sigma={rng.integers(1, 5)}", "sobel"][: 1 + number % 2]
        source, target = service.folder / f"{number}.npy", folder / f"{number}.npy"
        np.save(source, image)
        # A third of the jobs write their own targets, where a second run would be refused.
        where = f"server:soak/{target.name}" if number % 3 == 0 else target
        with service.client() as client:
            client.run(source, where, steps, bands=1 + number % 4)
        np.testing.assert_array_equal(np.load(target), hb.Pipeline(steps)(image))
        source.unlink()

    memory = []
    with ThreadPoolExecutor(clients) as pool:
        work = [pool.submit(one, number) for number in range(jobs)]
        for life in range(1, kills + 2):
            for share in (0.5, 1):
                due = (life - 1 + share) * jobs / (kills + 1)
                until(lambda due=due: sum(each.done() for each in work) >= due)
                sizes = [process.memory_info().rss for process in service.family()]
                memory.append((round(due), sizes[0] / MIB, sum(sizes) / MIB))
            if life <= kills:
                service.process.kill()
                service.process.wait()
                service.start(ready=False)
        for each in work:
            each.result()

    with service.client() as client:
        made = [job for job in client.jobs() if job.id not in before]
    assert sorted(job.name for job in made) == sorted(f"{number}.npy" for number in range(jobs))
    assert {job.state for job in made} == {"succeeded"}
    successes = Counter(event["job"] for event in service.events("job succeeded"))
    assert max(successes[job.id] for job in made) == 1
    assert len([*folder.iterdir()]) == jobs
    return memory, sum(job.attempts > 1 for job in made)


def test_500_jobs_from_32_clients_with_three_kills(tmp_path):
    with Served(tmp_path) as service:
        memory, interrupted = run(service, jobs=500, clients=32, kills=3)
        recovered = len(service.events("job recovered"))
        print(f"\n{recovered} jobs were recovered, {interrupted} of them while running")
    for count, own, whole in memory:
        print(f"after {count:4} jobs: service {own:4.0f} MiB, with Ray {whole:5.0f} MiB")
    (_, own, whole), (_, last_own, last_whole) = memory[0], memory[-1]
    assert last_own < 1.1 * own
    assert last_whole < 1.1 * whole
