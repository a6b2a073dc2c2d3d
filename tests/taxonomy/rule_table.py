"""Writes the table in docs/error-rules.md from the rules: python -m tests.taxonomy.rule_table"""

from pathlib import Path

from agentloop._taxonomy import causes
from agentloop._taxonomy.rules import SECTIONS

PAGE = Path(__file__).parents[2] / "docs" / "error-rules.md"
MARK = "<!-- Generated from here on by: python -m tests.taxonomy.rule_table -->\n"


def signs(kinds):
    return "; ".join(
        f"{kind} " + " ".join(f"`{value}`" for value in values.split())
        for kind, values in kinds.items()
    )


def chosen(choices):
    return ", ".join(choice.value for choice in choices)


def verdict(cause):
    severity = cause.severity + (" †" if cause.sent else "")
    return (
        f"| {cause.reason[0].upper()}{cause.reason[1:]} | {severity} | {chosen(cause.unless)} |\n"
    )


def row(rule):
    evidence = signs(rule.on)
    evidence += f" **and** {signs(rule.also)}" if rule.also else ""
    evidence += " **and** wording to that effect" if rule.says else ""
    reason = rule.cause.reason
    return f"| {reason[0].upper()}{reason[1:]} | {evidence} | {chosen(rule.unless)} |\n"


def current():
    text = PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK
    text += "\n### Causes\n\n| Cause | Verdict | Fixable if the model chose the |\n|---|---|---|\n"
    text += "".join(verdict(each) for each in vars(causes).values() if type(each) is causes.Cause)
    head = "| Cause | Evidence | Also fixable if the model chose the |\n|---|---|---|\n"
    return text + "".join(
        f"\n### {name}\n\n{head}{''.join(map(row, rules))}" for name, rules in SECTIONS.items()
    )


if __name__ == "__main__":
    PAGE.write_text(current(), encoding="utf-8")
