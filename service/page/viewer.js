// One job: its bands filling in, and then its image before and after.
import { events, post, request } from "./api.js";
import { $, element, isActive, pause, reporting, stateOf } from "./dom.js";

let watching = new AbortController();
let shownId = null;

$("split").oninput = () => $("stage").style.setProperty("--split", `${$("split").value}%`);
$("cancel").onclick = reporting(() => post(`jobs/${shownId}/cancel`));
$("download").onclick = reporting(async () => {
  const { url } = await post(`jobs/${shownId}/link`);
  element("a", { href: `.${url}`, download: "" }).click();
});

export function forget(id) {
  if (id !== shownId) return;
  watching.abort();
  for (const part of ["stage", "download", "cancel", "viewer-progress"]) $(part).hidden = true;
  $("viewer-state").textContent = "Deleted.";
}

export async function watch(job) {
  watching.abort();
  watching = new AbortController();
  const { signal } = watching;
  shownId = job.id;
  for (const part of ["before", "after-side", "comparing"]) $(part).hidden = true;
  $("stage").hidden = false;
  const before = load($("before"), job, "source", signal);
  before.then((loaded) => loaded && ($("before").hidden = false));

  // The stream breaks when the service restarts, and the job goes on.
  for (show(job); isActive(job) && !signal.aborted; ) {
    try {
      for await (job of events(`jobs/${job.id}/events`, signal)) show(job);
    } catch (error) {
      if (error.status === 404) forget(job.id);
    }
    if (isActive(job)) await pause(1);
  }
  if (job.state === "succeeded" && (await load($("after"), job, "result", signal))) {
    const both = await before;
    if (signal.aborted) return;
    $("split").value = both ? 50 : 0;
    $("split").oninput();
    $("comparing").hidden = !both;
    $("after-side").hidden = false;
  }
}

async function load(image, job, of, signal) {
  try {
    const blob = await (await request(`jobs/${job.id}/preview?of=${of}`, { signal })).blob();
    URL.revokeObjectURL(image.src);
    image.src = URL.createObjectURL(blob);
    await image.decode();
    $("stage").style.setProperty("--ratio", image.naturalWidth / image.naturalHeight);
    return !signal.aborted;
  } catch {
    return false;
  }
}

function show(job) {
  $("viewer-name").textContent = `${job.name}: ${job.steps.join(", ")}`;
  $("viewer-state").textContent = summary(job);
  $("viewer-state").className = job.error ? "error" : "hint";
  $("viewer-progress").hidden = $("cancel").hidden = !isActive(job);
  $("viewer-progress").value = job.progress;
  $("download").hidden = job.state !== "succeeded" || !job.result_name;
  $("bands").replaceChildren(...job.bands.map(band));
}

function band({ rows: [top, bottom], progress }) {
  const drawn = element("div", { className: "band" });
  drawn.style.top = `${100 * top}%`;
  drawn.style.height = `${100 * (bottom - top)}%`;
  drawn.style.setProperty("--done", `${100 * progress}%`);
  return drawn;
}

function summary(job) {
  if (!job.report) return job.error ? `failed: ${job.error}` : stateOf(job);
  const { shape, axes, dtype, format, seconds, bands, clipped } = job.report;
  return (
    `succeeded: ${shape.join(" × ")} ${axes} ${dtype} as ${format}, ` +
    `in ${seconds.toFixed(2)} s and ${bands} ${bands === 1 ? "band" : "bands"}` +
    (clipped ? `; ${clipped} samples were clipped` : "")
  );
}
