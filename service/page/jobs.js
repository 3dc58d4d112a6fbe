// The table of jobs.
import { get, post, request } from "./api.js";
import { $, element, isActive, reporting, stateOf } from "./dom.js";
import { forget, watch } from "./viewer.js";

const PAGE = 20;
const cursors = [];
let rows = new Map();
let next = null;
let latest = 0;

$("older").onclick = () => refresh(cursors.push(next));
$("newer").onclick = () => refresh(cursors.pop());

export async function refresh() {
  const turn = ++latest;
  const cursor = cursors.length ? `&cursor=${cursors.at(-1)}` : "";
  try {
    const page = await get(`jobs?limit=${PAGE}${cursor}`);
    if (turn === latest) draw(page);
  } catch (error) {
    $("jobs-note").textContent = error.message;
  }
}

// Rows outlive a refresh, so that a click or the keyboard's focus is never lost to one.
function draw(page) {
  next = page.next;
  const before = [...rows.keys()].join();
  rows = new Map(page.jobs.map((job) => [job.id, rows.get(job.id) ?? makeRow(job)]));
  for (const job of page.jobs) rows.get(job.id).update(job);
  if ([...rows.keys()].join() !== before) {
    $("jobs").replaceChildren(...[...rows.values()].map(({ row }) => row));
  }
  $("jobs").parentElement.hidden = !rows.size;
  $("jobs-note").textContent = rows.size ? "" : "None yet.";
  $("older").hidden = next === null;
  $("newer").hidden = !cursors.length;
}

function makeRow(job) {
  const button = (text, action) => element("button", { onclick: reporting(action) }, text);
  const open = button(job.name, () => {
    watch(job);
    $("viewer").scrollIntoView({ block: "nearest" });
  });
  open.className = "plain";
  const cancel = button("Cancel", () => post(`jobs/${job.id}/cancel`).finally(refresh));
  const remove = button("Delete", async () => {
    await request(`jobs/${job.id}`, { method: "DELETE" });
    forget(job.id);
    await refresh();
  });
  const state = element("td");
  const row = element(
    "tr",
    {},
    element("td", {}, open),
    element("td", {}, job.steps.join(", ")),
    state,
    element("td", {}, new Date(job.created).toLocaleString()),
    element("td", {}, cancel, remove),
  );
  function update(now) {
    job = now;
    Object.assign(state, { textContent: stateOf(job), className: job.state });
    cancel.hidden = !isActive(job);
    remove.hidden = isActive(job);
  }
  return { row, update };
}
