// The list of steps. Its forms come from the service's own OpenAPI description.
import { upload } from "./api.js";
import { $, element, reporting } from "./dom.js";

const STARTING_VALUES = { sigma: "2", size: "5", radius: "3" };
const schemas = new Map();
const readers = new WeakMap();

export async function loadSteps() {
  const { components } = await (await fetch("openapi.json")).json();
  for (const schema of Object.values(components.schemas)) {
    if (schema.properties?.op?.const) schemas.set(schema.properties.op.const, schema);
  }
  const choices = [...schemas].map(([op, { description }]) =>
    element("option", { title: description }, op),
  );
  $("add-step").replaceChildren(element("option", { value: "" }, "Add a step…"), ...choices);
  $("add-step").onchange = ({ target }) => {
    addStep(target.value);
    target.value = "";
  };
  $("add-model").hidden = !schemas.has("onnx");
  $("model").onchange = reporting(({ target }) => {
    addModel(target.files[0]);
    target.value = "";
  });
  addStep("gaussian");
}

export function addModel(file) {
  if (!schemas.has("onnx")) throw new Error("This service has no onnx step.");
  addStep("onnx", { model: file });
}

export const chosenSteps = () =>
  Promise.all([...$("steps").children].map((item) => readers.get(item)()));

function addStep(op, files = {}) {
  const { properties, required, description } = schemas.get(op);
  const names = Object.keys(properties).filter((name) => name !== "op");
  const fields = new Map(names.map((name) => [name, field(name, properties[name], files[name])]));
  const needed = names.filter((name) => required.includes(name));
  const shown = needed.length || names.length > 2 ? needed : names;
  const others = names.filter((name) => !shown.includes(name));
  const grid = (some) =>
    element("div", { className: "fields" }, ...some.map((name) => fields.get(name).label));

  const button = (text, ariaLabel, onclick) =>
    element("button", { type: "button", className: "plain", ariaLabel, onclick }, text);
  const item = element(
    "li",
    {},
    element(
      "div",
      { className: "row" },
      element("strong", {}, op),
      button("up", `Move ${op} up`, () => item.previousElementSibling?.before(item)),
      button("remove", `Remove ${op}`, () => item.remove()),
    ),
    element("p", { className: "hint" }, description.split("\n")[0].replaceAll("`", "")),
    grid(shown),
    others.length ? element("details", {}, element("summary", {}, "More"), grid(others)) : "",
  );
  readers.set(item, async () => {
    const step = { op };
    for (const [name, { read }] of fields) step[name] = await read();
    return step;
  });
  $("steps").append(item);
}

// A label with its input, and a function that gives the value: undefined for the default.
function field(name, schema, file) {
  const choices = schema.enum ?? (schema.anyOf?.[1]?.type === "null" && schema.anyOf[0].enum);
  const label = element("label", {}, name);
  if (schema.type === "boolean") {
    const box = label.appendChild(element("input", { type: "checkbox", checked: schema.default }));
    return { label, read: () => box.checked };
  }
  if (choices) {
    const options = [...(schema.default ? [] : [""]), ...choices].map((choice) => new Option(choice));
    const select = label.appendChild(element("select", {}, ...options));
    select.value = schema.default ?? "";
    return { label, read: () => select.value || undefined };
  }
  const input = label.appendChild(element("input", { value: STARTING_VALUES[name] ?? "" }));
  if (schema.default != null) input.placeholder = JSON.stringify(schema.default);
  const isText = [schema, ...(schema.anyOf ?? [])].every((s) => /string|null/.test(s.type ?? "null"));
  const read = () => (isText && !schema["x-file"] ? input.value || undefined : parsed(input.value));
  return schema["x-file"] ? withFile(label, input, read, file) : { label, read };
}

// Numbers can be typed, or come from a file, which is uploaded for each run.
function withFile(label, input, read, file) {
  const picker = element("input", { type: "file", ariaLabel: `${label.textContent} file` });
  const choose = (chosen) => {
    file = chosen;
    input.value = file?.name ?? "";
  };
  label.className = "wide";
  label.append(picker);
  input.placeholder = "choose a file, or type numbers as [[1, 2, 1]]";
  input.oninput = () => (file = undefined);
  picker.onchange = () => choose(picker.files[0]);
  choose(file);
  return { label, read: () => (file ? upload(file) : read()) };
}

function parsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return text.trim() || undefined;
  }
}
