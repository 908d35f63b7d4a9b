"""Decides which of the configured faults fire."""

from pathlib import Path

STARTUP_KINDS = {"exit", "hang", "hog", "escape", "ignore_sigterm", "leak_key", "subclass"}
ENGINE_KINDS = {"hog", "crash", "stall", "slow_prefill"}
REQUEST_KINDS = {
    "http_error",
    "stream_error",
    "drop",
    "short",
    "no_usage",
    "ignore",
    "reasoning",
    "tool_calls",
    "merge",
    "silent",
    "early_role",
    "drift",
    "no_logprobs",
}


class Faults:
    """The faults whose `when` matches one launch. Both methods return those that fire, by kind."""

    def __init__(self, faults: list[dict], flags: dict) -> None:
        if unknown := {fault["kind"] for fault in faults} - STARTUP_KINDS - ENGINE_KINDS - REQUEST_KINDS:
            raise SystemExit(f"FAKE_VLLM_CONFIG names unknown faults: {sorted(unknown)}")
        self._armed = [fault for fault in faults if _matches(fault.get("when", {}), flags)]
        self._arrivals = 0

    def at_startup(self) -> dict[str, dict]:
        return self._fire(STARTUP_KINDS, in_flight=0)

    def at_request(self, in_flight: int, body: str) -> dict[str, dict]:
        fired = self._fire(ENGINE_KINDS | REQUEST_KINDS, in_flight, body)
        self._arrivals += 1
        return fired

    def _fire(self, kinds: set[str], in_flight: int, body: str = "") -> dict[str, dict]:
        fired = {}
        for fault in list(self._armed):
            kind = fault["kind"]
            due = in_flight >= fault.get("in_flight", 0) and self._arrivals >= fault.get("after", 0)
            due = due and fault.get("text", "") in body
            if kind in kinds and kind not in fired and due and _claim(fault.get("once")):
                fired[kind] = fault
                if kind not in REQUEST_KINDS:
                    self._armed.remove(fault)
        return fired


def _matches(when: dict, flags: dict) -> bool:
    return all(_within(flags[name.lstrip("-").replace("_", "-")], wanted) for name, wanted in when.items())


def _within(value: object, wanted: object) -> bool:
    if isinstance(wanted, dict) and wanted and wanted.keys() <= {"min", "max"}:
        return value is not None and wanted.get("min", value) <= value <= wanted.get("max", value)
    return value == wanted


def _claim(marker: str | None) -> bool:
    if marker is not None:
        try:
            Path(marker).touch(exist_ok=False)
        except FileExistsError:
            return False
    return True
