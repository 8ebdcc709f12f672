// The part of the address after #, such as /queue?user=ada or /jobs/7.

import { queryString } from "./api.js";

export function currentRoute() {
  const [, path, search] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  const [page, id] = path.split("/");
  return { path, page: page || "cluster", id, query: Object.fromEntries(new URLSearchParams(search)) };
}

export const href = (path, query = {}) => `#/${path}${queryString(query)}`;

export function hrefWith(changes) {
  const { path, query } = currentRoute();
  return href(path, { ...query, ...changes });
}

/** It begins again at the first page, and adds nothing to the browser's history. */
export function setFilters(changes) {
  location.replace(hrefWith({ page: null, cursor: null, ...changes }));
}

export const pageOf = (query) => (/^[1-9]\d{0,6}$/.test(query.page) ? Number(query.page) : 1);
