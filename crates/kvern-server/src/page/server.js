// Requests to the server.

let apiKey = "";

/** Fetches a route. If the server refuses, the error has its words, its status and its type of error. */
async function request(route, options = {}) {
  const headers = new Headers(options.body ? { "Content-Type": "application/json" } : {});
  if (apiKey) {
    // A header's value is bytes, so a key that is not ASCII goes as its UTF-8.
    headers.set("Authorization", `Bearer ${String.fromCharCode(...new TextEncoder().encode(apiKey))}`);
  }
  const response = await fetch(route, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  const { status } = response;
  const { message, type } = (await response.json().catch(() => null))?.error ?? {};
  throw Object.assign(new Error(message ?? `The server answered with status ${status}.`), { status, type });
}

/** Yields each server-sent event's JSON. A stream that ends without [DONE] was cut short. */
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection was lost before the answer ended.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
