"""The page's styles. Every selector starts at the report's own element, so none reaches the notebook around it."""

import re

from lean_trainer._report.data import Part

ROOT = "lean-trainer-report"
_LIGHT, _DARK = "#ffffff", "#16181d"
#: Blues stay for the whole step, oranges are autocast's copies, and greys are not the model's.
_FILLS: dict[str, str] = {
    Part.OTHERS: "#a3a9b5",
    Part.WEIGHTS: "#3b6fd4",
    Part.STATE: "#8db4f0",
    Part.BUFFERS: "#5fb8cf",
    Part.STATED: "#9c8566",
    Part.GRADIENTS: "#9a6fd6",
    Part.BATCH: "#b5cf6b",
    Part.WEIGHT_COPIES: "#f08a3c",
    Part.INPUT_COPIES: "#d9534a",
    Part.ACTIVATION_COPIES: "#e99ab4",
    Part.ACTIVATIONS: "#2fa583",
    Part.TEMPORARIES: "#e6c34a",
}
_FILLS |= {"tensors": "#3b6fd4", "cache": "#a3a9b5", "context": "#697080", "saved": "#2fa58340"}

_RULES = f"""
& {{--paper:{_LIGHT};--ink:#1c2028;--soft:#5d6575;--rule:#e2e5eb;--wash:#f4f6f9;--good:#12724f;--bad:#b3372c;
  --accent:#3b6fd4;background:var(--paper);color:var(--ink);font:15px/1.5 system-ui,sans-serif;max-width:920px;
  margin:0 auto;padding:28px clamp(14px,4vw,32px) 40px;box-sizing:border-box;text-align:left;overflow-wrap:anywhere}}
@media (prefers-color-scheme:dark) {{& {{--paper:{_DARK};--ink:#e6e9ef;--soft:#9aa3b4;--rule:#2d323c;--wash:#1f232b;
  --good:#5fd0a5;--bad:#f28b82;--accent:#7ea6f4;color-scheme:dark}}}}
& h1, & h2, & h3 {{color:var(--ink);font-family:inherit;font-weight:600;line-height:1.25;padding:0;border:0}}
& h1 {{font-size:26px;margin:2px 0 0}}
& h2 {{font-size:20px;margin:40px 0 12px;padding-top:22px;border-top:1px solid var(--rule)}}
& h3 {{font-size:16px;margin:32px 0 8px}}
& p, & header {{margin:8px 0;color:var(--soft);font-size:13.5px;text-align:left}}
& .lt-note, & .lt-alert {{color:var(--ink);font-size:14.5px;background:var(--wash);padding:9px 14px;
  border-left:3px solid var(--accent);border-radius:0 6px 6px 0}}
& .lt-alert {{border-color:var(--bad)}}
& .lt-badge {{font-size:11.5px;font-weight:500;color:var(--soft);border:1px dashed var(--soft);border-radius:10px;
  padding:1px 8px;margin-left:10px;vertical-align:2px;white-space:nowrap;display:inline-block}}
& .lt-measured {{border-style:solid;color:var(--good);border-color:var(--good)}}
& .lt-scroll {{overflow-x:auto}}
& table {{border-collapse:collapse;border:0;width:100%;margin:0;font-size:14px;table-layout:auto;color:var(--ink);
  font-variant-numeric:tabular-nums}}
& table tbody tr, & table tbody tr:nth-child(n), & table thead {{background:none;border:0}}
& table th, & table td {{padding:5px 14px 5px 0;border:0;border-bottom:1px solid var(--rule);text-align:left;
  vertical-align:baseline;max-width:none}}
& table th {{font-size:12.5px;font-weight:500;color:var(--soft);white-space:nowrap}}
& table th:last-child, & table td:last-child {{padding-right:0}}
& table .lt-number {{text-align:right;white-space:nowrap;width:1%}}
& table .lt-word {{white-space:nowrap;width:1%}}
& table .lt-share {{width:34%;vertical-align:middle}}
& .lt-total td, & .lt-own td, & .lt-taken .lt-name, & b {{font-weight:600}}
& .lt-name {{font-family:ui-monospace,Menlo,Consolas,monospace;font-size:13px;unicode-bidi:plaintext}}
& .lt-soft {{color:var(--soft)}}
& .lt-good {{color:var(--good)}}
& .lt-bad {{color:var(--bad)}}
& .lt-bar {{display:flex;height:10px;border-radius:3px;overflow:hidden;background:var(--wash);min-width:48px}}
& .lt-bar span, & .lt-key {{background:var(--fill)}}
& .lt-key {{display:inline-block;width:10px;height:10px;border-radius:2px;margin-right:7px}}
& .lt-legend {{display:flex;flex-wrap:wrap;gap:2px 16px}}
& .lt-strategies td:nth-child(2) {{min-width:12.5em;width:1%}}
& .lt-chart {{padding:18px 8px 28px 58px}}
& svg {{display:block;overflow:visible;max-width:none}}
& svg text {{font-size:12px;fill:var(--soft)}}
& svg polygon, & svg rect {{fill:var(--fill)}}
& svg polyline {{fill:none;stroke:var(--accent);stroke-width:2;vector-effect:non-scaling-stroke}}
& svg .lt-under {{fill:var(--accent);opacity:.12}}
& svg .lt-rule {{stroke:var(--rule)}}
& svg .lt-divide {{stroke:var(--ink);opacity:.35}}
& svg .lt-limit {{stroke:var(--bad);stroke-dasharray:5 4}}
& svg .lt-limit-label {{fill:var(--bad)}}
& svg .lt-callout {{fill:var(--ink);font-weight:600;paint-order:stroke;stroke:var(--paper);stroke-width:4px}}
& svg .lt-peak, & svg .lt-chosen {{fill:var(--ink);stroke:var(--paper);stroke-width:2}}
& svg .lt-dot {{fill:var(--paper);stroke:var(--accent);stroke-width:2}}
& summary {{cursor:pointer;color:var(--accent);font-size:13.5px;margin:8px 0}}
@media (max-width:600px) {{& h1 {{font-size:21px}} & table {{font-size:13px}} & table .lt-share {{display:none}}
  & table th, & table td {{padding-right:8px}} & th .lt-key, & .lt-device {{display:none}}
  & .lt-strategies tr {{display:grid;grid-template-columns:1.5em 1fr 5.5em 3.5em}}
  & table.lt-strategies tr th, & table.lt-strategies tr td {{width:auto;min-width:0;border:0;padding-bottom:0}}
  & table.lt-strategies th:last-child {{display:none}}
  & table.lt-strategies tr td:last-child {{grid-column:1/-1;padding:0 0 6px;border-bottom:1px solid var(--rule)}}}}
"""


def fill(name: str) -> str:
    """The CSS class that has the colour of a part, or of another key of `_FILLS`."""
    return "lt-" + re.sub(r"\W", "-", name)


CSS = (_RULES + "".join(f"& .{fill(name)} {{--fill:{rgb}}}\n" for name, rgb in _FILLS.items())).replace("&", f".{ROOT}")
#: For a page of its own, which has no notebook around it.
BODY_CSS = f"body{{margin:0;background:{_LIGHT}}}@media (prefers-color-scheme:dark){{body{{background:{_DARK}}}}}"
