// Answers as Markdown. Raw HTML stays text, and an image is only a link, so nothing is run or fetched.

const markdown = markdownit({ html: false, breaks: true, linkify: true }).disable("image");
markdown.linkify.set({ fuzzyLink: false });

const { rules } = markdown.renderer;
for (const name of ["fence", "code_block"]) {
  const render = rules[name];
  const button = '<button class="copy" type="button" aria-label="Copy the code">Copy</button>';
  rules[name] = (...parts) => `<div class="code">${button}${render(...parts)}</div>`;
}
rules.link_open = (tokens, index, options, _, renderer) => {
  tokens[index].attrSet("target", "_blank");
  tokens[index].attrSet("rel", "noopener noreferrer");
  return renderer.renderToken(tokens, index, options);
};
// The page's policy forbids the style attribute, in which a column's alignment comes.
rules.th_open = rules.td_open = (tokens, index) => {
  const side = tokens[index].attrGet("style")?.replace("text-align:", "") ?? "";
  return `<${tokens[index].tag} data-align="${side}">`;
};

/** Blocks that have not changed are kept as the text grows, and with them a reader's selection. */
function showMarkdown(element, text) {
  const template = document.createElement("template");
  template.innerHTML = markdown.render(text);
  const [shown, blocks] = [[...element.children], [...template.content.children]];
  blocks.forEach((block, index) => {
    if (!shown[index]) element.append(block);
    else if (!shown[index].isEqualNode(block)) shown[index].replaceWith(block);
  });
  shown.slice(blocks.length).forEach((block) => block.remove());
}

/** A page that comes over plain HTTP has no `navigator.clipboard`, so this copies as the keyboard does. */
function copy(button, text) {
  const supply = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", supply);
  button.textContent = document.execCommand("copy") ? "Copied" : "Not copied";
  document.removeEventListener("copy", supply);
  setTimeout(() => (button.textContent = "Copy"), 1500);
}
