// The conversation, and the controls around it.

const byId = (id) => document.getElementById(id);
const [log, input, scroller] = ["log", "input", "scroller"].map(byId);
const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

let chat = emptyChat();
/** The turn that is being answered, if there is one: its `stop()`, and its `keep(note)`, which stores it. */
let running = null;
/** Whether the view keeps to the end of the conversation. */
let isFollowing = true;

function showError(text, { offersNewChat = false } = {}) {
  byId("error").textContent = text;
  byId("error").hidden = !text;
  byId("start-over").hidden = !offersNewChat;
}

function showFailure(error) {
  if (error.status === 401) {
    showError(apiKey ? "The server refused that API key." : "This server needs an API key.");
    byId("key-form").hidden = false;
    byId("key").focus();
  } else if (error.type === "exceed_context_size_error" && chat.messages.length) {
    showError("This chat has no room left for that message in the model's context.", { offersNewChat: true });
  } else {
    showError(error.message);
  }
}

function withStorage(action) {
  try {
    return action();
  } catch (error) {
    showError(
      error.name === "QuotaExceededError"
        ? "The browser's storage is full, so this chat will not outlast a reload. Delete some chats."
        : `This browser cannot keep chats: ${error.message}`,
    );
  }
}

function addTurn(message) {
  const turn = fromTemplate("turn");
  turn.className = message.role;
  turn.setAttribute("aria-label", message.role === "user" ? "You" : "The model");
  turn.querySelector(".copy").addEventListener("click", ({ target }) => copy(target, message.content));
  return log.appendChild(turn);
}

function showTurn(turn, { role, content, reasoning_content }, note = "") {
  if (role === "user") turn.querySelector(".text").textContent = content;
  else showMarkdown(turn.querySelector(".text"), content);
  turn.querySelector(".reasoning").hidden = !reasoning_content;
  turn.querySelector(".reasoning div").textContent = reasoning_content ?? "";
  Object.assign(turn.querySelector(".note"), { textContent: note, hidden: !note });
  turn.querySelector(":scope > .copy").hidden = role === "user" || !content || turn.hasAttribute("aria-busy");
}

function setInput(text) {
  if (text !== undefined) input.value = text;
  input.style.height = "auto";
  input.style.height = `${input.scrollHeight}px`;
}

function setRunning(turn) {
  running = turn;
  if (document.activeElement.matches(".primary")) input.focus();
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
}

/** Streams a reply into `answer`, calling `onChange` as it grows. Returns whether it was cut short. */
async function stream(messages, answer, signal, onChange) {
  const body = JSON.stringify({ messages, stream: true, timings_per_token: true });
  let isCutShort = false;
  for await (const event of events(await request("v1/chat/completions", { method: "POST", body, signal }))) {
    if (signal.aborted) break;
    const { delta, finish_reason } = event.choices?.[0] ?? {};
    for (const part of ["reasoning_content", "content"].filter((part) => delta?.[part])) {
      answer[part] = (answer[part] ?? "") + delta[part];
    }
    isCutShort ||= finish_reason === "length";
    // The server may have been started again, with another model.
    if (event.model) byId("model").textContent = event.model;
    showFigures(event);
    onChange();
  }
  return isCutShort;
}

async function send() {
  const text = input.value;
  if (running || !text.trim()) return;
  const [own, controller] = [chat, new AbortController()];
  const [question, answer] = [{ role: "user", content: text }, { role: "assistant", content: "" }];
  const [asked, turn] = [addTurn(question), addTurn(answer)];
  const hasAnswer = () => Boolean(answer.content || answer.reasoning_content);
  const keep = (note) => {
    const messages = [...own.messages, question, answer];
    const kept = { ...own, messages, notes: { ...own.notes, [messages.length - 1]: note } };
    withStorage(() => storeChat(kept));
    return kept;
  };
  showTurn(asked, question);
  turn.setAttribute("aria-busy", "true");
  setInput("");
  showError("");
  clearFigures();
  setRunning({ stop: () => controller.abort(), keep });
  isFollowing = true;

  own.system = byId("system").value;
  const opening = own.system.trim() ? [{ role: "system", content: own.system }] : [];
  // However fast the tokens come, the answer is drawn once in a frame.
  let frame = 0;
  const draw = () => {
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(() => showTurn(turn, answer));
  };
  let [failure, note] = [null, ""];
  try {
    const isCutShort = await stream([...opening, ...own.messages, question], answer, controller.signal, draw);
    if (isCutShort) note = "Cut short: the context or the token limit is used up.";
  } catch (error) {
    [failure, note] = [error, "Interrupted."];
  }
  cancelAnimationFrame(frame);
  if (own !== chat) return;
  turn.removeAttribute("aria-busy");
  setRunning(null);

  if (controller.signal.aborted) note = "Stopped.";
  else if (failure) showFailure(failure);
  if (failure && !hasAnswer()) {
    // Nothing came, so the question goes back to its box, before anything typed since.
    asked.remove();
    turn.remove();
    setInput([text, input.value].filter(Boolean).join("\n"));
    return;
  }
  chat = keep(note);
  showTurn(turn, answer, note);
}

