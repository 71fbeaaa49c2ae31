// Where the reader is. It is all in the URL's fragment, so every view can be linked to.

import { queryString } from "./api.js";

export function currentRoute() {
  const [, page, name, query] = location.hash.match(/^#?\/?([^/?]*)\/?([^?]*)\??(.*)$/);
  return { page, name: decoded(name), query: Object.fromEntries(new URLSearchParams(query)) };
}

export function href(page, name = "", query = {}) {
  return `#/${page}${name && `/${encodeURIComponent(name)}`}${queryString(query)}`;
}

/** The present page with some of its settings changed. */
export function hrefWith(changes) {
  const { page, name, query } = currentRoute();
  return href(page, name, { ...query, ...changes });
}

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}
