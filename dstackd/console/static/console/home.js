// Fetches the home afresh while somebody is looking at it.
(() => {
  const EVERY = 15_000;
  const stale = document.getElementById("stale");

  async function refresh() {
    if (document.hidden || !getSelection().isCollapsed) return; // What is selected may be about to be copied.
    try {
      const reply = await fetch(location.href, { signal: AbortSignal.timeout(EVERY) });
      if (reply.redirected) return location.reload(); // The session has ended.
      const page = new DOMParser().parseFromString(await reply.text(), "text/html");
      const [home, fresh] = [document, page].map((it) => it.getElementById("home"));
      if (!home.querySelector(":focus-visible")) home.replaceChildren(...fresh.children);
      stale.hidden = true;
    } catch {
      stale.hidden = false;
    }
  }

  setInterval(refresh, EVERY);
  document.addEventListener("visibilitychange", refresh);
})();
