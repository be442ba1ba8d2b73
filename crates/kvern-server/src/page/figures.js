// The speed, the context and the cache's size, under the message box.

const SHORT_CHAT_TOKENS = 512;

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

function clearFigures() {
  showFigure("speed", "–");
  showFigure("prompt", "");
  showFigure("context", "–", 0);
  showFigure("cache", "–", 0);
  byId("cache-note").hidden = true;
}
