"""The README's chart: whole models' times, as shares of their times as shipped."""

from tables import AUTO, COMPILED, IN_GRAPHS, MODELS, OUR_BACKEND, fastest, model, result

_CHARTED = "wan2.1-decode", "hunyuan-decode", "nnunet", "basicunet", "mednext", "resnet50"
_BARS = (
    ("As shipped", "#c3c9d0", ("shipped",)),
    ("torch.compile", "#7b8794", COMPILED + IN_GRAPHS),
    ("accelerate", "#0b6bcb", (AUTO,)),
    ("voxkern's backend", "#073f78", OUR_BACKEND),
)
_LEFT, _LONGEST, _BAR, _GROUP, _TOP = 205, 470, 13, 71, 44


def chart() -> str:
    marks = ['<text x="12" y="24" font-weight="600">Wall time on an H100</text>']
    for index, (name, colour, _) in enumerate(_BARS):
        x = _LEFT + 120 * index
        marks += [_bar(x, 13, _BAR, colour), f'<text x="{x + 18}" y="24">{name}</text>']
    for row, name in enumerate(_CHARTED):
        found, top = model(name), _TOP + row * _GROUP
        timed = [(each, colour) for _, colour, modes in _BARS if (each := fastest(found, *modes))]
        marks.append(f'<text x="12" y="{top + 27}">{MODELS[name]}</text>')
        for index, (each, colour) in enumerate(timed):
            width = round(_LONGEST * each.median_ms / result(found, "shipped").median_ms)
            y = top + index * (_BAR + 2)
            label = f'<text x="{_LEFT + width + 6}" y="{y + 11}">{each.median_ms:.1f} ms</text>'
            marks += [_bar(_LEFT, y, width, colour), label]
    size = f'width="{_LEFT + _LONGEST + 80}" height="{_TOP + len(_CHARTED) * _GROUP}"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([opening, f'<rect {size} fill="#fff"/>', *marks, "</svg>", ""])


def _bar(x: int, y: int, width: int, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width}" height="{_BAR}" fill="{colour}"/>'
