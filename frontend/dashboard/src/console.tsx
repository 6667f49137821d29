// Python that is run on stopped ranks, and what they answer.
import type { JSX } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import type { Actions } from "./context";
import { nameRanks } from "./format";

export interface Answer {
  ranks: number[];
  text: string;
  failed: boolean;
}

interface Props {
  /** Absent while no rank is stopped. */
  evaluate?: (text: string) => Promise<Answer[]>;
  actions: Actions;
  namesRanks: boolean;
}

export function Console({ evaluate, actions, namesRanks }: Props): JSX.Element {
  const [entries, setEntries] = useState<{ text: string; answers: Answer[] }[]>([]);
  const log = useRef<HTMLDivElement>(null);
  const input = useRef<HTMLInputElement>(null);
  const recalled = useRef(0); // The entry that the arrow keys have reached.
  useLayoutEffect(() => {
    recalled.current = entries.length;
    log.current?.scrollTo(0, log.current.scrollHeight);
    if (entries.length) {
      input.current?.scrollIntoView({ block: "nearest" });
    }
  }, [entries]);
  const onKeyDown = (event: KeyboardEvent) => {
    const field = event.currentTarget as HTMLInputElement;
    const change = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    const text = field.value.trim();
    if (change && entries.length) {
      event.preventDefault();
      recalled.current = Math.min(Math.max(recalled.current + change, 0), entries.length);
      field.value = entries[recalled.current]?.text ?? "";
    } else if (event.key === "Enter" && !event.isComposing && text && evaluate) {
      actions.run("Evaluating", async () => {
        const answers = await evaluate(text);
        setEntries((old) => [...old, { text, answers }]);
        field.value = "";
      });
    }
  };
  return (
    <div class="console">
      <div role="log" aria-label="Console" ref={log}>
        {entries.map(({ text, answers }) => (
          <>
            <pre class="dim">{`>>> ${text}`}</pre>
            {answers
              .filter(({ text }) => text)
              .map(({ ranks, text, failed }) => (
                <pre class={failed ? "error" : ""}>
                  {namesRanks ? `[${nameRanks(ranks)}] ${text}` : text}
                </pre>
              ))}
          </>
        ))}
      </div>
      {evaluate && (
        <input
          aria-label="Python"
          placeholder="Python, to run there"
          spellcheck={false}
          ref={input}
          onKeyDown={onKeyDown}
        />
      )}
    </div>
  );
}
