/** Drawing that follows the signals it reads, at most once an animation frame. */
import { effect } from "@preact/signals-core";

const due = new Set<() => void>();
let requested = false;

function flush(): void {
  // A Set visits what is added while it is walked, so knock-on work lands in the same frame.
  for (const job of due) {
    due.delete(job);
    try {
      job();
    } catch (error) {
      reportError(error);
    }
  }
  requested = false;
}

/** Run a job in the next frame, once however often it is asked for. A hidden tab has no frames. */
export function schedule(job: () => void): void {
  due.add(job);
  if (!requested) requestAnimationFrame(flush);
  requested = true;
}

/** Owns what a part of the page started, and ends it all at once. */
export class Scope {
  private cleanups: (() => void)[] = [];

  onEnd(cleanup: () => void): void {
    this.cleanups.push(cleanup);
  }

  /** Call `draw` in the next frame, and again after any signal that it read has changed. */
  follow(draw: () => void): void {
    let stop = () => {};
    const run = () => {
      stop();
      let drawn = false;
      stop = effect(() => {
        if (drawn) return schedule(run);
        drawn = true;
        try {
          draw();
        } catch (error) {
          reportError(error);
        }
      });
    };
    schedule(run);
    this.onEnd(() => {
      due.delete(run);
      stop();
    });
  }

  /** As `follow`, for building: what the last call started in its scope is ended first. */
  rebuild(build: (scope: Scope) => void): void {
    const inner = new Scope();
    this.onEnd(() => inner.end());
    this.follow(() => {
      inner.end();
      build(inner);
    });
  }

  /** Report an element's size, from the next frame on and whenever it changes. */
  measure(element: Element, report: (width: number, height: number) => void): void {
    const observer = new ResizeObserver(() => report(element.clientWidth, element.clientHeight));
    observer.observe(element);
    this.onEnd(() => observer.disconnect());
  }

  end(): void {
    for (const cleanup of this.cleanups.splice(0)) cleanup();
  }
}
