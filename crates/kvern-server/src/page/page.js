"use strict";
// Whatever the model or the server says reaches the document only as text, never as markup.

const byId = (id) => document.getElementById(id);
const [log, input, scroller] = ["log", "input", "scroller"].map(byId);

const SHORT_CHAT_TOKENS = 512;

let messages = [];
let apiKey = "";
/** The AbortController of the answer being written, if there is one. */
let running = null;

function showError(text) {
  byId("error").textContent = text;
  byId("error").hidden = !text;
}

/** Fetches a route, and throws the server's own words if it refuses. */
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
  if (response.status === 401) {
    byId("key-form").hidden = false;
    byId("key").focus();
    throw new Error(apiKey ? "The server refused that API key." : "This server needs an API key.");
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered with status ${response.status}.`);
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

const number = (value, maximumFractionDigits = 0) => value.toLocaleString("en", { maximumFractionDigits });

function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${number(bytes / 1024 ** power, 1)}\u00a0${["B", "KiB", "MiB", "GiB"][power]}`;
}

function showFigure(id, text, share) {
  byId(id).textContent = text;
  if (share === undefined) return;
  const bar = byId(`${id}-bar`);
  bar.style.width = `${100 * share || 0}%`;
  bar.parentElement.hidden = share > 1;
}

function showFigures({ timings, cache }) {
  if (timings) {
    showFigure("speed", `${number(timings.predicted_per_second ?? 0, 1)} tokens/s`);
    showFigure("prompt", `Prompt: ${number(timings.prompt_n)} new, ${number(timings.cache_n)} cached`);
  }
  if (cache) {
    const { bytes, f16_bytes, tokens, context } = cache;
    showFigure("context", `${number(tokens)} of ${number(context)} tokens`, tokens / context);
    showFigure("cache", `${size(bytes)} · ${size(f16_bytes)} in f16`, bytes / f16_bytes);
    // The kv types keep their newest page in f16, which costs more than a short chat saves.
    byId("cache-note").hidden = bytes <= f16_bytes || tokens > SHORT_CHAT_TOKENS;
  }
}

/** Sets fenced code apart from prose. Blocks are kept as the text grows, and with them a reader's selection. */
function showText(element, text) {
  text.split(/^ *```[^`\n]*(?:\n|$)/m).forEach((part, index) => {
    const block = element.children[index] ?? element.appendChild(document.createElement(index % 2 ? "pre" : "span"));
    const node = block.firstChild;
    if (node && part.startsWith(node.data)) node.appendData(part.slice(node.length));
    else block.textContent = part;
  });
}

function addTurn(role, label) {
  const turn = byId("turn").content.firstElementChild.cloneNode(true);
  turn.className = role;
  turn.setAttribute("aria-label", label);
  return log.appendChild(turn);
}

function addNote(turn, text) {
  Object.assign(turn.querySelector(".note"), { textContent: text, hidden: false });
}

/** Makes a change, and scrolls after it unless the reader has scrolled away. */
function following(change) {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

function setInput(text) {
  if (text !== undefined) input.value = text;
  input.style.height = "auto";
  input.style.height = `${input.scrollHeight}px`;
}

function setRunning(controller) {
  running = controller;
  if (document.activeElement.matches(".primary")) input.focus();
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
}

/** Streams the answer to a conversation into a message and its turn. */
async function stream(conversation, answer, turn, signal) {
  const system = byId("system").value;
  const opening = system.trim() ? [{ role: "system", content: system }] : [];
  const body = JSON.stringify({ messages: [...opening, ...conversation], stream: true });
  const reasoning = turn.querySelector(".reasoning");
  for await (const event of events(await request("v1/chat/completions", { method: "POST", body, signal }))) {
    if (signal.aborted) return;
    const { delta, finish_reason } = event.choices?.[0] ?? {};
    following(() => {
      if (delta?.reasoning_content) {
        answer.reasoning_content = (answer.reasoning_content ?? "") + delta.reasoning_content;
        reasoning.hidden = false;
        reasoning.lastElementChild.textContent = answer.reasoning_content;
      }
      if (delta?.content) {
        answer.content += delta.content;
        showText(turn.querySelector(".text"), answer.content);
      }
      if (finish_reason === "length") addNote(turn, "Cut short: the context or the token limit is used up.");
      showFigures(event);
    });
  }
}

async function send() {
  const text = input.value;
  if (running || !text.trim()) return;
  const [chat, controller] = [messages, new AbortController()];
  const [question, answer] = [{ role: "user", content: text }, { role: "assistant", content: "" }];
  const [asked, turn] = [addTurn("user", "You"), addTurn("assistant", "The model")];
  asked.querySelector(".text").textContent = text;
  turn.setAttribute("aria-busy", "true");
  setInput("");
  showError("");
  setRunning(controller);
  scroller.scrollTop = scroller.scrollHeight;

  let failure = null;
  await stream([...chat, question], answer, turn, controller.signal).catch((error) => (failure = error));
  turn.removeAttribute("aria-busy");
  setRunning(null);
  if (chat !== messages) return;

  const stopped = controller.signal.aborted;
  if (failure && !stopped) showError(failure.message);
  if (failure && !answer.content && !answer.reasoning_content) {
    // Nothing came, so the question goes back to its box, before anything typed since.
    asked.remove();
    turn.remove();
    setInput([text, input.value].filter(Boolean).join("\n"));
    return;
  }
  chat.push(question, answer);
  if (failure || stopped) following(() => addNote(turn, stopped ? "Stopped." : "Interrupted."));
}

function newChat() {
  running?.abort();
  messages = [];
  log.replaceChildren();
  showError("");
  showFigure("speed", "–");
  showFigure("prompt", "");
  showFigure("context", "–", 0);
  showFigure("cache", "–", 0);
  byId("cache-note").hidden = true;
  input.focus();
}

/** Names the model, and so learns early whether the server wants a key. */
async function connect() {
  try {
    const { data } = await (await request("v1/models")).json();
    byId("model").textContent = data[0].id;
    byId("key-form").hidden = true;
    showError("");
    if (apiKey) input.focus();
  } catch (error) {
    showError(error.message);
  }
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  apiKey = byId("key").value.trim();
  connect();
});
byId("stop").addEventListener("click", () => running?.abort());
byId("new-chat").addEventListener("click", newChat);
input.addEventListener("input", () => setInput());
input.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) running?.abort();
});
connect();
