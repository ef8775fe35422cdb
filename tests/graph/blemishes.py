"""What no careful author would leave in a program."""

import re
from collections import Counter

PATTERNS = {
    "two signs": r"[-+] ?-(?!inf)|~~|\* -\(",
    "a sign that could be a subtraction": r"[(=] ?-\w+ \+ ",
    "a factor of one": r"(?<![\w.])(?<!\*\* )1(\.0)? \* |[*/] -?1(\.0)?(?![\w.])",
    "a term of zero": r"[-+] 0(\.0)?(?![\w.])",
    "a cast of a cast": r"cast\(cast\(",
    "a reshape of a reshape": r"\.(reshape|flatten|unsqueeze)\([^()]*\)\.(reshape|flatten)\(",
    "an expand in a load": r"\b(tile|per_row)\([\w.\[\]:, ]+(\(\d\))?\.expand\([^()]*\)\)",
    "a name that says nothing": r"\b(y|acc|out)_\d\b(?<!d_output_\d)|^ +y = ",
    "a long line": r"^.{101}",
}


def blemishes(source):
    found = [f"{name}: {match[0]}" for name, text in PATTERNS.items() if (match := re.search(text, source, re.M))]
    views = Counter(re.findall(r"\b[a-zA-Z]\w*(?:\.(?!shape)\w+(?:\([^()]*\))?|\[[^\[\]]*:[^\[\]]*\])+", source))
    return found + [f"a long view, repeated: {view}" for view, count in views.items() if count > 1 and len(view) > 15]
