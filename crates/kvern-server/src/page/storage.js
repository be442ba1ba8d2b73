// Chats in the browser's storage. Each has a key of its own, so that two tabs do not undo each other.

const KEY_PREFIX = "kvern.chat.";

/** `notes` says, by a message's index, why that answer is not whole. */
function emptyChat(system = "") {
  return { id: crypto.getRandomValues(new Uint32Array(2)).join("-"), time: 0, system, messages: [], notes: {} };
}

/** The latest first. It throws if the browser gives the page no storage. */
function storedChats() {
  const keys = Object.keys(localStorage).filter((key) => key.startsWith(KEY_PREFIX));
  return keys.map((key) => JSON.parse(localStorage[key])).sort((a, b) => b.time - a.time);
}

/** It throws if the storage is full. */
function storeChat(chat) {
  localStorage.setItem(KEY_PREFIX + chat.id, JSON.stringify({ ...chat, time: Date.now() }));
}

function deleteChat(id) {
  localStorage.removeItem(KEY_PREFIX + id);
}
