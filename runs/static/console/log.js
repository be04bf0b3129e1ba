// A job's log. It holds a few windows of it, follows its end, and has the server search all of it.
(() => {
  const PAUSE_MS = 1000;
  const MOST_BYTES = 512 * 1024;
  const MATCHES_AT_ONCE = 100;

  function element(name, ...children) {
    const made = document.createElement(name);
    made.append(...children); // Strings become text, never markup.
    return made;
  }

  function inUnits(bytes) {
    const power = Math.min(3, Math.floor(Math.log2(bytes || 1) / 10));
    return `${+(bytes / 1024 ** power).toFixed(1)} ${["bytes", "KB", "MB", "GB"][power]}`;
  }

  async function get(url, query) {
    const response = await fetch(`${url}?${new URLSearchParams(query)}`, { redirect: "manual" });
    if (!response.ok) throw new Error(response.status ? `The server answered ${response.status}.` : "Sign in again.");
    return response.json();
  }

  class JobLog extends HTMLElement {
    #windows = []; // In order, each with its node.
    #last = null; // The reply that reached furthest.
    #turn = Promise.resolve();
    #searches = 0;

    connectedCallback() {
      if (this.screen) return; // It has only been moved.
      [this.screen, this.lines] = [this.querySelector(".screen"), this.querySelector(".lines")];
      this.#button("start").onclick = () => this.#queue(() => this.#open({ from: 0 }));
      this.#button("latest").onclick = () => this.#queue(() => this.#open({}));
      this.#button("earlier").onclick = () => this.#queue(() => this.#addEarlier());
      this.#button("later").onclick = () => this.#queue(() => this.#addLater());
      this.querySelector("form").onsubmit = (event) => {
        event.preventDefault();
        this.querySelector("ol").replaceChildren();
        this.#search(event.target.phrase.value, 0);
      };
      this.#follow();
    }

    #button(name) {
      return this.querySelector(`button[name="${name}"]`);
    }

    // One step at a time, so that each finds the windows as the one before left them.
    #queue(step) {
      const tell = (error) => (this.querySelector(".size").textContent = `The log cannot be read. ${error.message}`);
      return (this.#turn = this.#turn.then(step).catch(tell));
    }

    async #follow() {
      while (this.isConnected) {
        if (!document.hidden) await this.#queue(() => this.#catchUp());
        await new Promise((wake) => setTimeout(wake, PAUSE_MS));
      }
    }

    async #catchUp() {
      if (this.#last === null) return this.#open({});
      if (!this.#last.is_last || this.#last.is_finished) return;
      const { scrollTop, clientHeight, scrollHeight } = this.screen;
      if (scrollTop + clientHeight < scrollHeight - 8) {
        // Whoever has scrolled up keeps what they are reading.
        if (this.#heldBytes() < MOST_BYTES / 2) await this.#addLater();
        else this.#show({ ...this.#last, is_last: false });
        return;
      }
      do await this.#addLater();
      while (!this.#last.is_last && this.#last.size - this.#last.end < MOST_BYTES);
      if (!this.#last.is_last) await this.#open({});
      this.screen.scrollTop = this.screen.scrollHeight;
    }

    async #open(query) {
      const reply = await get(this.dataset.read, query);
      this.#windows = [{ ...reply, node: element("span", reply.text) }];
      this.lines.replaceChildren(this.#windows[0].node);
      this.#show(reply);
      this.screen.scrollTop = "from" in query ? 0 : this.screen.scrollHeight;
    }

    async #addLater() {
      const reply = await get(this.dataset.read, { from: this.#windows.at(-1).end });
      // Also one with no text, as of control characters alone: the next starts at its end.
      if (reply.end > reply.start) {
        this.#windows.push({ ...reply, node: this.lines.appendChild(element("span", reply.text)) });
      }
      while (this.#heldBytes() > MOST_BYTES) this.#windows.shift().node.remove();
      this.#show(reply);
    }

    async #addEarlier() {
      const reply = await get(this.dataset.read, { before: this.#windows[0].start });
      const [node, { scrollTop, scrollHeight }] = [element("span", reply.text), this.screen];
      this.lines.prepend(node);
      this.screen.scrollTop = scrollTop + this.screen.scrollHeight - scrollHeight;
      this.#windows.unshift({ ...reply, node });
      let last = this.#last;
      while (this.#heldBytes() > MOST_BYTES) {
        this.#windows.pop().node.remove();
        last = { ...last, is_last: false, unfinished: "" };
      }
      this.#show(last);
    }

    #heldBytes() {
      return this.#windows.at(-1).end - this.#windows[0].start;
    }

    #show(last) {
      this.#last = last;
      const note = last.size ? "" : last.is_finished ? "It printed nothing." : "Nothing so far.";
      this.querySelector(".unfinished").textContent = last.unfinished || note;
      this.querySelector(".size").textContent = inUnits(last.size) + (last.is_last && !last.is_finished ? ", live" : "");
      this.#button("earlier").hidden = this.#windows[0].start === 0;
      this.#button("later").hidden = last.is_last;
    }

    async #jumpTo(offset) {
      await this.#open({ from: offset });
      const [{ node, text }] = this.#windows;
      const length = text.indexOf("\n") + 1 || text.length;
      const mark = element("mark", text.slice(0, length));
      node.replaceChildren(mark, text.slice(length));
      if (offset > 0) await this.#addEarlier();
      this.screen.scrollTop = mark.offsetTop - this.screen.clientHeight / 3;
    }

    async #search(phrase, from) {
      const [own, list, status] = [++this.#searches, this.querySelector("ol"), this.querySelector(".findings span")];
      const enough = list.children.length + MATCHES_AT_ONCE;
      this.querySelector(".findings").hidden = !phrase;
      this.#button("more").hidden = true;
      status.textContent = "Searching…";
      try {
        while (phrase && from !== null && list.children.length < enough) {
          const { matches, next_offset, size } = await get(this.dataset.search, { q: phrase, from });
          if (own !== this.#searches) return;
          list.append(...matches.map((match) => this.#listItem(match)));
          from = next_offset;
          const where = from === null ? "the whole log" : `the first ${Math.floor((100 * from) / size)} %`;
          status.textContent = `${list.children.length} ${list.children.length === 1 ? "line" : "lines"} in ${where}.`;
        }
      } catch (error) {
        status.textContent = `The search broke off. ${error.message}`;
      }
      this.#button("more").hidden = from === null;
      this.#button("more").onclick = () => this.#search(phrase, from);
    }

    #listItem({ offset, before, found, after }) {
      const button = element("button", before, element("mark", found), after);
      button.onclick = () => this.#queue(() => this.#jumpTo(offset));
      return element("li", button);
    }
  }

  customElements.define("job-log", JobLog);
})();
