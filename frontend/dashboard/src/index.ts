import { h, render } from "preact";
import plotStyle from "uplot/dist/uPlot.min.css";
import { App } from "./app";
import chartStyle from "./charts.css";
import type { Host } from "./host";
import { type Model, hostOfModel } from "./notebook";
import { type Settings, hostOfPage } from "./page";
import style from "./style.css";

/** A shadow root keeps the host's style out, and ours in. Returns what removes the dashboard. */
function mount(parent: HTMLElement, host: Host): () => void {
  const element = parent.appendChild(document.createElement("div"));
  element.dataset.lmSuppressShortcuts = "true"; // Or JupyterLab takes the arrow keys.
  const root = element.attachShadow({ mode: "open" });
  const sheet = new CSSStyleSheet();
  sheet.replaceSync(plotStyle + style + chartStyle);
  root.adoptedStyleSheets = [sheet];
  render(h(App, { host }), root);
  return () => render(null, root);
}

const settings = document.getElementById("viceroy-settings")?.textContent;
if (settings) {
  const host = hostOfPage(JSON.parse(settings) as Settings);
  Object.assign(document.body.style, { margin: "0", padding: "0" });
  if (host.kind !== "editor") {
    document.documentElement.style.colorScheme = "light dark";
  }
  mount(document.body, host);
}

export default {
  render({ model, el }: { model: Model; el: HTMLElement }): () => void {
    const [host, disconnect] = hostOfModel(model);
    const unmount = mount(el, host);
    return () => {
      unmount();
      disconnect();
    };
  },
};
