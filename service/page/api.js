// The token lives in this tab alone, and travels only in a header.
export const setToken = (token) => sessionStorage.setItem("token", token);
export const hasToken = () => Boolean(sessionStorage.getItem("token"));
const bearer = () => `Bearer ${sessionStorage.getItem("token")}`;

const UNREACHABLE = "The service does not answer.";

function fault(status, problem) {
  if (status === 401) dispatchEvent(new Event("signed-out"));
  return Object.assign(new Error(problem?.detail ?? `The service answered ${status}.`), { status });
}

export async function request(path, options = {}) {
  const headers = { Authorization: bearer(), ...options.headers };
  const response = await fetch(`v1/${path}`, { ...options, headers }).catch(() => {
    throw new Error(UNREACHABLE);
  });
  if (!response.ok) throw fault(response.status, await response.json().catch(() => null));
  return response;
}

export const get = async (path) => (await request(path)).json();

export async function post(path, body) {
  const headers = { "Content-Type": "application/json" };
  return (await request(path, { method: "POST", headers, body: JSON.stringify(body) })).json();
}

// Unlike fetch, XMLHttpRequest tells how far an upload has come.
export function upload(file, onProgress = () => {}) {
  return new Promise((resolve, reject) => {
    const call = new XMLHttpRequest();
    call.open("POST", `v1/files?${new URLSearchParams({ name: file.name })}`);
    call.setRequestHeader("Authorization", bearer());
    call.responseType = "json";
    call.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    call.onerror = () => reject(new Error(UNREACHABLE));
    call.onload = () =>
      call.status === 201 ? resolve(call.response.id) : reject(fault(call.status, call.response));
    call.send(file);
  });
}

// EventSource cannot send the token.
export async function* events(path, signal) {
  const response = await request(path, { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data:")) yield JSON.parse(line.slice(5));
  }
}
