"""A verdict as prose, for a model or a terminal."""

from collections.abc import Iterator, Mapping

from coda_agent.evaluator.verdict import Failure, FailureKind, Launch, Profile, Verdict

_HEADLINES: dict[FailureKind, str] = {
    "program": "Rejected: the program is outside the language.",
    "outputs": "Incorrect: the outputs are not those of the reference.",
    "algebra": "Incorrect: the algebra differs from the reference's. Both ran in fp64, so this is not rounding.",
    "rounding": "Incorrect: the algebra is right, but the program loses more precision than PyTorch does.",
    "lowering": "Not accepted: the algebra is right, but the compiled kernels do not follow the program.",
    "compiler": "Not accepted: the program is valid, but it did not compile or run.",
    "timing": "Not accepted: the measured time cannot be true.",
    "timeout": "Not accepted: the evaluation ran out of time.",
    "memory": "Not accepted: the evaluation ran out of memory.",
    "crash": "Not accepted: the evaluation crashed.",
}
_OURS = "This is a fault in coda-agent or the machine, not in the program. Another way of writing it may avoid it."

_WORTH_ADVICE = 0.05  # of the program's time, for a launch
_WORTH_MENDING = 0.15  # of the program's time, for one cause in one launch
_WORTH_NAMING = 0.1  # of a launch's time
_HARMLESS_SPILL_BYTES = 300
_LEAN = 1.2  # a program whose roofline is within this of the speed of light moves few needless bytes

# What the estimate can put a launch's time down to, and what an author can do about that.
_CAUSES = {
    "product": ("the product", ""),
    "alu": (
        "ALU arithmetic",
        "Use fewer and cheaper maps and reductions, and do what is the same along a row between blocks.",
    ),
    "sfu": (
        "special functions",
        "Each exponential, root or division takes as long as 8 other instructions. Compute each once, and multiply "
        "by a reciprocal that was worked out between blocks.",
    ),
    "waits": (
        "the epilogue's loads, stores and reductions",
        "Load, store and reduce fewer full tiles, or narrower ones.",
    ),
    "bytes": ("memory traffic", "Pass fewer or narrower tensors between blocks, and read each input once."),
    "spills": ("spills", ""),
    "launch": ("starting up", ""),
    "idle": (
        "an idle last wave",
        "Its tiles do not fill the GPU evenly. Where other products have the same left operand and width, compare one "
        "block for all with a block for each.",
    ),
}


def feedback(verdict: Verdict) -> str:
    if verdict.failure:
        lines = list(_failure(verdict.failure))
    else:
        lines = [headline(verdict)]
        for profile in verdict.profiles:
            lines += _profile(profile)
        if any(launch.kind == "vector" for profile in verdict.profiles for launch in profile.launches):
            lines.append("A `vector` launch finishes a block's reductions, and does the arithmetic between blocks.")
        lines += dict.fromkeys(f"- {tip}" for profile in verdict.profiles for tip in _advice(profile))
        if verdict.estimated_for and not verdict.measured:
            lines.append(
                "An estimate is usually within a quarter of the true time, so trust only large differences. "
                "Hints (`tile=`, `schedule=`) rarely help, since on a GPU the compiler times its own plans."
            )
    return "\n".join([*lines, *(f"Note: {note}" for note in verdict.notes)])


def headline(verdict: Verdict) -> str:
    """The verdict in one line."""
    if verdict.failure:
        return _HEADLINES[verdict.failure.kind]
    correct = f"Correct, in {verdict.passes} block{'' if verdict.passes == 1 else 's'}"
    if verdict.time_us is None:
        return f"{correct}."
    if verdict.speedup is None:
        kind = f"estimate for an {verdict.estimated_for}" if verdict.estimated_for else "roofline estimate"
        return f"{correct}. Not timed; the {kind} is {verdict.time_us:,.1f} us."
    return f"{correct}: {verdict.time_us:,.1f} us on {verdict.device}, {verdict.speedup:.2f}x the fastest baseline."


def describe_sizes(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items()) or "the task's shape"


