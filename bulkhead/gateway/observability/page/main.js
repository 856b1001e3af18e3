// Polls the server once a second, and updates the page.

import { showActors } from "./actors.js";
import { HttpError, forgetKey, get, hasKey, keepKey } from "./api.js";
import { Chart } from "./chart.js";
import { amount, byId, counted, duration, html, percent } from "./dom.js";
import { showIncidents } from "./incidents.js";
import { showTiers } from "./tiers.js";
import { fitTrialForm, initTrialForm } from "./trial.js";

const POLL_MS = 1000;
const SPANS_S = [60, 120, 300]; // the charts widen as the history grows
const TONES = { ready: "good", starting: "wary", recovering: "wary", draining: "wary" };

const GENERATION_CHARTS = [
  {
    title: "Output tokens/s",
    series: { generated: (s) => s.output_tokens_per_s },
    format: amount,
    leastTop: 10,
  },
  {
    title: "Token gap",
    series: { mean: (s) => s.mean_gap_ms, max: (s) => s.longest_gap_ms },
    format: duration,
    leastTop: 10,
  },
  {
    title: "Time to first token",
    series: { mean: (s) => s.first_token_ms },
    format: duration,
    leastTop: 10,
    dots: true,
  },
];
const POOLING_CHARTS = [
  {
    title: "Input tokens/s",
    series: { read: (s) => s.prompt_tokens_per_s },
    format: amount,
    leastTop: 10,
  },
  {
    title: "Latency",
    series: { mean: (s) => s.latency_ms },
    format: duration,
    leastTop: 10,
    dots: true,
  },
];
const COMMON_CHARTS = [
  {
    title: "Requests",
    series: { running: (s) => s.running, waiting: (s) => s.waiting },
    format: amount,
    leastTop: 4,
  },
  {
    title: "KV pool",
    series: { "in use": (s) => s.pool_in_use, cached: (s) => s.pool_cached },
    format: percent,
    leastTop: 0.02,
  },
  {
    title: "Prefix cache hits",
    series: { "last 10 s": (s) => s.cache_hit_rate },
    format: percent,
    leastTop: 1,
  },
];

const main = document.querySelector("main");
let charts = null;
let samples = [];
let incidents = [];
let incidentsVersion = null;

async function refresh() {
  const since = samples.at(-1)?.time ?? 0;
  const [status, activity] = await Promise.all([get("status"), get(`activity?since=${since}`)]);
  if (activity.incidents_version !== incidentsVersion) {
    incidents = await get("incidents");
    incidentsVersion = activity.incidents_version;
    showIncidents(incidents, status);
  }
  const { now } = activity;
  samples = [...samples, ...activity.samples].filter((s) => s.time > now - SPANS_S.at(-1));
  const span = SPANS_S.find((seconds) => now - seconds < (samples[0]?.time ?? now));
  const marks = incidents.map((incident) => Date.parse(incident.time) / 1000);

  if (charts === null) {
    const own = status.task === "generate" ? GENERATION_CHARTS : POOLING_CHARTS;
    charts = [...own, ...COMMON_CHARTS].map((options) => new Chart(byId("charts"), options));
    fitTrialForm(status.task);
  }
  main.hidden = false;
  byId("model").textContent = activity.model;
  byId("openapi").hidden = hasKey(); // a link cannot carry the key
  showActors(status);
  showSpeculation(status, samples);
  for (const chart of charts) chart.show({ samples, marks, now, span });
  showTiers(status.tiers);
  showState(status.state, notices(status));
}

function notices({ degraded, weights }) {
  const off = degraded.join(", ");
  return [
    off && `Switched off after faults: ${off}. "bulkhead restart executor" undoes it.`,
    weights.released
      ? "The device's memory is released, until POST /resume_memory_occupation."
      : weights.paused && "Generation is paused, until POST /continue_generation.",
    weights.needs_update && `The server needs a weight update: ${weights.needs_update}.`,
  ]
    .filter(Boolean)
    .join(" ");
}

function showSpeculation({ speculation, degraded }, samples) {
  byId("speculation").hidden = !speculation;
  if (!speculation) return;
  const { algorithm, block, active, rounds, accept_length: overall } = speculation;
  const idle = degraded.includes("speculation") ? "switched off" : "backed off";
  const latest = samples.findLast((s) => s.accept_length !== null)?.accept_length;
  const facts = [
    `${algorithm}, blocks of ${block}`,
    overall && `acceptance length ${overall.toFixed(2)} over ${counted(rounds, "round")}`,
    latest && `lately ${latest.toFixed(2)}`,
  ];
  byId("speculation").replaceChildren(
    html("strong", "", "Speculation"),
    html("span", `badge ${active ? "good" : "wary"}`, active ? "drafting" : idle),
    html("span", "faint", facts.filter(Boolean).join(" · ")),
  );
}

function showState(state, notice) {
  const badge = byId("state");
  if (badge.textContent !== state) badge.textContent = state; // screen readers announce each change
  badge.className = `badge ${TONES[state] ?? "bad"}`;
  Object.assign(byId("notice"), { textContent: notice, hidden: !notice });
  main.classList.toggle("stale", state === "unreachable");
  document.title = state === "ready" ? "Bulkhead" : `Bulkhead: ${state}`;
}

function askForKey() {
  if (hasKey()) {
    Object.assign(byId("key-hint"), { textContent: "That key was refused.", className: "bad" });
  }
  forgetKey();
  showState("locked", "");
  main.hidden = true;
  byId("unlock").hidden = false;
  byId("key").focus();
}

async function poll() {
  try {
    await refresh();
  } catch (error) {
    if (error instanceof HttpError && error.status === 401) return askForKey();
    showState("unreachable", `No reply from the server: ${error.message}`);
  }
  setTimeout(poll, POLL_MS);
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  keepKey(byId("key").value.trim());
  event.target.reset();
  event.target.hidden = true;
  poll();
});
initTrialForm();
poll();
