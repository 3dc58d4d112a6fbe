import { get, hasToken, post, setToken, upload } from "./api.js";
import { $, reporting } from "./dom.js";
import { refresh } from "./jobs.js";
import { addModel, chosenSteps, loadSteps } from "./steps.js";
import { watch } from "./viewer.js";

const main = document.querySelector("main");
let image = null;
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

function choose(file) {
  if (/\.onnx$/i.test(file.name)) return addModel(file);
  image = file;
  uploaded = null;
  $("image-name").textContent = file.name;
  $("image-note").textContent = `${file.size.toLocaleString()} bytes`;
}

// The image is sent once, however many jobs run on it.
async function source() {
  if (!image) throw new Error("Choose an image first.");
  if (uploaded?.file !== image) {
    const file = image;
    $("image-progress").hidden = false;
    uploaded = { file, id: await upload(file, (done) => ($("image-progress").value = done)) };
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
$("image").onchange = reporting(({ target }) => [...target.files].forEach(choose));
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
    [...event.dataTransfer.files].forEach(choose);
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