/** An answer that is under way is stored as far as it has come. */
function leaveAnswer() {
  running?.keep("Stopped.");
  running?.stop();
}

/** The address names the chat, so a reload comes back to it. */
function openChat(next) {
  leaveAnswer();
  setRunning(null);
  chat = next;
  history.replaceState(null, "", `#${chat.id}`);
  byId("system").value = chat.system;
  log.replaceChildren();
  chat.messages.forEach((message, index) => showTurn(addTurn(message), message, chat.notes[index]));
  showError("");
  clearFigures();
  isFollowing = true;
}

function newChat() {
  openChat(emptyChat(byId("system").value));
  input.focus();
}

function listChats() {
  const entry = (stored) => {
    const item = fromTemplate("chat-entry");
    const [title, remove] = item.children;
    title.textContent = stored.messages[0].content.trim().slice(0, 100);
    title.setAttribute("aria-current", stored.id === chat.id);
    title.addEventListener("click", () => {
      if (stored.id !== chat.id) openChat(stored);
      byId("chats").close();
    });
    remove.addEventListener("click", (event) => {
      // The next chat moves up under the pointer.
      if (isRepeatedClick(event)) return;
      if (stored.id === chat.id) newChat();
      deleteChat(stored.id);
      item.remove();
    });
    return item;
  };
  byId("chat-list").replaceChildren(...(withStorage(storedChats) ?? []).map(entry));
  byId("chats").showModal();
}

/** Names the model, and so learns early whether the server wants a key. */
async function connect() {
  try {
    const { data } = await (await request("v1/models")).json();
    byId("model").textContent = data[0].id;
    byId("key-form").hidden = true;
    if (apiKey) input.focus();
  } catch (error) {
    showFailure(error);
  }
}

/** Send and Stop take each other's place, so the second click of a double click would undo the first. */
function isRepeatedClick(event) {
  return event.detail > 1;
}

byId("composer").addEventListener("submit", (event) => event.preventDefault());
byId("send").addEventListener("click", (event) => isRepeatedClick(event) || send());
byId("stop").addEventListener("click", (event) => isRepeatedClick(event) || running?.stop());
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  apiKey = byId("key").value.trim();
  byId("key").value = "";
  showError("");
  connect();
});
byId("new-chat").addEventListener("click", newChat);
byId("start-over").addEventListener("click", () => {
  newChat();
  send();
});
byId("show-chats").addEventListener("click", listChats);
log.addEventListener("click", ({ target }) => {
  if (target.matches(".code > .copy")) copy(target, target.nextElementSibling.textContent);
});
addEventListener("pagehide", leaveAnswer);

input.addEventListener("input", () => setInput());
input.addEventListener("keydown", (event) => {
  // A phone's keyboard has no Shift+Enter.
  const isNewLine = event.shiftKey || matchMedia("(pointer: coarse)").matches;
  if (event.key !== "Enter" || isNewLine || event.isComposing) return;
  event.preventDefault();
  send();
});
document.addEventListener("keydown", (event) => {
  if (byId("chats").open || event.isComposing) return;
  if (event.key === "Escape") running?.stop();
  const direction = { PageUp: -1, PageDown: 1 }[event.key];
  const scrollsItself = event.target.matches("textarea") && event.target.scrollHeight > event.target.clientHeight;
  if (direction && !scrollsItself) {
    event.preventDefault();
    if (direction < 0 && scroller.scrollTop > 0) isFollowing = false;
    scroller.scrollBy(0, direction * 0.9 * scroller.clientHeight);
  }
});

// Only scrolling up stops the following. The text's growth and the area's shrinking do not.
let lastScrollTop = 0;
scroller.addEventListener("scroll", () => {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  if (scrollHeight - scrollTop - clientHeight < 8) isFollowing = true;
  else if (scrollTop < lastScrollTop) isFollowing = false;
  lastScrollTop = scrollTop;
});
const follower = new ResizeObserver(() => {
  if (isFollowing) scroller.scrollTop = scroller.scrollHeight;
  lastScrollTop = scroller.scrollTop;
});
follower.observe(scroller);
follower.observe(log);

const addressed = location.hash.slice(1);
openChat(chat);
const resumed = withStorage(storedChats)?.find(({ id }) => id === addressed);
if (resumed) openChat(resumed);
connect();
