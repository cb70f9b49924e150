// Talking to the server: cards ahead of time, and verdicts strictly in their order.

async function request(path, body) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" } };
  let response;
  try {
    response = await fetch(`api/${path}`, body && { ...post, body: JSON.stringify(body) });
  } catch {
    throw new Error("There is no answer from spermflow review. Check its terminal.");
  }
  if (response.ok) return response;
  if (response.status === 403) {
    throw new Error("spermflow review was started again. Open its new address.");
  }
  const answer = await response.json().catch(() => ({}));
  throw new Error(answer.message ?? `spermflow review answered with error ${response.status}.`);
}

export const get = (path, query) => request(`${path}?${new URLSearchParams(query)}`);
export const post = async (path, body) => (await request(path, body)).json();

/** Sends one change at a time. After a failure it keeps the rest until `send` is called again. */
export class Outbox {
  waiting = [];
  failure = null;
  #isSending = false;

  constructor(onChange) {
    this.onChange = onChange;
  }

  add(path, body, onSaved) {
    this.waiting.push({ path, body, onSaved });
    this.send();
  }

  async send() {
    if (this.#isSending) return;
    this.#isSending = true;
    this.failure = null;
    try {
      while (this.waiting.length) {
        const answer = await post(this.waiting[0].path, this.waiting[0].body);
        this.waiting.shift().onSaved(answer);
        this.onChange();
      }
    } catch (error) {
      this.failure = error.message;
    }
    this.#isSending = false;
    this.onChange();
  }
}

/** Fetches the cards that are wanted, one at a time and in order, and forgets the others. */
export class Cards {
  #ready = new Map();
  #wanted = [];
  #isFetching = false;

  constructor(onReady) {
    this.onReady = onReady;
  }

  /** Gives `{ html }` or `{ error }`, or nothing while the card is on its way. */
  of(sperm) {
    return this.#ready.get(sperm);
  }

  async want(sperm) {
    this.#wanted = sperm;
    for (const [kept, card] of this.#ready) {
      if (!sperm.includes(kept) || card.error) this.#ready.delete(kept);
    }
    if (this.#isFetching) return;
    this.#isFetching = true;
    for (let next; (next = this.#wanted.find((each) => !this.#ready.has(each))); ) {
      try {
        this.#ready.set(next, { html: await (await get("card", next.address)).text() });
      } catch (error) {
        this.#ready.set(next, { error: error.message });
      }
      this.onReady();
    }
    this.#isFetching = false;
  }
}
