// The imports of wit/plugin.wit, as componentize-qjs presents them.

declare module "weir:plugin/config@1.0.0" {
  const config: { params(): [string, string][] };
  export default config;
}

declare module "weir:plugin/state@1.0.0" {
  const state: {
    get(key: Uint8Array): Uint8Array | null;
    set(key: Uint8Array, value: Uint8Array): void;
    delete(key: Uint8Array): void;
    add(key: Uint8Array, delta: Uint8Array): Uint8Array;
    scan(prefix: Uint8Array, after: Uint8Array | null, limit: number): [Uint8Array, Uint8Array][];
  };
  export default state;
}

declare module "weir:plugin/log@1.0.0" {
  const log: { write(level: "debug" | "info" | "warn" | "error", message: string): void };
  export default log;
}

declare module "weir:plugin/eth-call@1.0.0" {
  const ethCall: { call(requests: { to: Uint8Array; data: Uint8Array }[]): { tag: "ok" | "err"; val: Uint8Array }[] };
  export default ethCall;
}

declare var console: Record<"debug" | "log" | "info" | "warn" | "error", (...values: unknown[]) => void>;
declare const __cqjs: { runGc(): void };
declare function btoa(binary: string): string;
