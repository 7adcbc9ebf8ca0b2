// Draws each run's requests on a canvas. All canvases show the same span of time, and each fills
// its height with the requests that are at a server in that span. Outside text only ever goes into
// `textContent`.
"use strict";

// A run's requests have its colour, as in the charts. No run has one of these.
const [QUEUE, FAILED, RESTART] = ["#f3e3ec", "#c1121f", "#e4dcf5"];
const AXIS_HEIGHT = 22;
const MAX_ROW_HEIGHT = 16;

const byId = (id) => document.getElementById(id);
const add = (parent, tag, textContent = "") =>
  parent.appendChild(Object.assign(document.createElement(tag), { textContent }));
const sentAt = (request) => request.arrival_ms + request.queue_ms;
const endOf = (request) => sentAt(request) + request.latency_ms;

const [runs, colours] = JSON.parse(byId("runs").textContent);
const latest = runs.flatMap((run) => run.requests).reduce((t, it) => Math.max(t, endOf(it)), 1);
const whole = { from: 0, to: latest * 1.01 };
let span = whole;

class Timeline {
  constructor(run, rgb) {
    this.run = run;
    this.prefill = `rgb(${rgb})`;
    this.decode = `rgb(${rgb.map((value) => 255 - 0.4 * (255 - value))})`;
    this.heading = add(byId("timelines"), "h3");
    const legend = Object.assign(add(byId("timelines"), "p"), { className: "legend" });
    for (const [name, colour] of [
      ["waiting for the first token", this.prefill],
      ["generating", this.decode],
      ["queue in the client", QUEUE],
      ["failed or cancelled", FAILED],
      ["restart", RESTART],
    ]) {
      add(legend, "span", name).style.borderColor = colour;
    }
    this.canvas = add(byId("timelines"), "canvas");
    this.dragStart = null;
    this.canvas.onpointerdown = (event) => {
      this.dragStart = event.offsetX;
      this.canvas.setPointerCapture(event.pointerId);
    };
    this.canvas.onpointermove = (event) =>
      this.dragStart === null ? this.describe(event) : this.select(event.offsetX);
    this.canvas.onpointerup = (event) => this.zoom(event.offsetX);
    this.canvas.onpointercancel = () => this.zoom(this.dragStart);
    this.canvas.onpointerleave = () => (byId("tip").hidden = true);
    this.canvas.ondblclick = () => show(whole);
  }

  x(ms) {
    return ((ms - span.from) / (span.to - span.from)) * this.canvas.clientWidth;
  }

  timeAt(x) {
    const share = Math.min(1, Math.max(0, x / this.canvas.clientWidth));
    return span.from + share * (span.to - span.from);
  }

  draw() {
    const { canvas, run } = this;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    const height = canvas.clientHeight - AXIS_HEIGHT;
    const bar = (colour, from, to, top, thickness) => {
      pen.fillStyle = colour;
      pen.fillRect(this.x(from), top, Math.max(1, this.x(to) - this.x(from)), thickness);
    };

    this.rows = run.requests.filter((it) => endOf(it) >= span.from && sentAt(it) <= span.to);
    this.rowHeight = Math.min(MAX_ROW_HEIGHT, height / this.rows.length);
    this.heading.textContent = `${run.label}: ${this.rows.length} of ${run.requests.length} requests`;
    if (run.restart_ms) bar(RESTART, ...run.restart_ms, 0, height);
    this.drawAxis(pen, height);

    // Thousands of rows share pixels, so each phase is drawn over the last, and failures over all.
    const thickness = Math.max(1, this.rowHeight > 4 ? this.rowHeight - 1 : this.rowHeight);
    const firstToken = (it) => sentAt(it) + (it.ttft_ms ?? it.latency_ms);
    for (const [colour, from, to, isShown] of [
      [QUEUE, (it) => it.arrival_ms, sentAt, () => true],
      [this.decode, firstToken, endOf, () => true],
      [this.prefill, sentAt, firstToken, () => true],
      [FAILED, sentAt, endOf, (it) => it.status !== "ok"],
    ]) {
      this.rows.forEach((it, row) => {
        if (isShown(it)) bar(colour, from(it), to(it), row * this.rowHeight, thickness);
      });
    }
  }

  drawAxis(pen, height) {
    const least = ((span.to - span.from) * 90) / this.canvas.clientWidth;
    const power = 10 ** Math.floor(Math.log10(least));
    const step = [1, 2, 5, 10].map((digit) => digit * power).find((it) => it >= least);
    pen.font = "12px system-ui, sans-serif";
    for (let tick = Math.ceil(span.from / step); tick * step < span.to; tick++) {
      const x = Math.round(this.x(tick * step));
      pen.fillStyle = "#e3e6e9";
      pen.fillRect(x, 0, 1, height + AXIS_HEIGHT);
      pen.fillStyle = "#444";
      pen.fillText(`${Number(((tick * step) / 1000).toFixed(6))} s`, x + 4, height + 16);
    }
  }

  select(x) {
    this.draw();
    const pen = this.canvas.getContext("2d");
    pen.fillStyle = "#00000020";
    pen.fillRect(this.dragStart, 0, x - this.dragStart, this.canvas.clientHeight);
  }

  zoom(x) {
    if (this.dragStart === null) return;
    const [from, to] = [this.dragStart, x].map((it) => this.timeAt(it)).sort((a, b) => a - b);
    const isDrag = Math.abs(x - this.dragStart) > 4 && to - from > 0.05;
    this.dragStart = null;
    show(isDrag ? { from, to } : span);
  }

  describe(event) {
    const tip = byId("tip");
    const request = this.rows[Math.floor(event.offsetY / this.rowHeight)];
    tip.hidden = !request;
    if (!request) return;
    const shown = (value) => (typeof value === "number" ? Number(value.toFixed(2)) : value);
    const fields = Object.entries(request).filter(([, value]) => value !== null);
    tip.textContent = fields.map(([name, value]) => `${name}: ${shown(value)}`).join("\n");
    const beside = (at, size, room) => Math.max(0, at + size + 32 < room ? at + 16 : at - size - 16);
    tip.style.left = `${beside(event.clientX, tip.offsetWidth, innerWidth)}px`;
    tip.style.top = `${beside(event.clientY, tip.offsetHeight, innerHeight)}px`;
  }
}

function show(newSpan) {
  span = newSpan;
  timelines.forEach((timeline) => timeline.draw());
}

const timelines = runs.map((run, index) => new Timeline(run, colours[index]));
byId("reset").onclick = () => show(whole);
addEventListener("resize", () => show(span));
show(whole);
