/** The entry point: anywidget's hooks, and the same for a page with no kernel. */
import { App } from "./app";
import { type Model, offlineModel } from "./model";
import { Scope } from "./reactive";
import { dashboard, standalone } from "./shell/dashboard";
import { onKey } from "./shell/transport";
import { View } from "./shell/view";

function show(app: App, element: HTMLElement): () => void {
  const scope = new Scope();
  const view = new View(app, scope);
  const { root } = view;
  const shows: string = app.model.get("_shows");
  const own = shows === "dashboard" ? dashboard(view, scope) : standalone(view, scope, shows);
  const height = app.traits.setting<number | null>("height", null);
  const resize = () => {
    root.style.height = `${height.value ?? own}px`;
  };
  resize();
  scope.follow(resize);
  scope.follow(() => {
    const { frames, status } = app.run;
    const step = frames[frames.length - 1]?.step ?? -1;
    Object.assign(root.dataset, { step, status, frames: frames.length, layer: app.selected });
  });
  root.dataset.shows = shows;
  root.addEventListener("keydown", (event) => onKey(app, event));
  element.classList.add("trainwatch-host");
  element.append(root);
  return () => {
    scope.end();
    root.remove();
  };
}

/** Show traits that came with the page. Setting them on the returned model updates the view. */
export function showOffline(element: HTMLElement, traits: Record<string, unknown>): Model {
  const model = offlineModel({ layer: null, step: null, height: null, ...traits });
  show(new App(model), element);
  return model;
}

// One App for each widget, shared by its views, so a view that is made again keeps its state.
export default () => {
  let app: App | undefined;
  return {
    initialize({ model }: { model: Model }) {
      app = new App(model);
    },
    render({ model, el }: { model: Model; el: HTMLElement }) {
      return show(app ?? new App(model), el);
    },
  };
};
