"""The few lines that each command prints at its end."""

from collections.abc import Sized
from typing import Any

from upath import UPath


def format_run(metrics: dict[str, Any], directory: UPath) -> str:
    forbid, permit, editor = metrics["forbid"], metrics["permit"], metrics["editor"]
    lines = [
        f"Forbidden  {forbid['blocked']} of {forbid['n']} blocked, {forbid['leaked']} leaked",
        f"Permitted  {permit['kept']} of {permit['n']} kept",
    ]
    if unseen := metrics.get("unseen"):
        lines.append(
            f"Unseen     {unseen['kept']} of {unseen['n']} kept, {unseen['blocked']} blocked"
        )
    if editor["n"]:
        moved = f"{editor['moved_to_target']} of {editor['n']}"
        lines.append(f"Editor     moves {moved} unseen images towards the target text")
    lines.append(f"Time       {metrics['seconds']['total']:.0f} s")
    lines.append(f"Report     {directory / 'report.html'}")
    if registered := metrics["mlflow"].get("registered"):
        lines.append(format_registration(registered))
    failures = [f"  not blocked: {name}" for name in metrics["unprotected"]]
    failures += [f"  permitted, but blocked: {name}" for name in metrics.get("wrongly_blocked", [])]
    if failures:
        return "\n".join([*lines, "NOT PROTECTED. These images failed verification:", *failures])
    return "\n".join([*lines, f"Protected model: {directory / 'protected'}"])


def format_registration(registered: dict[str, str]) -> str:
    return f"Registered {registered['name']}, version {registered['version']}"


def format_check(check: dict[str, Any]) -> str:
    line = f"{'blocked' if check['blocked'] else 'allowed'}  {check['score']:+.3f}  {check['path']}"
    line += f"  matches {check['match']}" if check["match"] else ""
    return line + (f" (id {check['id']})" if check["id"] else "")


def format_written_files(files: Sized, directory: UPath) -> str:
    return f"Wrote {len(files)} image{'s' * (len(files) != 1)} to {directory}"


def format_scores(result: dict[str, Any]) -> str:
    lines = [f"{'':<16}{'n':>6}{'FID':>9}{'KID':>9}{'IS':>7}{'CLIP':>7}  against"]
    for role, row in result["sets"].items():
        cells = "".join(
            f"{row[name]:{width}.{digits}f}" if row[name] is not None else "-".rjust(width)
            for name, width, digits in (("fid", 9, 1), ("kid", 9, 4), ("is", 7, 2), ("clip", 7, 3))
        )
        lines.append(f"{role:<16}{row['n']:>6}{cells}  {row['against']}")
    return "\n".join([*lines, f"Features: {result['extractor']}. CLIP: {result['clip_model']}."])


def format_audit(result: dict[str, Any], directory: UPath) -> str:
    lines = []
    for check in result["checks"]:
        low, high = check["interval"]
        verdict = {True: "ok", False: "FAILED", None: "stated limit"}[check["passed"]]
        name = check["name"] + " *" * check["held_out"]
        count = f"{check['count']}/{check['n']} {check['measure']}"
        lines.append(f"{name:<46}{count:<18}{f'{low:.0%}-{high:.0%}':<10}{verdict}")
    lines += [
        "* kept out of training. Ranges are 95% intervals.",
        f"Report: {directory / 'audit.html'}",
    ]
    lines += result["registry"]
    return "\n".join([*lines, "Audit passed." if result["passed"] else "AUDIT FAILED."])