def describe_launch(launch: Launch) -> str:
    roofline = f"{launch.roofline_us:,.1f} us"
    if launch.time_us:
        facts = [f"{launch.time_us:,.1f} us, {launch.roofline_us / launch.time_us:.0%} of its roofline ({roofline})"]
    else:
        facts = [f"estimate {launch.estimate_us or launch.roofline_us:,.1f} us"]
    causes = [
        f"{_CAUSES[cause][0]} ({share:.0%})" for cause, share in _shares(launch).items() if share >= _WORTH_NAMING
    ]
    limit = f"{'by the estimate ' * bool(launch.time_us)}limited by {', then '.join(causes)}"
    facts += [limit if causes else f"{launch.bound}-bound", f"{launch.bytes / 1e6:,.1f} MB"]
    if launch.flops:
        facts.append(f"{launch.flops / 1e9:,.1f} GFLOP")
    if launch.registers is not None:
        spills = f"{launch.spill_bytes} bytes spilled" if launch.spill_bytes else "no spills"
        facts += [f"{launch.registers} registers", spills]
    epilogue = f"; {launch.epilogue}" if launch.epilogue else ""
    return f"line {launch.line}, {launch.kind} on {launch.backend}: {', '.join(facts)}{epilogue}"


def _failure(failure: Failure) -> Iterator[str]:
    yield _HEADLINES[failure.kind]
    yield failure.message
    if failure.ours:
        yield _OURS


def _profile(profile: Profile) -> Iterator[str]:
    if profile.measured:
        rivals = "".join(f", {name} {time:,.1f} us" for name, time in profile.baselines_us.items())
        yield f"At {describe_sizes(profile.sizes)}: this program {profile.time_us:,.1f} us{rivals}."
    else:
        yield f"At {describe_sizes(profile.sizes)} (estimates):"
    for launch in profile.launches:
        yield f"  {describe_launch(launch)}"


def _shares(launch: Launch) -> dict[str, float]:
    return {cause: us / (launch.estimate_us or 1) for cause, us in launch.causes_us.items() if cause in _CAUSES}


def _advice(profile: Profile) -> Iterator[str]:
    starting = 0.0
    for launch in profile.launches:
        share = (launch.time_us or launch.estimate_us or launch.roofline_us) / (profile.time_us or 1)
        starting += share * _shares(launch).get("launch", 0)
        if share >= _WORTH_ADVICE:
            yield from (f"Line {launch.line}: {tip}" for tip in _launch_advice(launch, share, profile))
        yield from launch.conversions
    if len(profile.launches) > 1 and starting >= 2 * _WORTH_MENDING:
        yield (
            f"Starting {len(profile.launches)} launches takes {min(starting, 1):.0%} of the total. Each block is one, "
            "and so is each round of reductions that must be finished before the program can go on."
        )


def _launch_advice(launch: Launch, share: float, profile: Profile) -> Iterator[str]:
    shares, has_product = _shares(launch), any(other.kind == "gemm" for other in profile.launches)
    arithmetic = shares.get("alu", 0) + shares.get("sfu", 0)
    if sum(other.roofline_us for other in profile.launches) <= _LEAN * profile.limit_us:
        shares.pop("bytes", None)
    if launch.kind == "tiles" and next(other for other in profile.launches if other.name == launch.name) is not launch:
        shares.pop("bytes", None)
        yield (
            "the block uses its own row statistics, and its rows are too wide or too few to keep on chip. So it was "
            f"split, and this second pass takes {share:.0%} of the total. What it needs crosses in fp32, unless you "
            "`cast` that to 16 bits."
        )
    # Moving a block's work into an epilogue saves its bytes and its launch, but none of its arithmetic.
    elif launch.kind == "tiles" and has_product and arithmetic < 0.5 and share >= _WORTH_MENDING:
        shares.pop("bytes", None)
        yield (
            f"this `tiles` block is a trip through memory, and takes {share:.0%} of the total. That may be saved if "
            "its work can go in a product's epilogue: a row's scale can move past the next product, and a reduction "
            "or a norm can be taken where its input is made."
        )
    if launch.kind == "copy" and launch.backend != "torch":
        yield f"an operand's rows are not 16-byte aligned, so it is copied first, which takes {share:.0%} of the total."
    elif launch.kind == "copy":
        yield f"a view had to be copied, which takes {share:.0%} of the total. Use the tensor as it is, or transposed."
    if launch.kind == "gemm" and launch.reason:
        yield f"not on the Hopper back end: {launch.reason}"
    if (launch.spill_bytes or 0) > _HARMLESS_SPILL_BYTES or launch.serialized_wgmma:
        symptom = "the matrix instructions are serialized" if launch.serialized_wgmma else "they spill"
        yield f"registers are short, so {symptom}. Keep fewer full tiles alive at once."
    for cause, part in shares.items() if launch.plan else ():
        name, remedy = _CAUSES[cause]
        if remedy and part * share >= _WORTH_MENDING:
            yield f"{part * share:.0%} of the total goes to {name}. {remedy}"
    if launch.kind == "gemm" and arithmetic > 0.5:
        yield (
            "its arithmetic outlasts its product. A `tiles` block does arithmetic faster, so compare storing the "
            "product for one, unless those bytes would cost more."
        )
