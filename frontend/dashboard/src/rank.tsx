// The panel of the selected rank.
import type { JSX } from "preact";
import { useActions, useAnswer, useDashboard } from "./context";
import type { Frame, Line, RankId, Sources } from "./data";
import { MEASURES, formatMeasure, nameIn } from "./format";
import { latest } from "./grid";
import { Empty, FrameRow, Lines, StateBadge, Status, UNREAD } from "./parts";

/** An arrow key that is held down passes many ranks. */
const DELAY_MS = 150;
const MOST_LINES = 100;

interface Detail {
  frames: Frame[] | null;
  sources?: Sources;
  logs: Line[] | null;
}

function Actions({ who, state }: { who: RankId; state: string }): JSX.Element {
  const { host, snapshot, stops, readStops, showTab, addTrace } = useDashboard();
  const actions = useActions();
  const own = stops.filter((stop) => stop.mesh_name === who.mesh && stop.rank === who.rank);
  const pause = () => host.ask("pause", { mesh: who.mesh, ranks: [who.rank] }).then(readStops);
  const resume = () =>
    host.ask("move", { stops: own.map((stop) => stop.id), how: "continue" }).then(readStops);
  const attach = async () => {
    await (own.length ? undefined : pause());
    if (host.attach) {
      return host.attach(who, snapshot);
    }
    showTab("Debugger");
  };
  const save = async () => {
    addTrace(await host.ask<string>("save_trace", who));
    showTab("Traces");
  };
  const isGone = ["dead", "no answer", "stopped"].includes(state);
  return (
    <div class="buttons" role="group" aria-disabled={!!actions.busy}>
      {own.length ? (
        <button onClick={() => actions.run("Resuming", resume)}>Resume</button>
      ) : (
        <button disabled={isGone} onClick={() => actions.run("Pausing", pause)}>
          Pause
        </button>
      )}
      <button
        disabled={isGone}
        title="Pause it, and open the debugger"
        onClick={() => actions.run("Attaching", attach)}
      >
        Attach
      </button>
      <button disabled={state === "no answer"} onClick={() => actions.run("Saving", save)}>
        Save trace
      </button>
      <Status of={actions} />
    </div>
  );
}

export function RankPanel({ who }: { who: RankId }): JSX.Element | null {
  const { host, snapshot, isLive, stops, select } = useDashboard();
  const mesh = snapshot.meshes.find((each) => each.name === who.mesh);
  const at = mesh?.ranks.indexOf(who.rank) ?? -1;
  const detail = useAnswer(() => host.ask<Detail | null>("rank", who), [snapshot], DELAY_MS);
  if (!mesh || at < 0) {
    return null;
  }
  const isOwn = (each: { mesh: string; ranks: number[] }) =>
    each.mesh === who.mesh && each.ranks.includes(who.rank);
  const isPaused = stops.some((stop) => stop.mesh_name === who.mesh && stop.rank === who.rank);
  const state = isPaused ? "paused" : (mesh.states[at] ?? "");
  const sources = detail.value?.sources;
  const merged = snapshot.stacks.groups.find(isOwn)?.frames.map((f) => ({ ...f, locals: {} }));
  const frames: Frame[] = (detail.value?.frames?.length ? detail.value.frames : merged) ?? [];
  const isOwnCode = (frame: Frame) =>
    (sources?.[frame.file] ?? snapshot.sources[frame.file])?.library === false;
  const focus = frames.findLast(isOwnCode);
  const lines = detail.value?.logs ?? snapshot.logs?.filter(isOwn).slice(-MOST_LINES);
  const measures = Object.entries(MEASURES).flatMap(([name, { label }]) => {
    const value = latest(snapshot, mesh, name)[at] ?? null;
    return value === null ? [] : [[label, formatMeasure(name, value)]];
  });
  const title = nameIn(who.mesh, [who.rank]);
  return (
    <aside aria-label={title} onKeyDown={(event) => event.key === "Escape" && select(null)}>
      <div class="heading">
        <h2>{title}</h2>
        <StateBadge name={state} />
        <span class="dim">
          on {mesh.hosts[at]} {mesh.details[at]}
        </span>
        <button class="end link" aria-label="Close" onClick={() => select(null)}>
          ✕
        </button>
      </div>
      {isLive && <Actions who={who} state={state} />}
      <dl class="measures">
        {measures.map(([label, text]) => (
          <div>
            <dt class="dim">{label}</dt>
            <dd>{text}</dd>
          </div>
        ))}
      </dl>
      <h3>Stack, innermost first</h3>
      {detail.error && <p class="error">{detail.error}</p>}
      {frames.toReversed().map((frame) => {
        const locals = Object.entries(frame.locals ?? {});
        return (
          <>
            <FrameRow frame={frame} sources={sources} />
            {locals.length > 0 && isOwnCode(frame) && (
              <details class="locals" open={frame === focus}>
                <summary>Locals</summary>
                {locals.map(([name, value]) => (
                  <div class="variable">
                    <b>{name}</b> = {value}
                  </div>
                ))}
              </details>
            )}
          </>
        );
      })}
      {!frames.length && <Empty>It is in no Python code that could be read.</Empty>}
      <h3>Output</h3>
      {lines?.length ? (
        <Lines lines={lines} />
      ) : (
        <Empty>{lines ? "It has printed nothing." : UNREAD}</Empty>
      )}
    </aside>
  );
}
