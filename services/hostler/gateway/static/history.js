import { cursorPager, filtersOf, jobFilters } from "./controls.js";
import { h } from "./dom.js";
import { jobTable } from "./joblist.js";

const PER_PAGE = 50;
const STATES = [
  ["", "All"],
  ["pending,running,suspended,stopping", "Unfinished"],
  ["succeeded", "Succeeded"],
  ["failed", "Failed"],
  ["cancelled", "Cancelled"],
];

export function historyPage({ query }, live, me) {
  let page;
  live.every(5000, async () => {
    page = await live.get("v1/jobs", { ...filtersOf(query), cursor: query.cursor, limit: PER_PAGE });
  });

  return () =>
    page && {
      title: "History",
      body: [
        h("div.heading", h("h1", "History"), h("span.quiet", "Jobs and groups, newest first")),
        jobFilters(query, me, STATES),
        h("div.card.flush", jobTable(page.jobs, "No job matches.")),
        cursorPager(query.cursor, page.next),
      ],
    };
}
