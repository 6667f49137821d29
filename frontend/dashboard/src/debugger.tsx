// Stopped ranks, of the job or of a replay: their frames and variables, steps, and a console.
import type { JSX } from "preact";
import { useState } from "preact/hooks";
import { type Answer, Console } from "./console";
import { useActions, useAnswer, useDashboard, useRepeat } from "./context";
import type { Frame, Sources, Stop, Thread } from "./data";
import { groupBy, nameIn } from "./format";
import type { Ask } from "./host";
import { Empty, Excerpt, Place, Status } from "./parts";

const MOTIONS = [
  ["continue", "Continue"],
  ["next", "Step over"],
  ["step", "Step into"],
  ["finish", "Step out"],
] as const;

const REASONS: Record<string, string> = {
  pause: "Paused at",
  step: "Stepped to",
  breakpoint: "At the breakpoint",
  exception: "Raised at",
};
const STEPPING_PAUSE_MS = 1000;

interface Variable {
  name: string;
  value: string;
  handle: number;
}

interface VariablesProps {
  ask: Ask;
  stop: string;
  frame: number;
  handle?: number;
}

function Variables({ ask, ...question }: VariablesProps): JSX.Element {
  const { value, error } = useAnswer(() => ask<Variable[]>("variables", question), []);
  const [opened, setOpened] = useState<number[]>([]);
  return (
    <div class="variables">
      {error && <p class="error">{error}</p>}
      {value?.map(({ name, value, handle }) => {
        const row = (
          <span title={value}>
            <b>{name}</b> = {value}
          </span>
        );
        return handle ? (
          <details onToggle={() => setOpened([...opened, handle])}>
            <summary class="variable">{row}</summary>
            {opened.includes(handle) && <Variables ask={ask} {...question} handle={handle} />}
          </details>
        ) : (
          <div class="variable">{row}</div>
        );
      })}
    </div>
  );
}

interface Props {
  ask: Ask;
  stops: Stop[];
  /** Threads whose step has not ended. */
  stepping?: Thread[];
  refresh: () => Promise<unknown>;
  /** What to show while no rank is stopped. */
  whileRunning: string;
  isReplay?: boolean;
}

