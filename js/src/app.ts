/** The one store of a widget: its Runs, the selection, the cursor and the zoom. */
import { computed, type Signal, signal } from "@preact/signals-core";
import { byUrgency } from "./data/documents";
import type { Row, Run } from "./data/run";
import { type Clock, clock, nearest } from "./data/time";
import { unitsOf } from "./data/units";
import { type Model, Traits } from "./model";
import { schedule } from "./reactive";
import { Receiver } from "./wire/receiver";

const QUIET_MS = 5000;

export class App {
  readonly traits: Traits;
  readonly layer: Signal<string | null>;
  /** The time cursor; null follows the newest frame. */
  readonly step: Signal<number | null>;
  readonly axis: Signal<string>;
  /** The first and last step in view; null shows all. */
  readonly zoom: Signal<[number, number] | null>;
  /** Where the pointer is on the time axis, in that axis's units. */
  readonly pointer = signal<number | null>(null);
  readonly playing = signal(false);
  private readonly receiver = new Receiver();
  private quiet: ReturnType<typeof setTimeout> | undefined;

  private readonly clocks = computed(() => this.runs.map((run) => clock(run, this.axis.value)));
  private readonly ends = computed(() => this.runs.map(lastStep).join());
  private readonly chosen = computed(() => {
    const name = this.layer.value;
    const owners = this.runs.map((run) => (name === null ? undefined : run.schema.owner(name)));
    return owners.find((owner) => owner !== undefined) ?? suggested(this.run);
  });

  constructor(readonly model: Model) {
    this.traits = new Traits(model);
    this.layer = this.traits.setting<string | null>("layer", null);
    this.step = this.traits.setting<number | null>("step", null);
    this.axis = this.traits.setting("axis", "step");
    this.zoom = this.traits.setting<[number, number] | null>("zoom", null);
    // Pages are read when a frame is drawn, so a hidden tab does no work and queues nothing.
    const read = () => this.read();
    model.on("change:_head", () => schedule(read));
    for (let i = 0; i < 128; i++) model.on(`change:_page${i}`, () => schedule(read));
    this.read();
  }

  get runs(): Run[] {
    return this.receiver.runs.value;
  }

  /** The first run, which the others are compared with. */
  get run(): Run {
    return this.runs[0];
  }

  get comparing(): boolean {
    return this.runs.length > 1;
  }

  /** The selected layer: the user's choice, else the one most worth a look. */
  get selected(): string {
    return this.chosen.value;
  }

  /** The selected layer's counterpart in a run. */
  layerIn(run: Run): string | undefined {
    const home = this.runs.find((each) => each.schema.owner(this.selected) !== undefined);
    return home && run.schema.counterpart(this.selected, home.schema);
  }

  clock(run: Run): Clock {
    return this.clocks.value[run.index];
  }

  lastStep(run: Run): number {
    return Number(this.ends.value.split(",")[run.index]);
  }

  /** The whole time axis, in its own units. */
  get whole(): [number, number] {
    const ends = this.runs.map((run) => this.clock(run).at(this.lastStep(run)));
    const [start, end] = [this.clock(this.run).at(0), Math.max(...ends)];
    if (end <= start) return [this.clock(this.run).at(-0.5), this.clock(this.run).at(0.5)];
    return [this.axis.value.endsWith("step") ? start : 0, end];
  }

  /** The part of the time axis in view. */
  get window(): [number, number] {
    const [zoom, { at }] = [this.zoom.value, this.clock(this.run)];
    return zoom ? [at(zoom[0]), at(zoom[1])] : this.whole;
  }

  /** The index of the row at the cursor, or -1 with no rows. */
  indexAt(rows: Row[], run: Run = this.run): number {
    const step = this.step.value;
    if (step === null || run === this.run) return nearest(rows, step);
    return nearest(rows, this.clock(run).step(this.clock(this.run).at(step)));
  }

  rowAt(rows: Row[], run: Run = this.run): Row | undefined {
    return rows[this.indexAt(rows, run)];
  }

  /** Put the cursor at a place on the time axis. */
  seek(at: number): void {
    const [low, high] = this.whole;
    const step = this.clock(this.run).step(Math.min(Math.max(at, low), high));
    this.step.value = Math.max(Math.round(step), 0);
  }

  /** Show a stretch of the time axis, of at least two steps. */
  zoomTo(from: number, to: number): void {
    const [low, high] = this.whole;
    const { step } = this.clock(this.run);
    const [first, last] = [step(Math.max(from, low)), step(Math.min(to, high))];
    if (from <= low && to >= high) this.zoom.value = null;
    else if (last - first >= 2) this.zoom.value = [first, last];
  }

  private read(): void {
    const { receiver, model } = this;
    receiver.read((name) => model.get(name));
    clearTimeout(this.quiet);
    const live = receiver.runs.peek().some((run) => run.status === "training");
    if (model.offline || !(live || receiver.missing.length)) return;
    // A server under load drops messages. The kernel answers only if something was lost.
    const ask = () => model.send({ missing: receiver.missing, push: receiver.push });
    this.quiet = setTimeout(ask, receiver.missing.length ? 150 : QUIET_MS);
  }
}

function lastStep(run: Run): number {
  const tables = ["frames", "batches", "epochs", ...Object.keys(run.document("records"))];
  return Math.max(run.info.step, 0, ...tables.map((name) => run.rows(name).at(-1)?.step ?? 0));
}

/** Where the gravest finding began; else the first layer with the most to show. */
function suggested(run: Run): string {
  const { schema } = run;
  const blamed = [...run.document("findings")]
    .sort(byUrgency)
    .filter((finding) => finding.cleared === null && finding.severity !== "info")
    .flatMap((finding) => finding.layers.flatMap((name) => schema.owner(name) ?? []));
  if (blamed.length) return blamed[0];
  const first = run.frames[0];
  const scores = schema.layers.map(({ name, can_go_silent, activation, reshapes }) => {
    const [output] = schema.own("activation", name);
    const mapped = first && unitsOf(first, output) ? 4 : 0;
    const weighted = schema.own("weight", name).length ? 1 : 0;
    return reshapes ? 0 : mapped + (can_go_silent ? 3 : activation ? 2 : 0) + weighted;
  });
  return schema.layers[scores.indexOf(Math.max(...scores))]?.name ?? "";
}
