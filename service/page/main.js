import { get, hasToken, post, request, setToken, upload } from "./api.js";
import { $, reporting } from "./dom.js";
import { refresh } from "./jobs.js";
import { addModel, chosenSteps, loadSteps } from "./steps.js";
import { watch } from "./viewer.js";

const main = document.querySelector("main");
const SIDES = {
  "aux.xml": /\.aux\.xml$/i,
  msk: /\.msk$/i,
  wld: /\.(wld|tfw|tiff?w|pgw|pngw|jgw|jpe?gw)$/i,
  prj: /\.prj$/i,
  rpb: /(\.rpb|_rpc\.txt)$/i,
};
let image = null;
let sides = new Map();
let uploaded = null;

function showSignIn(wanted) {
  $("sign-in").hidden = !wanted;
  main.hidden = wanted;
}

async function signIn() {
  try {
    await get("limits");
    showSignIn(false);
    await refresh();
  } catch (error) {
    $("token-error").textContent = error.status === 401 ? "That token is wrong." : error.message;
    showSignIn(true);
  }
}

const sideOf = (file) => Object.keys(SIDES).find((side) => SIDES[side].test(file.name));

// Side files belong to the image that comes with them, or else to the last one.
function choose([...files]) {
  for (const file of files.filter((file) => !sideOf(file))) {
    if (/\.onnx$/i.test(file.name)) addModel(file);
    else if (!/\.ovr$/i.test(file.name)) [image, sides, uploaded] = [file, new Map(), null];
  }
  for (const file of files.filter(sideOf)) {
    if (!image) throw new Error(`Choose the image that ${file.name} belongs to.`);
    sides.set(sideOf(file), file);
    uploaded = null;
  }
  if (!image) return;
  const names = [...sides.values()].map(({ name }) => name);
  $("image-name").textContent = image.name;
  $("image-note").textContent = [`${image.size.toLocaleString()} bytes`, ...names].join(", ");
}

// The image is sent once, however many jobs run on it.
async function source() {
  if (!image) throw new Error("Choose an image first.");
  if (uploaded?.file !== image) {
    const [file, beside] = [image, [...sides]];
    $("image-progress").hidden = false;
    const id = await upload(file, (done) => ($("image-progress").value = done));
    for (const [side, body] of beside) await request(`files/${id}/${side}`, { method: "PUT", body });
    uploaded = { file, id };
  }
  return uploaded.id;
}

async function run(event) {
  event.preventDefault();
  $("run").disabled = true;
  try {
    const options = Object.fromEntries([...new FormData($("job"))].filter(([, value]) => value));
    watch(await post("jobs", { source: await source(), steps: await chosenSteps(), options }));
    await refresh();
  } catch (error) {
    // An upload expires, and the refusal then names it.
    if (uploaded && error.message.includes(uploaded.id)) uploaded = null;
    throw error;
  } finally {
    $("run").disabled = false;
    $("image-progress").hidden = true;
  }
}

$("job").onsubmit = reporting(run);
$("image").onchange = reporting(({ target }) => choose(target.files));
$("sign-in").onsubmit = (event) => {
  event.preventDefault();
  setToken($("token").value.trim());
  signIn();
};
addEventListener("signed-out", () => showSignIn(true));
addEventListener("dragover", (event) => {
  event.preventDefault();
  main.classList.add("dragging");
});
addEventListener("dragleave", () => main.classList.remove("dragging"));
addEventListener(
  "drop",
  reporting((event) => {
    event.preventDefault();
    main.classList.remove("dragging");
    choose(event.dataTransfer.files);
  }),
);

// The terminal's link holds the token in its fragment, which a browser sends to no one.
const given = new URLSearchParams(location.hash.slice(1)).get("token");
if (given) {
  setToken(given);
  history.replaceState(null, "", location.pathname);
}
await loadSteps();
hasToken() ? await signIn() : showSignIn(true);
setInterval(() => !main.hidden && !document.hidden && refresh(), 1000);
