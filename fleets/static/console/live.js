// Fetches the page again and patches in only what differs, so that scrolling, focus and selections stay.
(() => {
  const PAUSE_MS = 2000;
  const PARTS = ["row-buttons", "row-sections"];
  const sameList = (old, fresh, read) => old.length === fresh.length && [...old].every((it, at) => read(it) === read(fresh[at]));

  function patch(old, fresh) {
    if (old.nodeType !== Node.ELEMENT_NODE) {
      if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    } else if (old.matches(".plot")) {
      if (old.textContent !== fresh.textContent) old.replaceWith(fresh);
    } else if (old.dataset.keep !== undefined || fresh.dataset.keep !== undefined) {
      if (old.dataset.keep !== fresh.dataset.keep) old.replaceWith(fresh); // A script owns what is in it.
    } else if (!old.isEqualNode(fresh) && !old.matches("select:focus")) {
      for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
      for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
      const children = [...fresh.childNodes];
      const isAlike = !old.matches("select") && sameList(old.childNodes, children, (node) => node.nodeName);
      if (isAlike) [...old.childNodes].forEach((child, at) => patch(child, children[at]));
      else old.replaceChildren(...children);
    }
  }

  // Returns whether to go on.
  async function refresh() {
    if (document.hidden) return true;
    const response = await fetch(location.href, { headers: { "X-Refresh": "1" }, redirect: "manual" });
    if (!response.ok) return response.status >= 500; // Otherwise the visitor has been signed out, or lost the role.
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    for (const id of PARTS) patch(document.getElementById(id), page.getElementById(id));
    return page.querySelector('meta[name="live"]') !== null;
  }

  (async () => {
    do await new Promise((wake) => setTimeout(wake, PAUSE_MS));
    while (await refresh().catch(() => true));
  })();
})();