export function Debugger(props: Props): JSX.Element {
  const { ask, stops, stepping = [], refresh, whileRunning, isReplay } = props;
  const { selected, select } = useDashboard();
  const actions = useActions();
  const [picked, pick] = useState("");
  const [wantsAll, setWantsAll] = useState(true);
  const [chosenFrame, chooseFrame] = useState({ moment: "", index: 0 });
  const [evaluations, setEvaluations] = useState(0);
  const stop =
    stops.find((each) => each.id === picked) ??
    stops.find((each) => each.mesh_name === selected?.mesh && each.rank === selected.rank) ??
    stops[0];
  const moment = stop ? `${stop.id} ${stop.serial}` : "";
  const stack = useAnswer(async () => {
    type Stack = { frames: Frame[]; sources: Sources };
    return stop && { moment, ...(await ask<Stack>("frames", { stop: stop.id })) };
  }, [moment]);
  const { frames = [], sources = {} } = (stop && stack.value) ?? {};
  const own = frames.findIndex((frame) => sources[frame.file]?.library === false);
  const index = chosenFrame.moment === moment ? chosenFrame.index : Math.max(own, 0);
  const frame = frames[index];
  const source = frame && sources[frame.file];
  const targets = (wantsAll ? stops : stops.filter((each) => each === stop)).map(({ id }) => id);

  // The buttons stay while a rank runs, and so keep the keyboard's focus.
  const button = (how: string, label: string) => {
    const also = how === "continue" && (wantsAll || !stop) ? stepping : [];
    const moved = [...targets, ...also.map(({ id }) => id)];
    const move = () => ask("move", { stops: moved, how }).then(refresh);
    return (
      <button
        aria-disabled={!moved.length || !!actions.busy}
        onClick={() => moved.length && actions.run(label, move)}
      >
        {label}
      </button>
    );
  };
  const evaluate = async (text: string) => {
    // Another rank's stack may be of another depth, so each then uses its own innermost frame.
    const question = { stops: targets, text, frame: targets.length > 1 ? null : index };
    const answers = await ask<Answer[]>("evaluate", question);
    setEvaluations((total) => total + 1);
    return answers;
  };
  const unfinished = [...groupBy(stepping, (each) => each.mesh_name)].map(([mesh, threads]) =>
    nameIn(
      mesh,
      threads.map(({ rank }) => rank),
    ),
  );
  const onPick = (id: string) => {
    const found = stops.find((each) => each.id === id);
    pick(id);
    if (found) {
      select({ mesh: found.mesh_name, rank: found.rank });
    }
  };
  return (
    <section class="debugger" aria-label="Debugger">
      <div class="buttons">
        {stop && !isReplay && (
          <select aria-label="Rank" value={stop.id} onChange={(e) => onPick(e.currentTarget.value)}>
            {stops.map(({ id, mesh_name, rank, thread_name }) => (
              <option value={id}>{`${nameIn(mesh_name, [rank])} ${thread_name}`.trim()}</option>
            ))}
          </select>
        )}
        {isReplay && button("back", "Step back")}
        {MOTIONS.map(([how, label]) => button(how, label))}
        {stops.length > 1 && (
          <label>
            <input type="checkbox" checked={wantsAll} onChange={() => setWantsAll(!wantsAll)} /> All{" "}
            {stops.length} stopped ranks
          </label>
        )}
        <Status of={{ busy: actions.busy, error: actions.error || (stop && stack.error) || "" }} />
      </div>
      {unfinished.length > 0 && (
        <p class="note">
          The step of {unfinished.join(" and ")} has not ended. It may wait for another rank.
          Continue calls it off.
        </p>
      )}
      {!stop && !stepping.length && <Empty>{whileRunning}</Empty>}
      {stop && (
        <p class="note">
          <b>{REASONS[stop.reason] ?? stop.reason}</b>{" "}
          {frame && <Place at={frame} sources={sources} />}{" "}
          <span class={stop.reason === "exception" ? "error" : "dim"}>{stop.detail}</span>
        </p>
      )}
      {stop && frame && (
        <div class="columns">
          <div>{source && <Excerpt source={source} line={frame.line} reach={150} />}</div>
          <div class="side">
            <h3>Variables{isReplay ? "" : ` of ${nameIn(stop.mesh_name, [stop.rank])}`}</h3>
            {stack.value?.moment === moment && (
              <Variables
                key={`${moment} ${index} ${evaluations}`}
                ask={ask}
                stop={stop.id}
                frame={index}
              />
            )}
            <h3>Stack</h3>
            <div>
              {frames.map((each, at) => (
                <button
                  class={`frame link ${sources[each.file]?.library === false ? "" : "library"}`}
                  aria-pressed={at === index}
                  onClick={() => chooseFrame({ moment, index: at })}
                >
                  <b>{each.function}</b> {each.place}
                </button>
              ))}
            </div>
          </div>
        </div>
      )}
      <Console evaluate={stop && evaluate} actions={actions} namesRanks={!isReplay} />
    </section>
  );
}

export function LiveDebugger(): JSX.Element {
  const { host, stops, readStops } = useDashboard();
  const advice = "No rank is stopped. Click one in the overview, and then Attach.";
  const [stepping, setStepping] = useState<Thread[]>([]);
  const readStepping = () => host.ask<Thread[]>("stepping").then(setStepping);
  useRepeat(readStepping, STEPPING_PAUSE_MS, true);
  return (
    <Debugger
      ask={host.ask}
      stops={stops}
      stepping={stepping.filter(({ id }) => !stops.some((stop) => stop.id === id))}
      refresh={() => Promise.all([readStops(), readStepping()])}
      whileRunning={advice}
    />
  );
}
