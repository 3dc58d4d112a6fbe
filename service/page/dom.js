export const $ = (id) => document.getElementById(id);

// Children are nodes or plain text. Nothing on the page is ever parsed as HTML.
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// An event handler whose failure is shown.
export function reporting(handler) {
  return async (event) => {
    $("error").textContent = "";
    try {
      await handler(event);
    } catch (error) {
      $("error").textContent = error.message;
    }
  };
}

export const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, 1000 * seconds));
export const isActive = (job) => job.state === "queued" || job.state === "running";
export const stateOf = (job) =>
  job.state === "running" ? `running, ${Math.floor(100 * job.progress)}%` : job.state;
